"""Compresses trained models beside controls of the same size and recovery, and writes the table and the plot."""

import dataclasses
import functools
import itertools
import resource
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments.compress import tables
from experiments.compress.cases import RECOVERIES, SCALES, Case
from experiments.compress.controls import CONTROLS
from experiments.harness.arguments import chosen_studies, data_sources, parsed, script_parser
from experiments.harness.names import digest
from experiments.harness.records import Record, Workspace
from experiments.harness.runs import outcome
from robustlr import data, training
from robustlr._tree import PyTree
from robustlr.deploy import open_run, stored_model
from robustlr.models import token_windows
from robustlr.runtime import retain_freed_memory
from robustlr.store import checkpoints, run_to_end
from robustlr.training import compressing

METHODS = "ours", *CONTROLS, "pruning", "int8", "unattacked", "autoattack"
_FIGURES = "clean_accuracy", "perplexity", "agreement", "divergence", "cosine"
_OTHER_TOKENS = 2**13


@dataclasses.dataclass(frozen=True)
class Trial:
    """One case at one seed. Each method has a record for each length of recovery."""

    workspace: Workspace
    name: str
    case: Case
    seed: int

    def records(self, methods: Sequence[str], recoveries: Sequence[str]) -> list[Record]:
        """Those that are finished. Only `methods` are measured now, at those `recoveries`."""
        measures = dict.fromkeys(("ours", *CONTROLS), self._factorised)
        measures |= {"pruning": self._pruned} if self.case.peer else {}
        measures |= {"int8": self._quantised} if self.case.int8 else {}
        measures |= {"unattacked": self._factorised, "autoattack": self._autoattacked} if self.case.eps else {}
        found = []
        for (recovery, steps), (method, measure) in itertools.product(self.case.steps().items(), measures.items()):
            work = self.workspace.work and method in methods and recovery in recoveries
            workspace = dataclasses.replace(self.workspace, work=work)
            if record := workspace.recorded(self._name(method, steps), functools.partial(measure, method, steps)):
                facts = {"method": method, "recovery": recovery, "steps": steps, "seed": self.seed}
                found += [facts | row for row in record.get("rows", [record])]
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
        config = dataclasses.replace(config, eps=(0.0,)) if method == "unattacked" else config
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
        if self.case.eps:
            record["attacked"] = self._attacked(folder, "quick")
            record["dense"] |= self._dense_attacked(config)
        if self.case.other_text:
            plan = compressing.make_plan(config)
            likeness = compressing.Likeness(plan, self._other_text(plan))
            own, dense = likeness.of(training.load(folder))
            record["other_perplexity"], record["dense"]["other_perplexity"] = own["perplexity"], dense["perplexity"]
        return record

    def _ours(self, steps: int) -> Record:
        record = self.workspace.recorded(self._name("ours", steps), functools.partial(self._factorised, "ours", steps))
        assert record, "Another process is measuring it."
        return record

    def _pruned(self, method: str, steps: int) -> Record:
        """It may recover for as long as ours did."""
        from experiments.compress import pruning  # It needs PyTorch.

        plan = compressing.make_plan(self._config(steps))
        pruned = pruning.pruned(plan, seconds=self._ours(steps)["recovery_seconds"])
        own, dense = compressing.Likeness(plan, plan.dataset.test).of(pruned.apply)
        record = _figures(own) | {"dense": _figures(dense)} | pruned.facts
        if self.case.eps:
            record["attacked"] = self._under_attack(pruned.differentiable, (), "quick")
            record["dense"] |= self._dense_attacked(plan.config)
        if self.case.other_text:
            own, _ = compressing.Likeness(plan, self._other_text(plan)).of(pruned.apply)
            record["other_perplexity"] = own["perplexity"]
        return record

    def _quantised(self, method: str, steps: int) -> Record:
        """Ours and the dense model by the same route, timed in turns."""
        self._ours(steps)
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

    def _autoattacked(self, method: str, steps: int) -> Record:
        """Ours under the whole ensemble. The others meet only its first stages, which can only flatter them."""
        folder = self.workspace.folder(self._name("ours", steps))
        ours = self._ours(steps)
        return _figures(ours) | {"parameters": ours["parameters"], "attacked": self._attacked(folder, "standard")}

    def _dense_attacked(self, config: training.CompressConfig) -> Record:
        name = f"{self.name}-dense-seed{self.seed}-{digest(self.case.trained)}"
        record = self.workspace.recorded(name, lambda: {"attacked": self._attacked(Path(str(config.run)), "quick")})
        assert record, "Another process is measuring it."
        return {"attacked": record["attacked"]}

    def _attacked(self, run: Path, ensemble: str) -> Record:
        model = training.load(run)
        return self._under_attack(model.apply_fn, model.params, ensemble, run.with_name(f"{run.name}-{ensemble}"))

    def _under_attack(self, apply_fn: Any, params: PyTree, ensemble: str, folder: Path | None = None) -> Record:
        """On the whole test split. `folder` holds the progress."""
        test = data.load(self.workspace.sources[self.case.dataset], seed=self.seed).test
        problem = jax.random.key(0), apply_fn, params, test.inputs(), test.y
        options: dict[str, Any] = {"norm": "linf", "eps": self.case.eps, "channels_first": False, "folder": folder}
        return outcome(training.evaluate(*problem, ensemble=ensemble, **options)) | {"ensemble": ensemble}

    def _other_text(self, plan: compressing.Plan) -> data.Split:
        """A table's held-out texts, joined into running text."""
        assert self.case.other_text and plan.source.text
        pool = data.read_texts(self.workspace.sources[self.case.other_text], data.Columns(), labelled=False)
        texts = pool.columns["text"][pool.columns["part"] != "train"]
        windows = token_windows(plan.source.text, "\n".join(texts))[: _OTHER_TOKENS // plan.source.text.max_tokens]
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


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/compress-study", "The same command again resumes.")
    parser.add_argument("--data", nargs="+", default=[], metavar="NAME=PATH", help="sst2, wikitext2, ucmerced, photos")
    parser.add_argument("--studies", nargs="+", help="by default all")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS, help="those to measure now")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--recoveries", nargs="+", choices=RECOVERIES, default=RECOVERIES, help="those to measure now")
    with parsed(parser, argv) as arguments:
        cases = chosen_studies(SCALES[arguments.scale], arguments.studies)
        needed = {name for case in cases.values() for name in (case.dataset, case.other_text) if name}
        workspace = Workspace(arguments.out, data_sources(arguments.data, needed))
    retain_freed_memory()
    results, chosen = {}, (arguments.methods, arguments.recoveries)
    for name, case in SCALES[arguments.scale].items():
        own = dataclasses.replace(workspace, work=name in cases)
        trials = (Trial(own, name, case, seed) for seed in range(arguments.seeds))
        if records := [record for trial in trials for record in trial.records(*chosen)]:
            results[case.title] = records
    print(tables.write(Path(arguments.out), results))


if __name__ == "__main__":
    main()
