"""What a site tells of its size and its budget, and how a report gives that."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from robustlr._checks import check_choice, check_integer, check_number
from robustlr.privacy import ACCOUNTANTS, Account, Ledger


@dataclasses.dataclass(frozen=True)
class Standing:
    """All that a site tells of itself.

    Attributes:
        size: Its number of rows or of people, as `unit` says.
        ledger: It has the one account of this run. None without privacy.
    """

    site: str
    unit: str
    size: int
    ledger: Ledger | None

    @classmethod
    def parse(cls, content: Any) -> Self:
        """From what `dataclasses.asdict` gave. Anything else raises `ValueError`, `KeyError` or `TypeError`."""
        check_choice("unit", content["unit"], ("row", "person"))
        check_integer("size", content["size"], most=2**31)
        if (ledger := content["ledger"]) is not None:
            (account,) = (Account(**account) for account in ledger["accounts"])
            check_number("epsilon", ledger["epsilon"], positive=True)
            check_number("delta", ledger["delta"], low=1e-12, below=1)
            check_choice("accountant", ledger["accountant"], ACCOUNTANTS)
            check_number("sample_rate", account.sample_rate, low=2**-32, below=1 + 1e-12)
            check_number("noise_multiplier", account.noise_multiplier, low=0.09, below=1001)
            check_integer("limit", account.limit, low=0, most=2**31)
            check_integer("steps", account.steps, low=0, most=account.limit)
            ledger = Ledger(ledger["epsilon"], ledger["delta"], ledger["accountant"], (account,))
        return cls(str(content["site"]), content["unit"], content["size"], ledger)

    def left(self) -> float:
        """The steps that its budget still pays for."""
        return self.ledger.accounts[0].limit - self.ledger.accounts[0].steps if self.ledger else np.inf

    def continues(self, earlier: Self) -> bool:
        if not (self.ledger and earlier.ledger):
            return self.ledger == earlier.ledger
        return self.left() <= earlier.left() and earlier.charged(int(earlier.left() - self.left())) == self

    def charged(self, steps: int) -> Self:
        return dataclasses.replace(self, ledger=self.ledger and self.ledger.charge([0], steps))


def described(standing: Standing) -> dict[str, Any]:
    """A site's entry in the report."""
    entry: dict[str, Any] = {"name": standing.site, "rows": None, "unit": standing.unit, "epsilon": None}
    entry["rows" if standing.unit == "row" else "people"] = standing.size
    if ledger := standing.ledger:
        entry |= {"epsilon": ledger.spent()[0], "delta": ledger.delta, "budget": ledger.epsilon}
        entry |= {"accountant": ledger.accountant, **dataclasses.asdict(ledger.accounts[0])}
    return entry


def guarantee(standings: Iterable[Standing]) -> dict[str, Any] | None:
    """The report's `privacy`: the weakest of the sites' terms. None if one of them has no privacy."""
    entries = list(map(described, standings))
    if not entries or any(entry["epsilon"] is None for entry in entries):
        return None
    return {name: max(entry[name] for entry in entries) for name in ("epsilon", "delta", "budget")} | {
        "unit": "person" if all(entry["unit"] == "person" for entry in entries) else "row",
        "accountant": " and ".join(sorted({entry["accountant"] for entry in entries})),
        "clients": entries,
        "lost_share": 0.0,
        "public": ["the coordinator's rows", "the sites' names and sizes"],
        "not_private": [],
    }
