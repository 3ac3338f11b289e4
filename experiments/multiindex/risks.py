"""Runs the studies of robust feature learning, and writes each one's table and plot.

    python -m experiments.multiindex.risks --scale cpu --data mnist.npz --out runs/multiindex

Only the study `warm-start` reads data. The same command again resumes. Processes and hosts that share --out divide
the runs among themselves.
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from experiments.arguments import chosen_studies, data_sources, study_arguments
from experiments.multiindex.arms import Arms
from experiments.multiindex.counterexamples import Counterexamples
from experiments.multiindex.dimension import Dimension
from experiments.multiindex.gap import Gap
from experiments.multiindex.study import Study, Workspace
from experiments.multiindex.warm_start import WarmStart
from experiments.records import digest, recorded
from experiments.tables import write_table
from robustlr.runtime import is_first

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


def main(argv: Sequence[str] | None = None) -> None:
    with study_arguments(argv, __doc__, SCALES, "runs/multiindex", "MNIST, for the study warm-start") as arguments:
        studies = chosen_studies(SCALES[arguments.scale], arguments.studies)
        sources = data_sources(arguments.data, {study.dataset for study in studies.values() if study.dataset})
        for name, study in studies.items():
            _carry_out(name, study, Workspace(arguments.out, sources.get(study.dataset)), arguments.passes)


def _carry_out(name: str, study: Study, workspace: Workspace, passes: Sequence[bool]) -> None:
    settings = digest([dataclasses.asdict(study), workspace.fingerprint])
    for work in passes:
        records = {
            job: recorded(
                workspace.out,
                "-".join(map(str, (name, *job, settings))),
                functools.partial(_measured, name, study, job, workspace),
                work=work,
            )
            for job in study.jobs()
        }
    if not is_first():
        return
    finished = {job: record for job, record in records.items() if record}
    text = f"{study.description} {len(finished)} of {len(records)} runs are finished.\n\n"
    stem = Path(workspace.out, name)
    if finished:
        text += write_table(stem, *study.table(finished))
        stem.with_suffix(".md").write_text(text, encoding="utf-8")
        study.plot(finished).savefig(stem.with_suffix(".png"), dpi=80)
    print(text)


def _measured(name: str, study: Study, job: tuple, workspace: Workspace) -> dict:
    print(name, *job, flush=True)
    return {"format_version": 1, **study.measure(workspace, *job)}


if __name__ == "__main__":
    main()
