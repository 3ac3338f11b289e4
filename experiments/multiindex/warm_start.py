"""Adversarial training of a classifier from a standard run, against the same from a random start."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.harness import plots
from experiments.harness.records import Record, Workspace
from experiments.harness.runs import Runs, seeded
from experiments.harness.tables import Table, column, monitor_label, percentages
from experiments.multiindex.study import Records, Study

_SHARED = {"model": "convnet", "method": "dense", "batch_size": 100, "learning_rate": 3e-3}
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

    def cases(self) -> Iterable[tuple[Any, ...]]:
        return [()]

    def measure(self, workspace: Workspace, *job: Any) -> Record:
        runs, arms = Runs(workspace, self.dataset), {}
        standard = _SHARED | {"epochs": self.epochs}
        adversarial = standard | {"adversarial": self.objective, "eps": self.eps, "keep": "last"}
        for arm, options in ARMS.items():
            run = seeded(adversarial | options | ({} if arm == "cold" else {"warm_start": standard}), job[0])
            report = runs.report(run)
            arms[arm] = {"clean": report["clean_accuracy"], "pgd": column(runs.epochs(run), "checkup", "pgd")}
            if self.attacked:
                arms[arm]["quick"] = runs.evaluated(run, "quick", self.attacked)["accuracy"]
        return {"arms": arms, "attack": report["monitor"]["attack"]}

    def table(self, records: Records) -> Table:
        rows = []
        for arm in ARMS:
            runs = column(records[()], "arms", arm)
            monitored = (percentages(column(runs, "pgd", epoch)) for epoch in (0, -1))
            tested = (percentages(column(runs, name)) for name in ("clean", "quick") if name in runs[0])
            rows.append([arm, str(len(runs)), *monitored, *tested])
        first = f"Validation {monitor_label(records[()])} %, first epoch"
        header = ["Start", "Seeds", first, "Last epoch", "Test %"]
        return [*header, f"Quick ensemble on {self.attacked:,} %"], rows

    def plot(self, records: Records) -> Figure:
        figure, (axes,) = plots.panels()
        epochs = range(1, self.epochs + 1)
        for index, arm in enumerate(ARMS):
            for record in records[()]:
                axes.plot(epochs, 100 * np.array(record["arms"][arm]["pgd"]), color=f"C{index}", marker=".", label=arm)
        axes.set_xticks(epochs[:: -(-self.epochs // 10)])
        axes.set(title=f"{self.dataset}, Linf {self.eps:g}", xlabel="Adversarial epoch")
        axes.set_ylabel(f"Validation {monitor_label(records[()])}, %")
        return figure
