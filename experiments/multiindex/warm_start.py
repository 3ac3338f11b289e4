"""Adversarial training of a classifier from a standard run, against the same from a random start."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.multiindex import plots
from experiments.multiindex.study import Records, Study, Workspace
from experiments.records import Record, digest
from experiments.tables import Table, monitor_label, percentages
from robustlr import training

# The options of each arm but the cold one, beside its warm start.
ARMS: dict[str, dict[str, Any]] = {
    "cold": {},
    "warm": {},
    "warm, convolutions frozen": {"freeze": "conv"},
    "warm, head alone": {"train_only": "head"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarmStart(Study):
    dataset: str = "mnist"
    objective: str = "rs-fgsm"
    eps: float = 0.2
    epochs: int = 3
    repeats: int = 3
    attacked: int = 500

    @property
    def description(self) -> str:
        return (
            f"A dense `convnet` on {self.dataset}, trained by {self.objective} at Linf {self.eps:g} for {self.epochs} "
            "epochs. A warm start has had as many standard epochs before. All arms have the same untuned settings. "
            "The paper's own settings and figures were not available to us."
        )

    def jobs(self) -> Iterable[tuple[Any, ...]]:
        return [(seed,) for seed in range(self.repeats)]

    def measure(self, workspace: Workspace, *job: Any) -> Record:
        assert workspace.source
        shared = {"model": "convnet", "method": "dense", "batch_size": 100, "learning_rate": 3e-3, "attack_examples": 0}
        config = training.Config(data=workspace.source, seed=job[0], epochs=self.epochs, **shared)  # type: ignore[arg-type]
        folder = workspace.out / "runs" / f"warm-start-{job[0]}-{digest(dataclasses.asdict(self))}"
        training.train(config, folder / "standard")
        config = dataclasses.replace(config, adversarial=self.objective, eps=(self.eps,), keep="last")
        arms = {}
        for index, (arm, options) in enumerate(ARMS.items()):
            run, start = folder / str(index), None if arm == "cold" else str(folder / "standard")
            report = training.train(dataclasses.replace(config, warm_start=start, **options), run)
            epochs = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
            arms[arm] = {"clean": report["clean_accuracy"], "pgd": [epoch["checkup"]["pgd"] for epoch in epochs]}
            if self.attacked:
                ((row,),) = training.evaluate_runs(run, ensemble="quick", limit=self.attacked)
                arms[arm]["quick"] = row["accuracy"]
        return {"arms": arms, "attack": report["monitor"]["attack"]}

    def table(self, records: Records) -> Table:
        rows = []
        for arm in ARMS:
            runs = [record["arms"][arm] for record in records.values()]
            row = [arm, str(len(runs)), *(percentages([run["pgd"][epoch] for run in runs]) for epoch in (0, -1))]
            rows.append(
                row + [percentages([run[n] for run in runs]) if n in runs[0] else "" for n in ("clean", "quick")]
            )
        header = [
            "Start",
            "Seeds",
            f"Validation {monitor_label(records.values())} %, first epoch",
            "Last epoch",
            "Test %",
        ]
        return [*header, f"Quick ensemble on {self.attacked:,} %"], rows

    def plot(self, records: Records) -> Figure:
        figure, (axes,) = plots.panels(1)
        epochs = range(1, self.epochs + 1)
        for index, arm in enumerate(ARMS):
            for record in records.values():
                axes.plot(epochs, 100 * np.array(record["arms"][arm]["pgd"]), color=f"C{index}", marker=".", label=arm)
        axes.set_xticks(epochs[:: -(-self.epochs // 10)])
        axes.set(title=f"{self.dataset}, Linf {self.eps:g}", xlabel="Adversarial epoch")
        axes.set_ylabel(f"Validation {monitor_label(records.values())}, %")
        return plots.with_legend(figure)
