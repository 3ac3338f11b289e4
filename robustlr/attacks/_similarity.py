"""How far an attack moves the features that a classifier reads."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._linalg import widen
from robustlr._tree import PyTree
from robustlr.attacks._precision import full_precision
from robustlr.weights import Site, intercept, is_structured


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Similarity:
    """Mean cosines between feature vectors. A zero vector has the cosine 0.

    Attributes:
        attacked: Between each example and its adversarial one.
        unrelated: Between each example and the one before it. Collapsed features score near 1 in both, so only the
            gap between the two says anything.
    """

    attacked: jax.Array
    unrelated: jax.Array


@full_precision
def feature_similarity(
    apply_fn: Callable[[PyTree, jax.Array], jax.Array], params: PyTree, x: jax.Array, adversarial: jax.Array
) -> Similarity:
    """Measures how far an attack turns the features, which are the inputs of the model's last kernel.

    This is GTSONO's diagnostic, with a control that we added. It is no measure of robustness.

    Args:
        apply_fn: The model, `apply_fn(params, x)`.
        params: Its parameters.
        x: Clean inputs `[batch, ...]`, shuffled so that neighbours are unrelated.
        adversarial: The attacked inputs, in the same shape.

    Examples:
        >>> x, adversarial = jnp.eye(2), jnp.array([[0.8, 0.6], [0.6, 0.8]])
        >>> result = robustlr.attacks.feature_similarity(lambda w, x: x @ w, jnp.eye(2), x, adversarial)
        >>> round(float(result.attacked), 2), float(result.unrelated)
        (0.8, 0.0)

    References:
        Theodoropoulos, Liu, Chen, Saravanos and Theodorou, "A Robust Differential Neural ODE Optimizer", ICLR 2024.
    """
    if jnp.shape(x) != jnp.shape(adversarial) or jnp.ndim(x) < 2 or len(x) < 2:
        raise ValueError(
            f"x and adversarial must be batches of one shape, with two examples or more; got {jnp.shape(x)} and "
            f"{jnp.shape(adversarial)}."
        )
    clean, moved = (_directions(apply_fn, params, inputs) for inputs in (x, adversarial))
    return Similarity(*(jnp.sum(clean * other, axis=1).mean() for other in (moved, jnp.roll(clean, 1, axis=0))))


def _directions(apply_fn: Callable[..., jax.Array], params: PyTree, x: jax.Array) -> jax.Array:
    seen: list[jax.Array | None] = [None]

    def handler(site: Site, inputs: jax.Array, weight: Any) -> jax.Array | None:
        seen.append(inputs if site.repeats == 1 and not (site.lookup or site.in_while) else None)
        return weight._apply(site, inputs) if is_structured(weight) else None

    intercept(apply_fn, handler, keep_remat=False, on_mesh="typed")(params, x)
    if seen[-1] is None or len(seen[-1]) != len(x):
        raise ValueError("The model must end in a kernel of params, outside any loop, that reads a batch of features.")
    features = widen(seen[-1]).reshape(len(x), -1)
    norms = jnp.linalg.norm(features, axis=1, keepdims=True)
    return features / jnp.where(norms > 0, norms, 1)
