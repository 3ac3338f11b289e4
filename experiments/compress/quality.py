"""Compresses trained models beside controls of the same size and recovery, and writes the table and the plot."""

import dataclasses
import functools
import resource
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from experiments.compress import tables
from experiments.compress.cases import SCALES, Case
from experiments.compress.controls import CONTROLS
from experiments.harness.arguments import chosen_studies, data_sources, parsed, script_parser
from experiments.harness.names import digest
from experiments.harness.records import Record, Workspace
from robustlr import data, training
from robustlr._tree import PyTree
from robustlr.deploy import open_run, stored_model
from robustlr.models import token_windows
from robustlr.runtime import retain_freed_memory
from robustlr.store import checkpoints, run_to_end
from robustlr.training import compressing

METHODS = "ours", *CONTROLS, "pruning"
_FIGURES = "clean_accuracy", "perplexity", "agreement", "divergence", "cosine"
_OTHER_WINDOWS = 32


@dataclasses.dataclass(frozen=True)
class Trial:
    """One case at one seed. Every method has a record before recovery and, if the case has steps, one after it."""

    workspace: Workspace
    name: str
    case: Case
    seed: int

    def records(self, methods: Sequence[str]) -> list[Record]:
        """Those that are finished. Only `methods` are measured now."""
        found = []
        for method in METHODS if self.case.peer else METHODS[:-1]:
            for steps in sorted({0, self.case.options["recover_steps"]}):
                workspace = dataclasses.replace(self.workspace, work=self.workspace.work and method in methods)
                measure = functools.partial(self._pruned if method == "pruning" else self._factorised, method, steps)
                if record := workspace.recorded(self._name(method, steps), measure):
                    found.append({"method": method, "steps": steps, "seed": self.seed} | record)
        workspace = dataclasses.replace(self.workspace, work=self.workspace.work and "ours" in methods)
        for steps in sorted({0, self.case.options["recover_steps"]}) if self.case.int8 else ():
            record = workspace.recorded(self._name("int8", steps), functools.partial(self._quantised, steps))
            found += [{"seed": self.seed} | row for row in (record["rows"] if record else ())]
        return found

    def _name(self, method: str, steps: int) -> str:
        settings = [self.case.options | {"recover_steps": steps}, self.case.trained]
        return f"{self.name}-{method}-{steps}-seed{self.seed}-{digest(settings)}"

    def _config(self, steps: int) -> training.CompressConfig:
        options: dict[str, Any] = self.case.options | {
            "data": self.workspace.sources[self.case.dataset],
            "recover_steps": steps,
        }
        if self.case.trained:
            folder = self.workspace.folder(f"{self.name}-dense-seed{self.seed}")
            config = training.Config(data=options["data"], seed=self.seed, attack_examples=0, **self.case.trained)
            training.train(config, folder)
            options["run"] = str(folder)
        return training.CompressConfig(**options, seed=self.seed)

    def _factorised(self, method: str, steps: int) -> Record:
        """A recovery starts from the stored model of the run without one."""
        config, folder = self._config(steps), self.workspace.folder(self._name(method, steps))
        start = self.workspace.folder(self._name(method, 0)) / "start"

        def stored(plan: compressing.Plan, *_: Any) -> tuple[PyTree, list[Record]]:
            checkpoint = checkpoints.read(start)
            return stored_model(checkpoint, plan.network, plan.describe()["data"])[0], checkpoint.notes["curve"]

        first = stored if steps and start.exists() else CONTROLS.get(method)
        finish = functools.partial(compressing.finish, first=first) if first else compressing.finish
        began = time.monotonic()
        options: dict[str, Any] = {"secret": None, "progress": True, "tensorboard": False}
        report = run_to_end("compress", config, folder, make_plan=compressing.make_plan, finish=finish, **options)
        record: Record = _of_report(report) | {"seconds": round(time.monotonic() - began)}
        record["peak_bytes"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if self.case.other_text:
            plan = compressing.make_plan(config)
            likeness = compressing.Likeness(plan, self._other_text(plan))
            own, dense = likeness.of(training.load(folder))
            record["other_perplexity"], record["dense"]["other_perplexity"] = own["perplexity"], dense["perplexity"]
        return record

    def _pruned(self, method: str, steps: int) -> Record:
        """It may recover for as long as ours did."""
        from experiments.compress import pruning  # It needs PyTorch.

        plan = compressing.make_plan(self._config(steps))
        ours = self.workspace.recorded(self._name("ours", steps), functools.partial(self._factorised, "ours", steps))
        assert ours
        pruned = pruning.pruned(plan, seconds=ours["recovery_seconds"])
        own, dense = compressing.Likeness(plan, plan.dataset.test).of(pruned.apply)
        record = _figures(own) | {"dense": _figures(dense)} | pruned.facts
        if self.case.other_text:
            own, _ = compressing.Likeness(plan, self._other_text(plan)).of(pruned.apply)
            record["other_perplexity"] = own["perplexity"]
        return record

    def _quantised(self, steps: int) -> Record:
        """Ours and the dense model by the same route, timed in turns."""
        plan = compressing.make_plan(self._config(steps))
        small = open_run(self.workspace.folder(self._name("ours", steps))).params
        files = [compressing.shipped(plan, params, "int8") for params in (small, plan.network.params)]
        batches = [compressing.usual_inputs(plan, count) for count in (1, plan.config.batch_size)]
        times = np.transpose([compressing.milliseconds(files, x) for x in batches]).tolist()
        likeness = compressing.Likeness(plan, plan.dataset.test)
        rows = [{"method": "ours-int8", "steps": steps}, {"method": "dense-int8", "steps": 0}]
        for row, file, own in zip(rows, files, times, strict=True):
            row |= _figures(likeness.of(file.apply)[0]) | {"bytes": len(file.content), "milliseconds": own}
        return {"rows": [rows[0] | {"against_milliseconds": times[1]}, rows[1]]}

    def _other_text(self, plan: compressing.Plan) -> data.Split:
        """A table's held-out texts, joined into running text."""
        assert self.case.other_text and plan.source.text
        pool = data.read_texts(self.workspace.sources[self.case.other_text], data.Columns(), labelled=False)
        texts = pool.columns["text"][pool.columns["part"] != "train"]
        windows = token_windows(plan.source.text, "\n".join(texts))[:_OTHER_WINDOWS]
        return data.Split(windows, windows)


def _figures(figures: Record) -> Record:
    return {name: figures.get(name) for name in _FIGURES}


def _of_report(report: Record) -> Record:
    size = report["compression"]
    record = _figures(report) | {name: size[name] for name in ("parameters", "multiply_adds", "bytes")}
    dense = _figures(report["dense"]) | {
        name: size[f"dense_{name}"] for name in ("parameters", "multiply_adds", "bytes")
    }
    return record | {
        "dense": dense,
        "milliseconds": [row["milliseconds"] for row in report["latency"]],
        "against_milliseconds": [row["dense_milliseconds"] for row in report["latency"]],
        "recovery_seconds": report["recovery"]["seconds"],
        "environment": report["environment"],
    }


def _shortened(case: Case, share: float) -> Case:
    return dataclasses.replace(
        case, options=case.options | {"recover_steps": round(share * case.options["recover_steps"])}
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/compress-study", "The same command again resumes.")
    parser.add_argument("--data", nargs="+", default=[], metavar="NAME=PATH", help="sst2, wikitext2, ucmerced, photos")
    parser.add_argument("--studies", nargs="+", help="by default all")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS, help="those to measure now")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--recovery-share", type=float, default=1.0, help="shortens every recovery")
    with parsed(parser, argv) as arguments:
        cases = chosen_studies(SCALES[arguments.scale], arguments.studies)
        needed = {name for case in cases.values() for name in (case.dataset, case.other_text) if name}
        workspace = Workspace(arguments.out, data_sources(arguments.data, needed))
    retain_freed_memory()
    results = {}
    for name, case in SCALES[arguments.scale].items():
        own, case = dataclasses.replace(workspace, work=name in cases), _shortened(case, arguments.recovery_share)
        trials = (Trial(own, name, case, seed) for seed in range(arguments.seeds))
        if records := [record for trial in trials for record in trial.records(arguments.methods)]:
            results[case.title] = records
    print(tables.write(Path(arguments.out), results))


if __name__ == "__main__":
    main()
