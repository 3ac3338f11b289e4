"""Rows that train their candidates, take the best on validation, and test it at each seed."""

import abc
import math
from collections.abc import Sequence

from experiments.harness.records import Record
from experiments.harness.runs import Options, seeded
from experiments.harness.studies import Row, Runner

Score = tuple[float, ...]  # Larger is better, and later figures break ties.


class Trials(Runner):
    """Each method gives None for what is unfinished. Only runs that did not diverge are scored and tested."""

    @abc.abstractmethod
    def trained(self, run: Options) -> Record | None:
        """The record from `Runs.trained`."""

    @abc.abstractmethod
    def tested(self, run: Options) -> Record | None: ...

    def score(self, run: Options, trained: Record) -> Score | None:
        return (trained["validation_accuracy"],)

    def chosen(self, row: Row, seed: int) -> Options | None:
        """The candidate for that seed. The first seed chooses for all."""
        return self.best(row.candidates, 0)

    def best(self, candidates: Sequence[Options], seed: int) -> Options | None:
        if len(candidates) == 1:
            return candidates[0]
        scores = [score for candidate in candidates if (score := self._score(seeded(candidate, seed)))]
        return candidates[scores.index(max(scores))] if len(scores) == len(candidates) else None

    def records(self, row: Row, seeds: range) -> list[Record | None]:
        return [self._record(seeded(run, seed)) if (run := self.chosen(row, seed)) else None for seed in seeds]

    def _record(self, run: Options) -> Record | None:
        if not (trained := self.trained(run)) or trained.get("diverged"):
            return trained
        return None if (tested := self.tested(run)) is None else trained | tested

    def _score(self, run: Options) -> Score | None:
        if not (trained := self.trained(run)):
            return None
        return (-math.inf,) if trained.get("diverged") else self.score(run, trained)
