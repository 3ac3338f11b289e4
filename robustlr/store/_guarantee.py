"""Keeps a run's word on privacy: its secret, and its ledger on disk."""

import dataclasses
import hmac
import json
import os
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from robustlr.options import PrivacyOptions
from robustlr.privacy import Account, Ledger, key_from_bytes
from robustlr.runtime import entries, hosts
from robustlr.store._folder import RunFolder

LEDGER = "ledger.json"
SECRET_VARIABLE = "ROBUSTLR_SECRET"
_SHORTEST_SECRET = 16


class Secret:
    """The source of batches and noise. It lives in the memory of the job alone."""

    def __init__(self, given: str | bytes | None) -> None:
        given = os.environ.get(SECRET_VARIABLE) if given is None else given
        if given is not None and (not isinstance(given, str | bytes) or len(given) < _SHORTEST_SECRET):
            raise ValueError(
                f"The secret, or {SECRET_VARIABLE}, must be text or bytes of at least {_SHORTEST_SECRET} random "
                "characters. Leave it out to draw one from the operating system."
            )
        self._bytes = hosts.from_first(secrets.token_bytes(32) if given is None else os.fsencode(given))

    def key(self, *labels: Any) -> jax.Array:
        """A key that tells nothing about those of other labels."""
        return key_from_bytes(hmac.digest(self._bytes, json.dumps(labels, sort_keys=True).encode(), "sha256"))


class Guarantee:
    """A run's ledger. It only ever grows, whatever happens to the checkpoints.

    Attributes:
        released: The rounds or steps that have been charged, and so may have been seen.
        gaps: The first and last of each stretch of those that no checkpoint kept.
    """

    def __init__(self, folder: RunFolder, planned: Ledger) -> None:
        self._folder, self.ledger, self.released = folder, planned, 0
        self.gaps: list[list[int]] = []
        path = folder.path / LEDGER
        if path.exists():
            try:
                stored: Any = json.loads(path.read_text(encoding="utf-8"))
                accounts = tuple(Account(**account) for account in stored["accounts"])
                self.ledger = Ledger(stored["epsilon"], stored["delta"], stored["accountant"], accounts)
                self.released, self.gaps = int(stored["released"]), list(stored["gaps"])
            except (ValueError, KeyError, TypeError):
                raise self._broken("is damaged") from None
            folder.read_json(LEDGER)  # Refuses a later format.
            if _terms(self.ledger) != _terms(planned):
                raise self._broken("belongs to another run")
        elif any(entry.name != "run.json" and entry.name[0] != "." for entry in entries(folder.path)):
            raise self._broken("is missing")
        else:
            self._write()

    def resume(self, checkpointed: int, total: int) -> int:
        """Where to go on. What was charged after the checkpoint is lost, and stays counted."""
        if checkpointed > self.released:
            raise self._broken("is older than the checkpoints")
        if self.released == total and not checkpointed:
            raise ValueError(
                f"{str(self._folder.path)!r} has spent its whole budget, and has no checkpoint. Put one back. A new "
                "--out starts again, and spends another budget on the same rows."
            )
        if checkpointed < self.released:
            self.gaps = [*(gap for gap in self.gaps if gap[1] <= checkpointed), [checkpointed + 1, self.released]]
            self._write()
        return self.released

    def charge(self, clients: Iterable[int], steps: int, released: int) -> None:
        """Returns once the charge is on disk. Only then may anything of those steps be shown or stored."""
        self.ledger, self.released = self.ledger.charge(clients, steps), released
        self._write()

    def report(
        self, sizes: Mapping[str, int], public: list[str], not_private: list[str], unit: str = "row"
    ) -> dict[str, Any]:
        """The `privacy` of report.json. `sizes` has each client's rows or, if the `unit` is a person, its people."""
        ledger, spent = self.ledger, self.ledger.spent()

        def counted(size: int) -> dict[str, int | None]:
            return {"rows": size} if unit == "row" else {"rows": None, "people": size}

        return {
            "epsilon": max(spent),
            "delta": ledger.delta,
            "unit": unit,
            "budget": ledger.epsilon,
            "accountant": ledger.accountant,
            "clients": [
                {"name": name, **counted(size), "epsilon": epsilon, **dataclasses.asdict(account)}
                for (name, size), epsilon, account in zip(sizes.items(), spent, ledger.accounts, strict=True)
            ],
            "lost_share": sum(last + 1 - first for first, last in self.gaps) / max(self.released, 1),
            "public": public,
            "not_private": not_private,
        }

    def _write(self) -> None:
        self._folder.write_json(
            LEDGER, {"released": self.released, "gaps": self.gaps, **dataclasses.asdict(self.ledger)}
        )

    def _broken(self, problem: str) -> ValueError:
        return ValueError(
            f"The ledger {str(self._folder.path / LEDGER)!r} {problem}, so what this run has spent is unknown. Put "
            "the right one back. A new --out starts again, and spends another budget on the same rows."
        )


def plan_ledger(options: PrivacyOptions, sample_rates: list[float], limits: list[int]) -> Ledger | None:
    """The empty ledger of a run's options; None without a budget."""
    if options.epsilon is None:
        return None
    return Ledger.plan(
        epsilon=options.epsilon,
        delta=options.delta,
        accountant=options.accountant,
        sample_rates=sample_rates,
        limits=limits,
    )


def _terms(ledger: Ledger) -> Any:
    return ledger.epsilon, ledger.delta, [(account.sample_rate, account.limit) for account in ledger.accounts]
