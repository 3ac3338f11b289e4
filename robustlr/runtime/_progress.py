"""What the drivers tell their user, on standard error."""

import dataclasses
import sys

from tqdm import tqdm

from robustlr.runtime import hosts


@dataclasses.dataclass(frozen=True)
class Progress:
    enabled: bool

    def say(self, message: str) -> None:
        if self.enabled and hosts.is_first():
            tqdm.write(message, file=sys.stderr)

    def bar(self, done: int, total: int, unit: str = "step") -> tqdm:
        """A bar on a terminal; logs get only the line of each epoch."""
        hidden = None if self.enabled and hosts.is_first() else True
        return tqdm(initial=done, total=total, unit=unit, leave=False, dynamic_ncols=True, disable=hidden)

    def share_bar(self, total: int) -> tqdm:
        """A bar whose units mean nothing to the user, and whose total may shrink."""
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, about {remaining} left{postfix}"
        hidden = None if self.enabled and hosts.is_first() else True
        return tqdm(total=total, bar_format=layout, smoothing=0.05, leave=False, dynamic_ncols=True, disable=hidden)
