"""A site's ledger on disk: an account for each run that its rows have joined.

A run counts with its whole budget from its first step on, and budgets are added. That holds however the coordinator
chooses a later run's terms from what it has seen, which tighter accounting would not.
"""

import dataclasses
from pathlib import Path

import platformdirs

from robustlr.flower._standing import Standing
from robustlr.options import PrivacyOptions, SiteConfig
from robustlr.privacy import Ledger
from robustlr.runtime import in_bucket
from robustlr.store import RunFolder

_FILE = "ledger.json"


def ledger_folder(config: SiteConfig) -> Path:
    folder = RunFolder(config.ledger or platformdirs.user_state_path("robustlr") / "site").path
    if in_bucket(folder):
        raise ValueError("--ledger must be a folder of this machine.")
    return folder


class Budget:
    """The account of one run. Its holder must have the lock of `ledger_folder`."""

    def __init__(self, config: SiteConfig, run: str, wanted: Standing, batch_size: int, limit: int) -> None:
        """A run that has begun keeps its noise and its declared size, whatever rows have come or gone since."""
        assert config.epsilon is not None
        self._folder, self._name = RunFolder(ledger_folder(config)), f"{run} {wanted.site}"
        self._runs = self._read()
        if begun := self._runs.get(self._name):
            self.standing = begun
            self._check_unchanged(config, wanted.unit)
            return
        if others := {run.unit for run in self._runs.values()} - {wanted.unit}:
            raise ValueError(
                f"Earlier runs in {str(self._folder.path)!r} protect one {min(others)} and this would protect one "
                f"{wanted.unit}, so their budgets do not add up. Another --ledger starts a total that leaves them out."
            )
        spent = sum(run.ledger.epsilon for run in self._runs.values() if run.ledger)
        if spent + config.epsilon > (total := config.total_epsilon or config.epsilon) * (1 + 1e-9):
            raise ValueError(
                f"Earlier runs in {str(self._folder.path)!r} have had epsilon {spent:g}, so {config.epsilon:g} more "
                f"would exceed the total of {total:g}. If these rows may spend that, give --total-epsilon "
                f"{spent + config.epsilon:g}. For rows of other people, choose another --ledger."
            )
        ledger = Ledger.plan(
            epsilon=config.epsilon,
            delta=config.delta or PrivacyOptions(epsilon=config.epsilon).privacy_defaults(wanted.size)["delta"],
            accountant=config.accountant,
            sample_rates=[min(batch_size / wanted.size, 1.0)],
            limits=[limit],
        )
        self.standing = dataclasses.replace(wanted, ledger=ledger)

    def charge(self, steps: int) -> None:
        """Returns once the charge is on disk."""
        self.standing = self._runs[self._name] = self.standing.charged(steps)
        self._folder.write_json(_FILE, {"runs": {name: dataclasses.asdict(run) for name, run in self._runs.items()}})

    def _read(self) -> dict[str, Standing]:
        try:
            stored = self._folder.read_json(_FILE) or {"runs": {}}
            return {name: Standing.parse(run) for name, run in stored["runs"].items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(
                f"{str(self._folder.path / _FILE)!r} is damaged, or is not a site's ledger of this version, so what "
                "these rows have spent is unknown. Put the right one back."
            ) from None

    def _check_unchanged(self, config: SiteConfig, unit: str) -> None:
        ledger = self.standing.ledger
        assert ledger is not None
        if (config.epsilon, config.delta or ledger.delta, unit) != (ledger.epsilon, ledger.delta, self.standing.unit):
            raise ValueError(
                f"This site began the run with --epsilon {ledger.epsilon:g} and --delta {ledger.delta:g}, for one "
                f"{self.standing.unit}. Repeat that command to go on."
            )
