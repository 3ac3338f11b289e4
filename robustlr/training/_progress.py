"""What the drivers tell their user, on standard error."""

import dataclasses
import sys
from typing import Any

from tqdm import tqdm

from robustlr.training import _hosts
from robustlr.training._wording import budget

_FAILURES = {"overfitted": ", catastrophic overfitting", "collapsed": ", collapsed to one class"}


@dataclasses.dataclass(frozen=True)
class Progress:
    enabled: bool

    def say(self, message: str) -> None:
        if self.enabled and _hosts.is_first():
            tqdm.write(message, file=sys.stderr)

    def bar(self, done: int, total: int, unit: str = "step") -> tqdm:
        """A bar on a terminal; logs get only the line of each epoch."""
        hidden = None if self.enabled and _hosts.is_first() else True
        return tqdm(initial=done, total=total, unit=unit, leave=False, dynamic_ncols=True, disable=hidden)

    def share_bar(self, total: int) -> tqdm:
        """A bar whose units mean nothing to the user, and whose total may shrink."""
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, about {remaining} left{postfix}"
        hidden = None if self.enabled and _hosts.is_first() else True
        return tqdm(total=total, bar_format=layout, smoothing=0.05, leave=False, dynamic_ncols=True, disable=hidden)

    def status(self, loss: float | None, ranks: dict[str, list[int]]) -> str:
        sides = [rank for pair in ranks.values() for rank in pair]
        facts = [] if loss is None else [f"loss {loss:.4f}"]
        return ", ".join(facts + ([f"ranks {min(sides)} to {max(sides)}"] if sides else []))

    def epoch(self, row: dict[str, Any], epochs: int) -> None:
        facts = [self.status(row["loss"], row["ranks"]), f"{row['parameters']:,} parameters"]
        if row["validation_accuracy"] is not None:
            facts.append(f"validation {row['validation_accuracy']:.1%}")
        if checkup := row.get("checkup"):
            facts.append(f"APGD {checkup['pgd']:.1%}{_FAILURES.get(checkup['verdict'], '')}")
        if row["skipped_steps"]:
            facts.append(f"{row['skipped_steps']} non-finite steps skipped")
        if "epsilon" in row:
            facts.append(f"epsilon {budget(row['epsilon'])}")
        time = "" if row["seconds"] is None else f" ({row['seconds']:.1f} s)"
        self.say(f"Epoch {row['epoch']}/{epochs}: {', '.join(filter(None, facts))}{time}")
