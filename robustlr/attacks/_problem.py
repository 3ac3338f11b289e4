"""`Problem`, the model, batch and threat that every attack works on, and `AttackResult`, which it returns."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from robustlr._linalg import widen
from robustlr._tree import PyTree
from robustlr.attacks._losses import check_labels, check_logits, is_correct, logit_of, negative_margin, without
from robustlr.attacks._random_models import (
    SEARCH_DRAWS,
    VERDICT_DRAWS,
    as_mask,
    correct_share,
    example_keys,
    folded,
    over_draws,
    standing,
)
from robustlr.attacks._threat import Bounds, Threat, check_threat, choose, features
from robustlr.weights import factored

ApplyFn = Callable[..., jax.Array]
Model = Callable[[jax.Array, Any], jax.Array]
Objective = Callable[[jax.Array, Any], tuple[jax.Array, jax.Array]]  # Maps a point and a key to losses and logits.

_TRAINING_MODE_ERRORS = "TraceContextError", "ModifyScopeVariableError", "InvalidRngError"  # Flax's, by name.
_VERDICT = 2**30  # Folded into the keys of the final verdict. No draw of a search has so large a number.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttackResult:
    """What an attack found.

    Attributes:
        adversarial: The attacked inputs, within the radius and the bounds. No gradient flows through them.
        robust: For each example, whether the clean input was classified correctly and the attack failed.
            Its mean is an upper bound on the true robust accuracy. For a stochastic model it is true with the
            probability `share`, and its mean is that of `share` to within one example.
        nonfinite_gradients: For each example, how many gradient entries were NaN or infinite and were taken
            as zero. If any were, the attack was weaker than it looks.
        distance: From `fab` and `carlini_wagner`, the norm of the smallest perturbation that they found to
            succeed, even beyond the radius: 0 for a misclassified example, and infinite if they found none.
            For a stochastic model it is that of the mean logits.
        share: For a stochastic model, the share of 64 fresh draws that classify each `adversarial` input correctly.
    """

    adversarial: jax.Array
    robust: jax.Array
    nonfinite_gradients: jax.Array
    distance: jax.Array | None = None
    share: jax.Array | None = None


class Probe(NamedTuple):
    """The model at one point for each example. Non-finite entries of the gradient are counted, and set to zero.

    The logits are as `Problem.answers` gives them.
    """

    loss: jax.Array
    logits: jax.Array
    gradient: jax.Array
    nonfinite: jax.Array


@dataclasses.dataclass(frozen=True)
class Problem:
    """A model, a batch and a threat.

    Attributes:
        apply: `apply(u, key)` gives a batch's logits in float32 or wider. Only a stochastic model reads the key.
        logits: Those of the clean inputs.
        keys, draws: For a stochastic model, each example's key to the common draws, and how many a mean takes.
    """

    apply: Model
    threat: Threat
    y: jax.Array
    logits: jax.Array
    keys: Any = None
    draws: int = VERDICT_DRAWS

    @property
    def classes(self) -> int:
        return self.logits.shape[-1]

    @property
    def stochastic(self) -> bool:
        return self.keys is not None

    @property
    def index(self) -> jax.Array:
        """Each example's place, sharded as the batch is."""
        return jnp.zeros_like(self.y) + jnp.arange(len(self.y))

    def model(self, u: jax.Array, key: Any) -> jax.Array:
        """The logits. A stochastic model sees each example alone, with a key of its own."""
        if not self.stochastic:
            return self.apply(u, key)
        return jax.vmap(lambda u, key: self.apply(u[None], key)[0])(u, example_keys(key, self.index))

    def answers(self, u: jax.Array) -> jax.Array:
        """The logits by which points are compared: for a stochastic model, `[draws, batch, classes]`."""
        if not self.stochastic:
            return self.apply(u, None)
        return over_draws(lambda keys: self.model(u, keys), self.keys, self.draws)

    def mean(self, loss: Callable[[jax.Array], jax.Array], answers: jax.Array) -> jax.Array:
        return jax.vmap(loss)(answers).mean(0) if self.stochastic else loss(answers)

    def redrawn(self, keys: Any, draws: int = SEARCH_DRAWS) -> "Problem":
        """A stochastic problem with other common draws, and its mean clean logits on them."""
        if not self.stochastic:
            return self
        problem = dataclasses.replace(self, keys=keys, draws=draws)
        return dataclasses.replace(problem, logits=problem.answers(self.threat.x).mean(0))

    def averaged(self) -> "Problem":
        """The problem of a stochastic model's mean logits, which have a boundary to look for."""
        if not self.stochastic:
            return self
        return Problem(lambda u, _: self.answers(u).mean(0), self.threat, self.y, self.answers(self.threat.x).mean(0))

    def flattened(self) -> "Problem":
        """The same problem on inputs `[batch, features]`. A CPU is slow to reduce over a short last axis."""
        (examples, *shape), threat = self.threat.x.shape, self.threat
        x, low, high = (v.reshape(examples, -1) for v in (threat.x, threat.low, threat.high))
        threat = dataclasses.replace(threat, x=x, low=low, high=high)
        return dataclasses.replace(self, apply=lambda u, key: self.apply(u.reshape(len(u), *shape), key), threat=threat)

    def unattacked(self) -> AttackResult:
        """The result for the clean inputs. For a stochastic model, `share` holds `standing` until `concluded` runs."""
        if self.stochastic:
            share = standing(self.answers(self.threat.x), self.y)
            return AttackResult(self.threat.x, share > 0, jnp.zeros_like(self.y), share=share)
        return AttackResult(self.threat.x, is_correct(self.logits, self.y), jnp.zeros_like(self.y))

    def filled(self, value: float) -> jax.Array:
        """One float for each example, sharded as the batch is."""
        return jnp.full_like(self.y, value, self.threat.x.dtype)

    def probe(self, loss: Callable[[jax.Array], jax.Array], u: jax.Array, key: Any) -> Probe:
        """One forward and one backward pass. `loss(logits)` gives one value for each example."""

        def objective(u: jax.Array, key: Any) -> tuple[jax.Array, jax.Array]:
            logits = self.model(u, key)
            return loss(logits), logits

        probe = self.differentiate(objective, u, key)
        return probe._replace(loss=self.mean(loss, probe.logits).astype(u.dtype)) if self.stochastic else probe

    def differentiate(self, objective: Objective, u: jax.Array, key: Any) -> Probe:
        """For a stochastic model the loss and the gradient are means over new draws from `key`."""

        def total(u: jax.Array, key: Any) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            values, logits = objective(u, key)
            return values.sum(), (values, logits)

        def once(key: Any) -> Probe:
            gradient, (values, logits) = jax.grad(total, has_aux=True)(u, key)
            return Probe(values.astype(u.dtype), logits, *finite_part(gradient))

        def add(number: Any, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            new = once(folded(example_keys(key, self.index), number))
            return sums[0] + new.loss, sums[1] + new.gradient, sums[2] + new.nonfinite

        if not self.stochastic:
            return once(key)
        zeros = self.filled(0), jnp.zeros_like(u), jnp.zeros_like(self.y)
        loss, gradient, nonfinite = jax.lax.fori_loop(0, self.draws, add, zeros)
        return Probe(loss / self.draws, self.answers(u), gradient / self.draws, nonfinite)

    def target(self, rank: jax.Array) -> jax.Array:
        """Each example's wrong class of that rank among the clean logits, from 0 for the likeliest."""
        order = jnp.argsort(-without(self.logits, self.y), axis=-1)
        return logit_of(order, rank).astype(self.y.dtype)

    def clearness(self, logits: jax.Array) -> jax.Array:
        """How far a wrong answer leads, relative to the size of the rival logits; -inf for a right answer.

        For a stochastic model it grows with the number of draws that are wrong.
        """
        if self.stochastic:
            return -standing(logits, self.y).astype(self.threat.x.dtype)
        rivals = [z for both in (logits, self.logits) for z in (logit_of(both, self.y), without(both, self.y).max(-1))]
        # The clean margin caps that size, so that a large offset on all logits cannot hide a lead.
        size = jnp.minimum(jnp.abs(jnp.stack(rivals)).max(0), 1000 * jnp.abs(rivals[2] - rivals[3]))
        lead = negative_margin(logits, self.y) / jnp.where(size > 0, size, 1)
        lead = jnp.where(jnp.isfinite(logits).all(-1), lead, jnp.inf)
        return jnp.where(is_correct(logits, self.y), -jnp.inf, lead).astype(self.threat.x.dtype)

    def note(self, result: AttackResult, u: jax.Array, logits: jax.Array, keep: str) -> AttackResult:
        """`result` after trying `u`, which replaces all points if `keep` is "last", else those not yet wrong.

        For a stochastic model, `u` replaces the points at which the model is right more often than at `u`.
        """
        if result.share is not None:
            share = standing(logits, self.y)
            better = (result.robust & (share < result.share)) | (keep == "last")
            adversarial, share = choose(better, u, result.adversarial), choose(better, share, result.share)
            return dataclasses.replace(result, adversarial=adversarial, robust=share > 0, share=share)
        adversarial = choose(result.robust | (keep == "last"), u, result.adversarial)
        return dataclasses.replace(result, adversarial=adversarial, robust=result.robust & is_correct(logits, self.y))

    def verdict(self, u: jax.Array) -> jax.Array:
        """How often a stochastic model is right at `u`, on draws that have had no part in choosing it."""
        fresh = dataclasses.replace(self, keys=folded(self.keys, _VERDICT), draws=VERDICT_DRAWS)
        return correct_share(fresh.answers(u), self.y)

    def concluded(self, key: jax.Array, result: AttackResult) -> AttackResult:
        """`result` with a stochastic model's verdict."""
        if not self.stochastic:
            return result
        share = self.verdict(result.adversarial)
        return dataclasses.replace(result, robust=as_mask(key, share), share=share)


def pose(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    norm: str,
    eps: Any,
    bounds: Bounds,
    stochastic: bool,
) -> Problem:
    """Checks the arguments that all attacks share, and runs the model on the clean inputs."""
    check_threat(x, norm, eps, bounds)
    x, y = constant(widen(x)), jnp.asarray(y)
    apply = as_model(apply_fn, params, stochastic)
    logits = apply(x, key)
    check_labels(y, len(x), logits.shape[1])
    threat = Threat.around(x, norm, constant(jnp.asarray(eps, x.dtype)), bounds)
    problem = Problem(apply, threat, y.astype(jnp.int32), logits)
    return dataclasses.replace(problem, keys=example_keys(key, problem.index)) if stochastic else problem


def as_model(apply_fn: ApplyFn, params: PyTree, stochastic: bool) -> Model:
    params = constant(params)
    return for_loops(lambda u, key: infer(apply_fn, params, u, key if stochastic else None))


def infer(apply_fn: ApplyFn, params: PyTree, u: jax.Array, key: jax.Array | None) -> jax.Array:
    """The checked logits. Only a stochastic model has a key."""
    try:
        logits = apply_fn(params, u) if key is None else apply_fn(params, u, key)
    except Exception as error:
        if type(error).__name__ not in _TRAINING_MODE_ERRORS:
            raise
        raise ValueError(
            "apply_fn changes the model's state or draws from its random streams, as BatchNorm and dropout do when "
            "left in training mode. Put the model in inference mode: model.eval() in NNX, or its own flag in Linen."
        ) from error
    check_logits(logits, len(u))
    return widen(logits)


def for_loops(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`fn` without XLA's own CPU convolutions, whose derivatives are many times slower inside a loop."""
    rewritten = factored(lambda _, *args: fn(*args), convolutions="patches")
    return lambda *args: rewritten(None, *args)


def constant(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.core.Tracer) else leaf, tree)


def finite_part(gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gradient with zero for each non-finite entry, and each example's count of those."""
    finite = jnp.isfinite(gradient)
    return jnp.where(finite, gradient, 0), jnp.sum(~finite, axis=features(gradient), dtype=jnp.int32)
