"""The options that every run has: its seed and its privacy budget."""

import dataclasses
from typing import Any

from robustlr.options._fields import Options, option
from robustlr.privacy import ACCOUNTANTS

LARGEST_SEED = 2**32 - 1
PRIVATE_ONLY = "delta", "accountant", "public_split", "public_parts", "unsafe_diagnostics"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacyOptions(Options):
    """Privacy."""

    epsilon: float | None = option("train with differential privacy, within this budget", positive=True, common=True)
    person_column: str | None = option(
        "the column that names each row's person; splits keep people whole, and --epsilon protects a person, not a row"
    )
    delta: float = option(
        "the guarantee's delta (default: 1e-5, or less to stay below one over the rows or people)", low=1e-12, below=1
    )
    accountant: str = option("how epsilon is bounded", usual="pld", choices=ACCOUNTANTS)
    public_split: bool | None = option("declare the rows that a random split holds out to be public")
    public_parts: tuple[str, ...] | None = option(
        "declare held-out files or folders public, where their names are not just dev or test"
    )
    unsafe_diagnostics: bool | None = option(
        "also record training losses, times and label counts, which are NOT private"
    )
    microbatch: int | None = option("how many examples' own gradients are held at once; lower it to save memory")

    @property
    def records_training_rows(self) -> bool:
        """Whether figures of the training rows may be shown and stored."""
        return self.epsilon is None or bool(self.unsafe_diagnostics)

    @property
    def unit(self) -> str:
        """What a step samples and a guarantee protects: a `row`, or under a budget a `person`."""
        return "row" if self.epsilon is None or self.person_column is None else "person"

    def privacy_defaults(self, units: int) -> dict[str, Any]:
        """A delta of 1 / units would allow for publishing one outright, so the default is a power of ten below."""
        if self.epsilon is None:
            return dict.fromkeys(PRIVATE_ONLY)
        return {"delta": float(f"1e-{max(len(str(units)), 5)}")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions(PrivacyOptions):
    """The run."""

    seed: int = option(
        "decides all that is random, but for the noise of privacy", 0, low=0, most=LARGEST_SEED, common=True
    )
