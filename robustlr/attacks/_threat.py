"""The threat model: a ball around each example, inside the box of valid inputs."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import check_choice, check_number, is_concrete

NORMS = ("linf", "l2")
Bounds = tuple[Any, Any] | None

# Limits on how far a traced input lies outside the bounds, as shares of their width. Beyond the first it is reported.
# Beyond the second it is taken to be in other units, and its bounds are dropped.
_ROUNDING, _RINGING = 1e-3, 0.25


@dataclasses.dataclass(frozen=True)
class Threat:
    """The inputs within `eps` of `x` in `norm`, and between `low` and `high`. Every norm is per example.

    Attributes:
        outside: The examples that overshoot the bounds. Clipping them would break the radius, so the box grows to
            hold them. One that is far out is taken to be in other units, and gets no box at all.
    """

    x: jax.Array
    norm: str
    eps: Any
    low: jax.Array
    high: jax.Array
    outside: jax.Array

    @classmethod
    def around(cls, x: jax.Array, norm: str, eps: Any, bounds: Bounds) -> "Threat":
        low, high = (jnp.asarray(bound, x.dtype) for bound in bounds or (-np.inf, np.inf))
        width, overshoot = jnp.nan_to_num(high - low, posinf=1), jnp.maximum(low - x, x - high)
        outside, far = (jnp.any(overshoot > share * width, features(x)) for share in (_ROUNDING, _RINGING))
        low, high = choose(far, -jnp.inf, jnp.minimum(low, x)), choose(far, jnp.inf, jnp.maximum(high, x))
        return cls(x, norm, eps, low, high, outside)

    def length(self, v: jax.Array) -> jax.Array:
        """Each example's norm, `[batch]`."""
        if self.norm == "linf":
            return jnp.max(jnp.abs(v), axis=features(v))
        return jnp.sqrt(jnp.sum(jnp.square(v), axis=features(v)))

    def steepest(self, gradient: jax.Array) -> jax.Array:
        """The step of length 1 that follows `gradient` furthest; zero for a zero gradient."""
        if self.norm == "linf":
            return jnp.sign(gradient)
        scaled = by_largest(gradient)  # Keeps tiny gradients from vanishing in the square.
        return scaled / each(jnp.maximum(self.length(scaled), 1), scaled)

    def clip(self, u: jax.Array) -> jax.Array:
        return jnp.clip(u, self.low, self.high)

    def project(self, u: jax.Array) -> jax.Array:
        if self.norm == "linf":
            return self.clip(jnp.clip(u, self.x - self.eps, self.x + self.eps))
        length = each(self.length(u - self.x), u)
        return self.clip(self.x + (u - self.x) * jnp.where(length > self.eps, self.eps / length, 1))

    def stretch(self, u: jax.Array) -> jax.Array:
        """The point at the radius in the direction of `u`, moved into the box."""
        length = each(self.length(u - self.x), u)
        return self.project(self.x + (u - self.x) * self.eps / jnp.where(length > 0, length, 1))

    def sample(self, key: jax.Array) -> jax.Array:
        """A uniform point of the ball, moved into the box."""
        x = self.x
        if self.norm == "linf":
            return self.project(x + self.eps * jax.random.uniform(key, x.shape, x.dtype, -1, 1))
        direction_key, radius_key = jax.random.split(key)
        direction = self.steepest(jax.random.normal(direction_key, x.shape, x.dtype))
        radius = jax.random.uniform(radius_key, (len(x),), x.dtype) ** (len(x) / x.size)
        return self.project(x + self.eps * each(radius, x) * direction)

    def sample_sphere(self, keys: jax.Array, share: Any = 1) -> jax.Array:
        """A random point at `share` of the radius, moved into the box. Each example has its own key."""
        shape, dtype = self.x.shape[1:], self.x.dtype
        if self.norm == "linf":
            direction = by_largest(jax.vmap(lambda key: jax.random.uniform(key, shape, dtype, -1, 1))(keys))
        else:
            direction = self.steepest(jax.vmap(lambda key: jax.random.normal(key, shape, dtype))(keys))
        return self.project(self.x + share * self.eps * direction)

    def covers_box(self) -> jax.Array:
        """Whether each example's ball holds every valid input."""
        return self.eps >= self.length(self.high - self.low)


def features(v: jax.Array) -> tuple[int, ...]:
    return tuple(range(1, v.ndim))


def each(values: jax.Array, like: jax.Array) -> jax.Array:
    """One value for each example, shaped to broadcast against the batch `like`."""
    return jnp.expand_dims(values, features(like))


def choose(mask: jax.Array, chosen: Any, others: jax.Array) -> jax.Array:
    """`where`, with one condition for each example."""
    return jnp.where(each(mask, others), chosen, others)


def by_largest(v: jax.Array) -> jax.Array:
    """Each example divided by its largest magnitude. Zero stays zero."""
    largest = jnp.max(jnp.abs(v), axis=features(v), keepdims=True)
    return v / jnp.where(largest > 0, largest, 1)


def check_threat(x: Any, norm: str, eps: Any, bounds: Bounds) -> None:
    if not jnp.issubdtype(jnp.result_type(x), jnp.floating) or jnp.ndim(x) < 2 or not jnp.size(x):
        raise ValueError(
            f"x must be a non-empty batch of floats, got {jnp.result_type(x)} of shape {jnp.shape(x)}. "
            "Divide integer pixels by 255."
        )
    check_choice("norm", norm, NORMS)
    check_number("eps", eps)
    check_bounds(x, bounds)
    if is_concrete(x, bounds):
        _check_values(np.asarray(x), bounds)
    if is_concrete(eps, bounds) and (problem := oversized_radius(jnp.shape(x)[1:], norm, eps, bounds)):
        warnings.warn(f"eps={problem}", stacklevel=5)


def check_bounds(x: Any, bounds: Bounds) -> None:
    if bounds is not None and (not isinstance(bounds, tuple | list) or len(bounds) != 2):
        raise TypeError(f"bounds must be (low, high) or None, got {bounds!r}.")
    for shape in map(np.shape, bounds or ()):
        if len(shape) > jnp.ndim(x) or any(
            n not in (1, m) for n, m in zip(shape[::-1], jnp.shape(x)[::-1], strict=False)
        ):
            raise ValueError(f"bounds must broadcast against x of shape {jnp.shape(x)}, got shape {shape}.")


def oversized_radius(shape: tuple[int, ...], norm: str, eps: float, bounds: Bounds) -> str | None:
    """What is wrong with a radius that is larger than the whole box, if it is."""
    if bounds is None:
        return None
    widths = np.subtract(bounds[1], bounds[0], dtype=float) + np.zeros((1, *shape))
    across = np.linalg.norm(widths.reshape(len(widths), -1), np.inf if norm == "linf" else 2, axis=1).max()
    if eps <= across:
        return None
    return (
        f"{eps:g} is more than the whole range of the inputs, {across:.3g}. A radius is in the units of the data: "
        f"did you mean {eps:g}/255?"
    )


def _check_values(x: np.ndarray, bounds: Bounds) -> None:
    least, most = x.min(0), x.max(0)  # No temporary as large as the data.
    if not (np.isfinite(least).all() and np.isfinite(most).all()):
        raise ValueError("x must be finite, got NaN or infinity. Remove those examples.")
    if bounds is None:
        return
    low, high = (np.asarray(bound, np.promote_types(x.dtype, np.float32)) for bound in bounds)
    if (least < low).any() or (most > high).any():
        if least.min() >= 0 and 2 < most.max() <= 255:
            remedy = "These look like pixels from 0 to 255: divide them by 255"
        else:
            remedy = "If they are normalised, pass the data as it was and normalise inside the model"
        raise ValueError(
            f"x must lie within bounds={bounds}, got values from {float(least.min()):g} to {float(most.max()):g}. "
            f"{remedy}, or pass the true bounds or None, with eps in the same units as x."
        )
