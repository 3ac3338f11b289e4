"""Two problems in the plane whose most robust predictor is no function of the target's direction. They are ours."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy import optimize

from experiments.harness import plots
from experiments.harness.records import Record, Workspace
from experiments.harness.tables import Table
from experiments.multiindex.study import Records, Study
from robustlr import multiindex


class Problem(NamedTuple):
    """y = <u, x>, with independent Gaussian entries of x."""

    norm: str
    eps: float
    direction: tuple[float, float]
    variances: tuple[float, float]

    @property
    def u(self) -> np.ndarray:
        return np.array(self.direction) / np.linalg.norm(self.direction)

    def reach(self, w: np.ndarray) -> Any:
        """How far the attack can move <w, x>."""
        return self.eps * np.linalg.norm(w, 2 if self.norm == "l2" else 1, axis=-1)

    def linear_risk(self, w: np.ndarray) -> Any:
        error = np.sqrt((w - self.u) ** 2 @ self.variances)
        return error**2 + 2 * np.sqrt(2 / np.pi) * error * self.reach(w) + self.reach(w) ** 2

    def floor(self) -> float:
        """The least risk of any function of <u, x>."""
        variance = self.u**2 @ self.variances
        return float(variance * multiindex.least_risk("he1", eps=float(self.reach(self.u) / variance**0.5)))


PROBLEMS = {
    "linf": Problem("linf", 0.8, (3, 1), (1, 1)),
    "coupled": Problem("l2", 1.0, (1, 1), (4, 0.25)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counterexamples(Study):
    test_examples: int = 200_000

    @property
    def description(self) -> str:
        return (
            "Where the theorem's assumptions fail: y = <u, x> in the plane. The best linear predictor's risk is a "
            f"closed form, and is also measured by the strong attack on {self.test_examples:,} points."
        )

    def cases(self) -> Iterable[tuple[Any, ...]]:
        return [(name,) for name in PROBLEMS]

    def measure(self, workspace: Workspace, *job: Any) -> Record:
        problem, key = PROBLEMS[job[0]], jax.random.key(job[1])
        best = optimize.minimize(problem.linear_risk, problem.u / 2, method="Nelder-Mead", tol=1e-9)
        along = optimize.minimize_scalar(lambda m: problem.linear_risk(m * problem.u), bounds=(0, 1))
        teacher = multiindex.Teacher(jnp.array([problem.u]), "he1", root=jnp.diag(jnp.array(problem.variances) ** 0.5))
        x, y = teacher.sample(key, self.test_examples)
        attacked = multiindex.adversarial_risk(key, lambda x: x @ best.x, x, y, eps=problem.eps, norm=problem.norm)
        figures = {"risk": best.fun, "attacked": attacked, "floor": problem.floor(), "along": along.fun}
        return {"w": best.x.tolist()} | {name: float(value) for name, value in figures.items()}

    def table(self, records: Records) -> Table:
        rows = []
        for (name,), (record,) in records.items():
            problem = PROBLEMS[name]
            vectors = (
                ", ".join(f"{round(v, 3) + 0:g}" for v in each) for each in (problem.variances, problem.u, record["w"])
            )
            figures = (f"{record[figure]:.3f}" for figure in ("risk", "attacked", "floor", "along"))
            rows.append([problem.norm, f"{problem.eps:g}", *vectors, *figures])
        header = ["Norm", "Radius", "Variances", "u", "Best w", "Its risk", "Measured"]
        return [*header, "Best function of <u, x>", "Best multiple of u"], rows

    def plot(self, records: Records) -> Figure:
        figure, row = plots.panels(len(records))
        grid = np.stack(np.meshgrid(*[np.linspace(-0.3, 1.1, 201)] * 2), -1)
        for axes, ((name,), (record,)) in zip(row, records.items(), strict=True):
            problem = PROBLEMS[name]
            axes.contourf(grid[..., 0], grid[..., 1], problem.linear_risk(grid), [0, record["floor"]], colors="#bcd7ee")
            axes.fill([], [], color="#bcd7ee", label="w that beat the floor\nof functions of <u, x>")
            axes.axline((0, 0), tuple(problem.u), color="black", lw=1, label="multiples of u")
            axes.plot(*record["w"], "o", label="the best w")
            title = f"{problem.norm}, radius {problem.eps:g}, variances {problem.variances}"
            axes.set(title=title, xlabel="$w_1$", ylabel="$w_2$", aspect="equal")
        return figure
