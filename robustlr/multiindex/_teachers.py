"""Targets that depend on a few directions of a Gaussian input."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._checks import check_choice, check_integer, check_number, is_concrete
from robustlr._linalg import orthonormalize, precise, widen
from robustlr.multiindex._arrays import check_k, check_widths

Link = str | Callable[[Any], Any]

# Hermite polynomials have unit variance.
LINKS: dict[str, Callable[[Any], Any]] = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "he1": lambda z: z,
    "he2": lambda z: (z**2 - 1) / 2**0.5,
    "he3": lambda z: (z**3 - 3 * z) / 6**0.5,
}


def link_function(link: Link) -> Callable[[Any], Any]:
    if callable(link):
        return link
    check_choice("link", link, LINKS)
    return LINKS[link]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Teacher:
    """The law y = g(U x) + noise, for Gaussian x with mean zero. Calling it gives g(U x). See `teacher`.

    Attributes:
        directions: U, `[k, d]`.
        link: g.
        noise: The standard deviation of the Gaussian noise on y.
        root: `[d, d]`, so that x is a standard Gaussian row times this. None is the identity.
    """

    directions: jax.Array
    link: Link = dataclasses.field(metadata={"static": True})
    noise: float | jax.Array = 0.0
    root: jax.Array | None = None

    @precise
    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.asarray(x)
        check_widths("x", x, "the teacher's directions", self.directions)
        z = x @ self.directions.T
        y = link_function(self.link)(z)
        if jnp.shape(y) not in (z.shape, z.shape[:-1]):
            raise ValueError(
                f"link must map an array of shape {z.shape} to that shape or to {z.shape[:-1]}, got {jnp.shape(y)}."
            )
        return y.sum(-1) / z.shape[-1] ** 0.5 if y.shape == z.shape else y

    @precise
    def sample(self, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Fresh examples: x `[count, d]` and y `[count]`."""
        check_integer("count", count)
        x_key, noise_key = jax.random.split(key)
        x = jax.random.normal(x_key, (count, self.directions.shape[1]), self.directions.dtype)
        x = x if self.root is None else x @ self.root
        return x, self(x) + self.noise * jax.random.normal(noise_key, (count,), x.dtype)


@precise
def teacher(
    key: jax.Array,
    link: Link,
    *,
    d: int,
    k: int = 1,
    noise: float = 0.0,
    variances: Any = None,
    covariance: Any = None,
) -> Teacher:
    """A random target y = link(U x) + noise, for U `[k, d]` with orthonormal rows. By default x is standard Gaussian.

    Args:
        key: Decides the directions.
        link: `"relu"`, `"tanh"`, a Hermite polynomial `"he1"` to `"he3"`, or a function of the projections
            `[examples, k]`. If it acts on each of them, as the named ones do, y is their sum over sqrt(k).
        d: The dimension of the inputs.
        k: The number of directions that y depends on.
        noise: The standard deviation of Gaussian noise on y.
        variances: `[d]`: the inputs' variance along each of the k directions, and then along d - k others at right
            angles to them. Zeros are allowed. The paper's theorem holds for all such inputs.
        covariance: In place of those, any `[d, d]` covariance. The theorem can fail if it couples the directions
            with the rest.

    Examples:
        >>> target = robustlr.multiindex.teacher(jax.random.key(0), "relu", d=4)
        >>> print(np.array(target(2 * target.directions)).round(2))
        [2.]
        >>> [array.shape for array in target.sample(jax.random.key(1), 2000)]
        [(2000, 4), (2000,)]

    References:
        Mousavi-Hosseini, Javanmard and Erdogdu, "Robust Feature Learning for Multi-Index Models in High Dimensions",
        ICLR 2025.
    """
    check_integer("d", d)
    check_k(k, d)
    check_number("noise", noise)
    link_function(link)
    if variances is not None and covariance is not None:
        raise ValueError("Pass variances or covariance, not both: each decides the law of x.")
    # Drawn row by row, so that the directions are the same with and without the rest of the basis.
    draw = jax.vmap(lambda row: jax.random.normal(jax.random.fold_in(key, row), (d,)))
    basis = orthonormalize(draw(jnp.arange(k if variances is None else d)).T).T
    root = None
    if variances is not None:
        root = _roots("variances", _shaped("variances", variances, (d,)))[:, None] * basis
    elif covariance is not None:
        covariance = _shaped("covariance", covariance, (d, d))
        if is_concrete(skew := jnp.abs(covariance - covariance.T).max()) and skew > 1e-5 * jnp.abs(covariance).max():
            raise ValueError(f"covariance must be symmetric, got entries that differ by {skew:.3g} from their mirror.")
        values, vectors = jnp.linalg.eigh(covariance)
        root = _roots("covariance's eigenvalues", values)[:, None] * vectors.T
    return Teacher(basis[:k], link, noise, root)


def _shaped(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    array = widen(jnp.asarray(value))
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, got {array.shape}.")
    return array


def _roots(name: str, variances: jax.Array) -> jax.Array:
    if is_concrete(valid := jnp.isfinite(variances).all() & (variances.min() >= -1e-5 * variances.max())) and not valid:
        raise ValueError(f"{name} must be finite and at least 0, got {variances.min():.3g} to {variances.max():.3g}.")
    return jnp.sqrt(jnp.maximum(variances, 0))
