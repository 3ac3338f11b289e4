"""Auto-PGD (Croce and Hein, ICML 2020): momentum, and a step size that halves when progress stalls."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import check_choice, check_integer
from robustlr._tree import PyTree
from robustlr.attacks._losses import LOSSES, TARGETED_LOSSES, Loss
from robustlr.attacks._precision import full_precision
from robustlr.attacks._problem import ApplyFn, AttackResult, Problem, pose
from robustlr.attacks._random_models import SEARCH_DRAWS
from robustlr.attacks._search import Best, Outcome, best_of_runs, noise_key, until_broken
from robustlr.attacks._threat import Bounds, choose, each

_NEW_STEP_SHARE = 0.75  # The weight of the new step. The rest is momentum from the previous one.
_RISING_SHARE = 0.75  # The step size halves unless the loss rose in more than this share of a window's steps.


@full_precision
def apgd(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str,
    eps: float | jax.Array,
    loss: str | Loss | None = None,
    targets: int | None = None,
    steps: int = 100,
    restarts: int = 1,
    draws: int = SEARCH_DRAWS,
    bounds: Bounds = (0.0, 1.0),
    keep: str = "misclassified",
    stochastic: bool = False,
) -> AttackResult:
    """Auto-PGD: `pgd` with momentum, and a step size that starts at 2 eps and halves when progress stalls.

    A run costs `steps + 1` gradients, and ends once every example is broken. The arguments that are not listed here are
    those of `pgd`.

    Args:
        loss: `"cross-entropy"` (the default), `"dlr"` (the default with `targets`), `"margin"`, or, without
            `targets`, a function of `(logits, y)`. With too few classes for its denominator, DLR is the margin.
        targets: Aim at each of this many likeliest wrong classes in turn: APGD-T has 9. Any wrong answer counts.
        steps: Steps in each run.
        restarts: Runs for each target.
        keep: `"misclassified"` returns a wrongly classified point, or else `x`. `"best"` returns every
            example's point of highest loss, for training; `robust` then judges that point alone.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2], [0.55, 0.45]]), jnp.array([0, 0])
        >>> robustlr.attacks.apgd(key, model, w, x, y, norm="linf", eps=0.1).robust.tolist()
        [True, False]

    References:
        Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse parameter-free
        attacks", ICML 2020. We follow the authors' code.
    """
    check_choice("keep", keep, ("misclassified", "best"))
    search = APGD(loss or ("dlr" if targets else "cross-entropy"), targets, steps, restarts, draws, keep == "best")
    problem = pose(key, apply_fn, params, x, y, norm, eps, bounds, stochastic)
    clean = problem.unattacked()
    if keep == "misclassified":
        return problem.concluded(key, until_broken(key, problem, search, clean))
    point, _, nonfinite = best_of_runs(key, problem, search, jnp.ones_like(clean.robust))
    result = problem.note(clean, point, problem.answers(point), "last")
    return problem.concluded(key, dataclasses.replace(result, nonfinite_gradients=nonfinite))


class _Pace(NamedTuple):
    """The step size, and what decides when it halves."""

    size: jax.Array
    rises: jax.Array
    last_loss: jax.Array
    loss_at_check: jax.Array
    halved: jax.Array

    def after(self, step: Any, window: Any, loss: jax.Array, best_loss: jax.Array) -> tuple["_Pace", jax.Array]:
        """The pace after a step that ends a window of that length (0 if none), and where it has just halved."""
        start, check = step == 0, window > 0
        rises = self.rises + (~start & (loss > self.last_loss))
        stalled = (rises <= _RISING_SHARE * window) | (~self.halved & (best_loss <= self.loss_at_check))
        pace = _Pace(
            size=jnp.where(check & stalled, self.size / 2, self.size),
            rises=jnp.where(check, 0, rises),
            last_loss=jnp.where(start, 0, loss),  # The authors' code compares the first step with 0.
            loss_at_check=jnp.where(check | start, best_loss, self.loss_at_check),
            halved=jnp.where(check, stalled, self.halved),
        )
        return pace, check & stalled


class _State(NamedTuple):
    step: Any
    u: jax.Array
    previous: jax.Array
    pace: _Pace
    highest: Best
    highest_gradient: jax.Array
    wrong: Best
    nonfinite: jax.Array


@dataclasses.dataclass(frozen=True)
class APGD:
    """A `Search`. With `by_loss` it gives the point of highest loss, and never stops early."""

    loss: str | Loss = "cross-entropy"
    targets: int | None = None
    steps: int = 100
    restarts: int = 1
    draws: int = 1
    by_loss: bool = False
    chained = False

    def __post_init__(self) -> None:
        for name in ("steps", "restarts", "draws"):
            check_integer(name, getattr(self, name))
        if self.targets is not None:
            check_integer("targets", self.targets)
        if self.targets or not callable(self.loss):
            check_choice("loss", self.loss, LOSSES)

    @property
    def name(self) -> str:
        return "apgd-t" if self.targets else "apgd-dlr" if self.loss == "dlr" else "apgd-ce"

    def runs(self, classes: int) -> int:
        return self.restarts * min(self.targets or 1, classes - 1)

    def passes(self, classes: int) -> int:
        return 2 * (self.steps + 1) * self.draws

    def __call__(
        self, problem: Problem, keys: jax.Array, run: jax.Array, start: jax.Array, active: jax.Array
    ) -> Outcome:
        problem = problem.flattened().redrawn(noise_key(problem, keys, -1), self.draws)
        threat, loss, windows = problem.threat, self._loss(problem, run), jnp.asarray(window_ends(self.steps))

        def advance(state: _State) -> _State:
            step, u = state.step, state.u
            probe = problem.probe(loss, u, noise_key(problem, keys, step))
            nonfinite = state.nonfinite + jnp.where(state.wrong.done, 0, probe.nonfinite)
            wrong = (
                state.wrong if self.by_loss else state.wrong.offer_wrong(problem, u, problem.clearness(probe.logits))
            )
            highest_gradient = choose(probe.loss > state.highest.score, probe.gradient, state.highest_gradient)
            highest = state.highest.offer(u, probe.loss)

            pace, halved = state.pace.after(step, windows[step], probe.loss, highest.score)
            u, gradient = choose(halved, highest.point, u), choose(halved, highest_gradient, probe.gradient)
            ahead = threat.project(u + each(pace.size, u) * threat.steepest(gradient))
            share = jnp.where(step == 0, 1, _NEW_STEP_SHARE).astype(u.dtype)
            moved = threat.project(u + share * (ahead - u) + (1 - share) * (u - state.previous))
            return _State(step + 1, moved, u, pace, highest, highest_gradient, wrong, nonfinite)

        u, nothing = threat.sample_sphere(keys), Best.none(problem, active)
        zeros, counts = problem.filled(0), jnp.zeros_like(problem.y)
        pace = _Pace(zeros + 2 * threat.eps, counts, zeros, zeros, jnp.ones_like(active))
        state = jax.lax.while_loop(
            lambda state: (state.step <= self.steps) & ~state.wrong.done.all(),
            advance,
            _State(0, u, u, pace, nothing, jnp.zeros_like(u), nothing, counts),
        )
        best = state.highest if self.by_loss else state.wrong
        return Outcome(best.point.reshape(start.shape), best.score, state.nonfinite)

    def _loss(self, problem: Problem, run: jax.Array) -> Callable[[jax.Array], jax.Array]:
        if callable(self.loss) or not self.targets:
            loss = self.loss if callable(self.loss) else LOSSES[self.loss]
            return lambda logits: loss(logits, problem.y)
        target = problem.target(run // self.restarts)
        return functools.partial(TARGETED_LOSSES[self.loss], y=problem.y, target=target)


def window_ends(steps: int) -> np.ndarray:
    """For each step from 0, the length of the window that it ends, or 0. Windows shrink from 22% to 6% of a run."""
    length, shrink, least = (max(percent * steps // 100, 1) for percent in (22, 3, 6))
    lengths, end = np.zeros(steps + 1, np.int32), length
    while end <= steps:
        lengths[end] = length
        length = max(length - shrink, least)
        end += length
    return lengths
