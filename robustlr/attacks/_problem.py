"""What every attack starts from, and what it gives back."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from robustlr._linalg import widen
from robustlr._tree import PyTree
from robustlr.attacks._losses import check_labels, check_logits, is_correct, logit_of, negative_margin, without
from robustlr.attacks._threat import Bounds, Threat, check_threat, choose, features
from robustlr.weights._factored import factored

ApplyFn = Callable[..., jax.Array]
Model = Callable[[jax.Array, jax.Array], jax.Array]

_TRAINING_MODE_ERRORS = "TraceContextError", "ModifyScopeVariableError", "InvalidRngError"  # Flax's, by name.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttackResult:
    """What an attack found.

    Attributes:
        adversarial: The attacked inputs, within the radius and the bounds. No gradient flows through them.
        robust: For each example, whether the clean input was classified correctly and the attack failed.
            Its mean is an upper bound on the true robust accuracy.
        nonfinite_gradients: For each example, how many gradient entries were NaN or infinite and were taken
            as zero. If any were, the attack was weaker than it looks.
        distance: From `fab` and `carlini_wagner`, the norm of the smallest perturbation that they found to
            succeed, even beyond the radius: 0 for a misclassified example, and infinite if they found none.
    """

    adversarial: jax.Array
    robust: jax.Array
    nonfinite_gradients: jax.Array
    distance: jax.Array | None = None


class Probe(NamedTuple):
    """The model at one point for each example. Non-finite entries of the gradient are counted, and set to zero."""

    loss: jax.Array
    logits: jax.Array
    gradient: jax.Array
    nonfinite: jax.Array


@dataclasses.dataclass(frozen=True)
class Problem:
    """A model, a batch and a threat.

    Attributes:
        model: `model(u, key)` gives logits in float32 or wider. Only a stochastic one reads the key.
        logits: Those of the clean inputs.
    """

    model: Model
    threat: Threat
    y: jax.Array
    logits: jax.Array
    stochastic: bool

    @property
    def classes(self) -> int:
        return self.logits.shape[-1]

    def flattened(self) -> "Problem":
        """The same problem on inputs `[batch, features]`. A CPU is slow to reduce over a short last axis."""
        shape, threat = self.threat.x.shape, self.threat
        x, low, high = (v.reshape(shape[0], -1) for v in (threat.x, threat.low, threat.high))
        threat = dataclasses.replace(threat, x=x, low=low, high=high)
        return dataclasses.replace(self, model=lambda u, key: self.model(u.reshape(shape), key), threat=threat)

    def unattacked(self) -> AttackResult:
        return AttackResult(self.threat.x, is_correct(self.logits, self.y), jnp.zeros_like(self.y))

    def filled(self, value: float) -> jax.Array:
        """One float for each example, sharded as the batch is."""
        return jnp.full_like(self.y, value, self.threat.x.dtype)

    def probe(self, loss: Callable[[jax.Array], jax.Array], u: jax.Array, key: jax.Array) -> Probe:
        """One forward and one backward pass. `loss(logits)` gives one value for each example."""

        def total(u: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            logits = self.model(u, key)
            values = loss(logits)
            return values.sum(), (values, logits)

        gradient, (values, logits) = jax.grad(total, has_aux=True)(u)
        return Probe(values.astype(u.dtype), logits, *finite_part(gradient))

    def target(self, rank: jax.Array) -> jax.Array:
        """Each example's wrong class of that rank among the clean logits, from 0 for the likeliest."""
        order = jnp.argsort(-without(self.logits, self.y), axis=-1)
        return logit_of(order, rank).astype(self.y.dtype)

    def clearness(self, logits: jax.Array) -> jax.Array:
        """How far a wrong answer leads, relative to the size of the rival logits; -inf for a right answer."""
        rivals = [z for both in (logits, self.logits) for z in (logit_of(both, self.y), without(both, self.y).max(-1))]
        # The clean margin caps that size, so that a large offset on all logits cannot hide a lead.
        size = jnp.minimum(jnp.abs(jnp.stack(rivals)).max(0), 1000 * jnp.abs(rivals[2] - rivals[3]))
        lead = negative_margin(logits, self.y) / jnp.where(size > 0, size, 1)
        lead = jnp.where(jnp.isfinite(logits).all(-1), lead, jnp.inf)
        return jnp.where(is_correct(logits, self.y), -jnp.inf, lead).astype(self.threat.x.dtype)

    def note(self, result: AttackResult, u: jax.Array, logits: jax.Array, keep: str) -> AttackResult:
        """`result` after trying `u`, which replaces all points if `keep` is "last", else those not yet wrong."""
        adversarial = choose(result.robust | (keep == "last"), u, result.adversarial)
        return dataclasses.replace(result, adversarial=adversarial, robust=result.robust & is_correct(logits, self.y))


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
    model = as_model(apply_fn, params, stochastic)
    logits = model(x, key)
    check_labels(y, len(x), logits.shape[1])
    threat = Threat.around(x, norm, constant(jnp.asarray(eps, x.dtype)), bounds)
    return Problem(model, threat, y.astype(jnp.int32), logits, stochastic)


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
