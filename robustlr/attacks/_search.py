"""An attack as a series of runs, so that a caller can drop broken examples between them.

A run's random draws follow from the key, the example's index, the attack's name and the run's number. They do
not depend on which examples share a batch.
"""

import dataclasses
import zlib
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp

from robustlr.attacks._losses import is_correct
from robustlr.attacks._problem import AttackResult, Problem
from robustlr.attacks._random_models import folded
from robustlr.attacks._threat import choose

# How far a wrong class must lead, relative to the size of the logits. A search continues until the lead is CLEAR, so
# that the point stays wrong on other hardware and in other batches. A minimum-norm attack needs only BARELY, which is
# just above float32's rounding.
CLEAR, BARELY = 1e-2, 1e-5


class Outcome(NamedTuple):
    """A run's point for each example, its score (higher is better), and its count of non-finite gradient entries."""

    point: jax.Array
    score: jax.Array
    nonfinite: jax.Array


class Search(Protocol):
    """An attack's settings. They are hashable, so one compiled program serves all its runs."""

    @property
    def name(self) -> str: ...

    @property
    def chained(self) -> bool:
        """Whether each run goes on from the point of the one before."""

    def runs(self, classes: int) -> int: ...

    def passes(self, classes: int) -> int:
        """The forward and backward passes of one run."""

    def __call__(
        self, problem: Problem, keys: jax.Array, run: jax.Array, start: jax.Array, active: jax.Array
    ) -> Outcome:
        """One run for each active example, each with its own key and number."""


class Best(NamedTuple):
    """Each example's best point so far, and whether to stop looking."""

    point: jax.Array
    score: jax.Array
    done: jax.Array

    @classmethod
    def none(cls, problem: Problem, active: jax.Array) -> Self:
        return cls(problem.threat.x, problem.filled(-jnp.inf), ~active)

    def offer(self, u: jax.Array, score: jax.Array) -> "Best":
        better = ~self.done & (score > self.score)
        return Best(choose(better, u, self.point), jnp.where(better, score, self.score), self.done)

    def offer_wrong(self, problem: Problem, u: jax.Array, clearness: jax.Array) -> "Best":
        """Keeps the most clearly wrong point, until one is clear. A random model can always be wrong more often."""
        best = self.offer(u, clearness)
        return best if problem.stochastic else best._replace(done=best.done | (best.score > CLEAR))


def run_keys(key: jax.Array, search: Search, index: jax.Array, run: jax.Array) -> jax.Array:
    key = jax.random.fold_in(key, zlib.crc32(search.name.encode()) >> 1)
    return jax.vmap(lambda index, run: jax.random.fold_in(jax.random.fold_in(key, index), run))(index, run)


def noise_key(problem: Problem, keys: jax.Array, step: Any) -> Any:
    """A stochastic model's keys for a step of a run. Step -1 stands for the run's common draws."""
    return folded(keys, step + 1) if problem.stochastic else None


def until_broken(key: jax.Array, problem: Problem, search: Search, result: AttackResult) -> AttackResult:
    """Runs `search` on the examples that `result` has as robust. A fresh forward pass decides which are broken."""

    def attempt(carry: tuple[Any, jax.Array, AttackResult]) -> tuple[Any, jax.Array, AttackResult]:
        number, start, result = carry
        keys, run = _numbered(key, problem, search, number)
        point, _, nonfinite = search(problem, keys, run, start, result.robust)
        result = dataclasses.replace(result, nonfinite_gradients=result.nonfinite_gradients + nonfinite)
        if problem.stochastic:
            return number + 1, point, problem.note(result, point, problem.answers(point), "misclassified")
        broken = result.robust & ~is_correct(problem.answers(point), problem.y)
        adversarial = choose(broken, point, result.adversarial)
        return number + 1, point, dataclasses.replace(result, adversarial=adversarial, robust=result.robust & ~broken)

    def unfinished(carry: tuple[Any, jax.Array, AttackResult]) -> jax.Array:
        return (carry[0] < search.runs(problem.classes)) & carry[2].robust.any()

    return jax.lax.while_loop(unfinished, attempt, (0, problem.threat.x, result))[2]


def best_of_runs(key: jax.Array, problem: Problem, search: Search, active: jax.Array) -> Outcome:
    """Every run of `search` on every active example, keeping the highest score."""

    def attempt(number: Any, carry: tuple[Best, jax.Array]) -> tuple[Best, jax.Array]:
        outcome = search(problem, *_numbered(key, problem, search, number), problem.threat.x, active)
        return carry[0].offer(outcome.point, outcome.score), carry[1] + outcome.nonfinite

    start = Best.none(problem, active), jnp.zeros_like(problem.y)
    best, nonfinite = jax.lax.fori_loop(0, search.runs(problem.classes), attempt, start)
    return Outcome(best.point, best.score, nonfinite)


def closest_result(problem: Problem, outcome: Outcome) -> AttackResult:
    """The result of a minimum-norm attack, whose score is minus the distance. It counts only within the radius.

    A stochastic model is wrong half of the time at the boundary of its mean logits, and more often beyond it.
    """
    clean = problem.unattacked()
    if problem.stochastic:
        result = closest_result(problem.averaged(), outcome)
        for u in (result.adversarial, problem.threat.stretch(outcome.point)):
            clean = problem.note(clean, u, problem.answers(u), "misclassified")
        return dataclasses.replace(clean, nonfinite_gradients=outcome.nonfinite, distance=result.distance)
    distance = jnp.where(clean.robust, -outcome.score, 0)
    robust = distance > problem.threat.eps
    adversarial = choose(clean.robust & ~robust, outcome.point, clean.adversarial)
    return dataclasses.replace(
        clean, adversarial=adversarial, robust=robust, nonfinite_gradients=outcome.nonfinite, distance=distance
    )


def _numbered(key: jax.Array, problem: Problem, search: Search, number: Any) -> tuple[jax.Array, jax.Array]:
    run = jnp.zeros_like(problem.y) + number
    return run_keys(key, search, problem.index, run), run
