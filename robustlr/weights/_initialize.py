"""Fresh factors, from the shapes of dense kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from robustlr._checks import check_number
from robustlr._compile import jit
from robustlr._linalg import orthonormalize
from robustlr._sharding import place, sharding_of, with_declared_shardings
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.weights._choices import Choice, choose
from robustlr.weights._layers import Rank, Where
from robustlr.weights._layout import Layout
from robustlr.weights._lowrank import Factors, Ranks, assemble, placed_as
from robustlr.weights._structured import joined
from robustlr.weights._usages import Usage, unstack

_NEEDS_ONES = {"mul", "div", "log", "sqrt", "rsqrt"}


def initialize(
    key: jax.Array,
    apply_fn: Callable[..., Any],
    shapes: PyTree,
    *inputs: Any,
    rank: Rank,
    capacity: Rank | None = None,
    where: Where = None,
    scale: float = 2.0,
) -> PyTree:
    """Fresh factors for training from scratch. No factorised kernel ever exists as a dense array.

    Bases are random and cores perfectly conditioned, with the norm of a dense kernel whose entries have
    variance `scale / fan_in`.

    Args:
        key: A random key.
        apply_fn: The model, `apply_fn(params, *inputs)`.
        shapes: The parameters, as `jax.eval_shape` gives them or as arrays. Of the leaves that stay dense,
            arrays are kept. Shapes are filled: kernels at that same variance, embedding tables at 1 / width,
            scales and divisors with ones, and the rest with zeros. The model's own initialisers are not
            known here, so give arrays for leaves that need other values, such as a PReLU's slope.
        *inputs: Arrays or shapes that the model accepts.
        rank: The starting rank, as in `factorize`.
        capacity: The columns to store, as in `factorize`.
        where: The kernels to factorise, as in `factorize`.
        scale: 2 is He's initialisation, which suits ReLU; 1 is LeCun's.

    Returns:
        Parameters in the structure of `shapes`, to run with `factored`.

    Examples:
        >>> model = lambda params, x: x @ params["kernel"]
        >>> shapes = {"kernel": jax.ShapeDtypeStruct((16, 8), jnp.float32)}
        >>> params = robustlr.initialize(jax.random.key(0), model, shapes, jnp.ones((1, 16)), rank=2, where="kernel")
        >>> round(float(jnp.mean(params["kernel"].dense() ** 2)), 3)  # scale / fan_in = 2 / 16
        0.125
    """
    check_number("scale", scale, positive=True)
    shapes = with_declared_shardings(shapes)
    usages, chosen = choose(apply_fn, shapes, inputs, rank, capacity, where)
    shapes = unstack(shapes, (choice.usage for choice in chosen.values()))
    leaves = named_leaves(shapes)
    shardings = {path: sharding_of(leaf) for path, leaf in leaves.items()}
    fresh: dict[str, Any] = {}
    for usage, leaf_key in zip(usages, jax.random.split(key, len(usages)), strict=True):
        if usage.path in chosen:
            fresh[usage.path] = placed_as(_fresh(leaf_key, scale, chosen[usage.path]), shardings[usage.path])
        elif stacked := [choice for choice in chosen.values() if choice.usage.stack == usage.path]:
            for choice, layer_key in zip(stacked, jax.random.split(leaf_key, len(stacked)), strict=True):
                fresh[choice.usage.path] = placed_as(_fresh(layer_key, scale, choice), shardings[choice.usage.path])
        elif isinstance(leaves[usage.path], jax.ShapeDtypeStruct):
            fresh[usage.path] = _plain_leaf(leaf_key, scale, usage, shardings[usage.path])
    return joined(replace_leaves(shapes, fresh))


def _fresh(key: jax.Array, scale: float, choice: Choice) -> Factors:
    layout = choice.usage.layout
    scale = layout.n_in / layout.n_out if choice.usage.is_table else scale  # A table's variance is 1 / width.
    return _random_factors(key, scale, layout, choice.usage.dtype, choice.ranks, choice.capacity)


@functools.partial(jit, static_argnums=(2, 3, 4, 5))
def _random_factors(key: jax.Array, scale: float, layout: Layout, dtype: Any, ranks: Ranks, capacity: Ranks) -> Factors:
    wide = jnp.promote_types(dtype, jnp.float32)
    keys = jax.random.split(key, 3)
    U = orthonormalize(jax.random.normal(keys[0], (layout.n_in, capacity[0]), wide))
    V = orthonormalize(jax.random.normal(keys[1], (layout.n_out, capacity[1]), wide))
    if layout.window:
        core = jax.nn.initializers.orthogonal()(keys[2], (*layout.window, *ranks), wide)
    else:
        core = jnp.eye(ranks[0], dtype=wide)
    core *= jnp.sqrt(scale * layout.n_out) / jnp.linalg.norm(core)
    padding = [(0, 0)] * len(layout.window) + [(0, c - r) for c, r in zip(capacity, ranks, strict=True)]
    return assemble(U, jnp.pad(core, padding), V, layout, dtype)


def _plain_leaf(key: jax.Array, scale: float, usage: Usage, sharding: NamedSharding | None) -> jax.Array:
    if not (usage.is_kernel or usage.sites) or not jnp.issubdtype(usage.dtype, jnp.floating):
        return place(jnp.full(usage.shape, not _NEEDS_ONES.isdisjoint(usage.other_uses), usage.dtype), sharding)
    if usage.is_table or "gather" in usage.other_uses:
        variance = 1 / usage.shape[-1]
    else:
        variance = scale / (math.prod(usage.layout.window) * usage.layout.n_in)
    return (variance**0.5 * _normal(key, usage.shape, sharding)).astype(usage.dtype)


@functools.partial(jit, static_argnums=(1, 2))
def _normal(key: jax.Array, shape: tuple[int, ...], sharding: NamedSharding | None) -> jax.Array:
    """Each device draws only its own part."""
    return place(jax.random.normal(key, shape), sharding)
