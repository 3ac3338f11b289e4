"""Runs the studies of robust feature learning, and writes each one's table and plot.

    python -m experiments.multiindex.risks --scale cpu --data mnist.npz --out runs/multiindex

Only the study `warm-start` reads data, which is MNIST.
"""

import dataclasses
from collections.abc import Sequence

from matplotlib.figure import Figure

from experiments.harness.names import digest
from experiments.harness.records import Record, whole_fingerprint
from experiments.harness.studies import Results, Row, Runner, run_studies
from experiments.harness.tables import Table
from experiments.multiindex.arms import Arms
from experiments.multiindex.counterexamples import Counterexamples
from experiments.multiindex.dimension import Dimension
from experiments.multiindex.gap import Gap
from experiments.multiindex.study import Records, Study
from experiments.multiindex.warm_start import WarmStart

# The synthetic studies have the paper's size at both of the larger scales.
_SYNTHETIC: dict[str, Study] = {
    "arms": Arms(),
    "strong": Arms(links=("relu",), radii=(0.5, 1.0), repeats=1, attack="strong"),
    "gap": Gap(),
    "dimension": Dimension(),
    "counterexamples": Counterexamples(),
}
SCALES: dict[str, dict[str, Study]] = {
    "smoke": {
        "arms": Arms(links=("relu",), repeats=1, d=8, steps=40, test_examples=64),
        "gap": Gap(links=("relu",), learners=("known",), repeats=1, d=4, examples=256, test_examples=64),
        "dimension": Dimension(dimensions=(4,), sizes=(64,), repeats=1, steps=20, test_examples=64),
        "counterexamples": Counterexamples(test_examples=512),
        "warm-start": WarmStart(dataset="digits", repeats=1, epochs=1, attacked=0),
    },
    "cpu": _SYNTHETIC | {"warm-start": WarmStart()},
    "paper": _SYNTHETIC | {"warm-start": WarmStart(objective="pgd", eps=0.3, epochs=20, attacked=10_000)},
}


class MultiIndex(Runner):
    study: Study

    def records(self, row: Row, seeds: range) -> list[Record | None]:
        fingerprint = whole_fingerprint(self.runs.source) if self.study.dataset else None
        settings = digest([dataclasses.asdict(self.study), fingerprint])
        return [self._record((*row.options["case"], seed), settings) for seed in seeds]

    def _record(self, job: tuple, settings: str) -> Record | None:
        def measure() -> Record:
            print(self.workspace.study, *job, flush=True)
            return self.study.measure(self.workspace, *job)

        return self.workspace.recorded("-".join(map(str, (self.workspace.study, *job, settings))), measure)

    def tables(self, results: Results) -> dict[str, Table]:
        return {"": self.study.table(_by_case(results))} if results else {}

    def figures(self, results: Results) -> dict[str, Figure]:
        return {"": self.study.plot(_by_case(results))}


def _by_case(results: Results) -> Records:
    return {row.options["case"]: records for row, records in results}


def main(argv: Sequence[str] | None = None) -> None:
    run_studies(argv, __doc__, SCALES, "runs/multiindex", MultiIndex)


if __name__ == "__main__":
    main()
