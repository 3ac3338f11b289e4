"""The gradients that tell which of a model's directions matter. They need no labels."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._linalg import widen
from robustlr._tree import PyTree
from robustlr.weights import Site, intercept, is_structured

OUTPUTS = "logits", "values"
_MOST_CONFIDENCE = 0.8  # A model that is surer than this has nearly no gradient, so its logits are softened.


@dataclasses.dataclass(frozen=True)
class Signal:
    """A model, and the meaning of a change in its outputs.

    Attributes:
        outputs: `"logits"` counts the KL divergence, and `"values"` the squared difference. A function
            `outputs(result, *inputs)` is a loss.
        features: The path of a kernel whose inputs count as values, whatever that kernel makes of them.
    """

    apply_fn: Callable[..., Any]
    outputs: str | Callable[..., jax.Array]
    features: str | None = None

    def loss(self, key: jax.Array, params: PyTree, inputs: Sequence[Any]) -> jax.Array:
        """A number whose gradient g has the Fisher matrix as the mean of g g'."""
        key, features_key = jax.random.split(key)

        def handle(site: Site, x: jax.Array, weight: Any) -> jax.Array | None:
            site = site.convolving("auto")
            if site.path is not None and site.path == self.features and not site.lookup:
                x = _with_cotangent(x, jax.random.rademacher(features_key, x.shape, x.dtype))
            if is_structured(weight):
                return weight._apply(site, x)
            return site.apply(x, site.layout.to_standard(weight)) if site.geometry else None

        result = intercept(self.apply_fn, handle, on_mesh="gathered")(params, *inputs)
        if callable(self.outputs):
            return jnp.sum(self.outputs(result, *inputs))
        arrays = [widen(leaf) for leaf in jax.tree.leaves(result) if jnp.issubdtype(leaf.dtype, jnp.floating)]
        if not arrays:
            raise ValueError("apply_fn must return floats, such as logits or features; got only whole numbers or none.")
        are_logits = self.outputs == "logits" and len(arrays) == 1 and arrays[0].shape[-1:] > (1,)
        total = jnp.zeros(())
        for y, own_key in zip(arrays, jax.random.split(key, len(arrays)), strict=True):
            signs = jax.random.rademacher(own_key, y.shape, y.dtype)
            total += jnp.sum(y * (_through_softmax(jax.lax.stop_gradient(y), signs) if are_logits else signs))
        return total


def _through_softmax(logits: jax.Array, signs: jax.Array) -> jax.Array:
    """A vector with the covariance diag(p) - p p'. A label drawn from p gives the same, with far more variance."""
    logits = logits - logits.max(-1, keepdims=True)

    def too_sure(temperature: jax.Array) -> jax.Array:
        confidence = jnp.nanmean(1 / jnp.exp(logits / temperature).sum(-1))
        return (confidence > _MOST_CONFIDENCE) & (temperature < 1e6)

    temperature = jax.lax.while_loop(too_sure, lambda t: 1.25 * t, jnp.ones((), logits.dtype))
    p = jax.nn.softmax(logits / temperature)
    scaled = jnp.sqrt(p) * signs
    return scaled - p * scaled.sum(-1, keepdims=True)


@jax.custom_vjp
def _with_cotangent(x: jax.Array, cotangent: jax.Array) -> jax.Array:
    return x


_with_cotangent.defvjp(lambda x, cotangent: (x, cotangent), lambda cotangent, _: (cotangent, None))
