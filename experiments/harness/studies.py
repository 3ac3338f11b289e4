"""A script of studies. It declares them by scale, and its `Runner` says how one is measured and shown."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from experiments.harness import plots
from experiments.harness.arguments import chosen_studies, data_sources, parsed, script_parser
from experiments.harness.records import Record, Workspace
from experiments.harness.runs import Options, Runs
from experiments.harness.tables import Table, write_table
from robustlr.cli import add_host_options, join_if_asked
from robustlr.runtime import is_first, retain_freed_memory

Results = list[tuple[Any, list[Record]]]  # Each row that has finished seeds, with their records.

_EPILOG = "The same command again resumes. Processes and hosts that share --out divide the runs among themselves."


@dataclasses.dataclass(frozen=True)
class Row:
    """One line of a table. Of several candidates, validation chooses one. It may have its own data and seeds."""

    label: str
    candidates: list[Options]
    published: str = ""
    dataset: str = ""
    seeds: int | None = None

    @property
    def options(self) -> Options:
        (only,) = self.candidates
        return only


@dataclasses.dataclass(frozen=True)
class Study:
    """One table and its figures."""

    description: str
    dataset: str
    rows: Sequence[Any]
    seeds: int = 1


@dataclasses.dataclass
class Runner(abc.ABC):
    """Carries out one study. Tables and figures are keyed by what their files' names add to the study's."""

    study: Any
    workspace: Workspace

    @abc.abstractmethod
    def records(self, row: Any, seeds: range) -> Sequence[Record | None]:
        """A record for each seed, or None where it is unfinished."""

    @abc.abstractmethod
    def tables(self, results: Results) -> dict[str, Table]: ...

    @abc.abstractmethod
    def figures(self, results: Results) -> dict[str, Figure]: ...

    def description(self) -> str:
        return self.study.description

    @functools.cached_property
    def runs(self) -> Runs:
        return Runs(self.workspace, self.study.dataset)

    def results(self) -> Results:
        found = [(row, list(filter(None, self.records(row, self._seeds(row))))) for row in self.study.rows]
        return [(row, records) for row, records in found if records]

    def publish(self) -> None:
        """Writes the tables and figures of what has finished without diverging. Only the first process writes."""
        results, stem = self.results(), self.workspace.out / self.workspace.study
        finished = sum(len(records) for _, records in results)
        planned = sum(len(self._seeds(row)) for row in self.study.rows)
        text = f"{self.description()} {finished} of {planned} runs are finished."
        if diverged := [row.label for row, records in results for record in records if record.get("diverged")]:
            text += f" These diverged, and are left out: {', '.join(diverged)}."
        results = [(row, kept) for row, records in results if (kept := [r for r in records if not r.get("diverged")])]
        tables = self.tables(results)  # It may read records, which all processes must do together.
        if is_first():
            text += "\n\n" + "\n".join(write_table(Path(f"{stem}{end}"), *table) for end, table in tables.items())
            stem.parent.mkdir(parents=True, exist_ok=True)
            Path(f"{stem}.md").write_text(text, encoding="utf-8")
            print(text)
            for end, figure in (self.figures(results) if results else {}).items():
                plots.save(figure, Path(f"{stem}{end}.png"))

    def _seeds(self, row: Row) -> range:
        return range(row.seeds or self.study.seeds)


def run_studies(
    argv: Sequence[str] | None, description: str | None, scales: Mapping[str, Any], out: str, runner: type[Runner]
) -> None:
    """The script's main program. It sets the process up as the command does."""
    parser = script_parser(description, scales, out, _EPILOG)
    parser.add_argument("--data", nargs="+", default=[], metavar="NAME=PATH", help="images are by default from TFDS")
    parser.add_argument("--studies", nargs="+", help="by default all of the scale's")
    parser.add_argument("--tables-only", action="store_true", help="train nothing")
    add_host_options(parser)
    with parsed(parser, argv) as arguments:
        retain_freed_memory()
        join_if_asked(vars(arguments))
        studies = chosen_studies(scales[arguments.scale], arguments.studies)
        needed = {row.dataset or study.dataset for study in studies.values() for row in study.rows}
        sources = data_sources(arguments.data, needed - {""})
        for name, study in studies.items():
            if not arguments.tables_only:
                runner(study, Workspace(arguments.out, sources, name)).results()
            # A second pass only reads, and finds what other processes have finished meanwhile.
            runner(study, Workspace(arguments.out, sources, name, work=False)).publish()
