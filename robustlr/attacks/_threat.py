"""The threat model: a ball around each example, inside the box of valid inputs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import check_choice, check_number, is_concrete

NORMS = ("linf", "l2")
Bounds = tuple[Any, Any] | None


@dataclasses.dataclass(frozen=True)
class Threat:
    """The inputs within `eps` of `x` in `norm`, and inside `bounds`. Every norm is per example."""

    x: jax.Array
    norm: str
    eps: Any
    bounds: Bounds

    def __post_init__(self) -> None:
        check_choice("norm", self.norm, NORMS)
        check_number("eps", self.eps)
        if self.bounds is not None and (not isinstance(self.bounds, tuple | list) or len(self.bounds) != 2):
            raise TypeError(f"bounds must be (low, high) or None, got {self.bounds!r}.")
        if not is_concrete(self.x, self.bounds):
            return
        x = np.asarray(self.x)
        if not np.isfinite(x).all():
            raise ValueError("x must be finite, got NaN or infinity. Remove those examples.")
        if self.bounds is not None:
            low, high = (np.asarray(bound, x.dtype) for bound in self.bounds)
            if (x < low).any() or (x > high).any():
                raise ValueError(
                    f"x must lie within bounds={self.bounds}, got values from {x.min():g} to {x.max():g}. "
                    "Scale the data and normalise inside the model, or pass its true bounds or None."
                )

    def steepest(self, gradient: jax.Array) -> jax.Array:
        """The step of length 1 that follows `gradient` furthest; zero for a zero gradient."""
        if self.norm == "linf":
            return jnp.sign(gradient)
        # Scaling by the largest entry first keeps tiny gradients from vanishing in the square.
        largest = jnp.max(jnp.abs(gradient), axis=range(1, gradient.ndim), keepdims=True)
        scaled = gradient / jnp.where(largest > 0, largest, 1)
        return scaled / jnp.maximum(_length(scaled), 1)

    def project(self, u: jax.Array) -> jax.Array:
        if self.norm == "linf":
            u = jnp.clip(u, self.x - self.eps, self.x + self.eps)
        else:
            length = _length(u - self.x)
            u = self.x + (u - self.x) * jnp.where(length > self.eps, self.eps / length, 1)
        return u if self.bounds is None else jnp.clip(u, *(jnp.asarray(b, u.dtype) for b in self.bounds))

    def sample(self, key: jax.Array) -> jax.Array:
        """A uniform point of the ball, moved into the box."""
        x = self.x
        if self.norm == "linf":
            return self.project(x + self.eps * jax.random.uniform(key, x.shape, x.dtype, -1, 1))
        direction_key, radius_key = jax.random.split(key)
        direction = self.steepest(jax.random.normal(direction_key, x.shape, x.dtype))
        radius = jax.random.uniform(radius_key, _length(x).shape, x.dtype) ** (len(x) / x.size)
        return self.project(x + self.eps * radius * direction)


def _length(v: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(jnp.square(v), axis=range(1, v.ndim), keepdims=True))
