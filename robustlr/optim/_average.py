"""A moving average of parameters that is right for factors whose bases turn."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_integer, check_number
from robustlr._compile import jit
from robustlr._linalg import mode_svd, precise, project, svd, widen
from robustlr._tree import PyTree, over_layers, path_name
from robustlr.weights import Factors, LowRank, is_structured, with_capacity


class AverageState(NamedTuple):
    """The state of `average`."""

    calls: jax.Array
    average: PyTree


def average(decay: Scalar, *, every: int = 1) -> optax.GradientTransformation:
    """An exponential moving average of parameters, which averages the kernels and not their factors.

    Use it beside the optimizer, and not in its chain: after each step, `update(params, state)` gives the average so
    far and the new state. The start counts for nothing. The tree may hold BatchNorm statistics too; leaves that are
    no floats take their newest value.

    An average of kernels has a higher rank than each of them. Its leading directions are kept, as many as the
    weight's capacity, so no dense kernel is formed. `optim.compact(average, optimizer_state)` cuts it to the ranks.

    Args:
        decay: What is left of the past after each call, such as 0.99.
        every: Only every n-th call is taken in, beginning with the first, and the decay spans the calls between.
            Each costs a few times as much as a truncation, so about a cycle's length suits large models.

    Returns:
        An Optax transform. It follows `optim.resize` by itself.

    Examples:
        These two are the same kernel, though the mean of their factors is zero:

        >>> one = robustlr.LowRank(jnp.eye(2, 1), jnp.ones((1, 1)), jnp.eye(2, 1))
        >>> other = robustlr.LowRank(-one.U, one.S, -one.V)
        >>> averager = robustlr.optim.average(0.9)
        >>> _, state = averager.update(one, averager.init(one))
        >>> round(float(averager.update(other, state)[0].dense()[0, 0]), 4)
        1.0
    """
    check_number("decay", decay, below=1)
    check_integer("every", every)

    def init(params: PyTree) -> AverageState:
        for path, leaf in jax.tree.leaves_with_path(params, is_leaf=is_structured):
            if is_structured(leaf) and not isinstance(leaf, Factors):
                raise TypeError(f"{path_name(path)!r} is a {type(leaf).__name__}. Average robustlr.densify(params).")
        return AverageState(jnp.zeros((), jnp.int32), jax.tree.map(_stored, params))

    def update(params: PyTree, state: AverageState, unwanted: PyTree = None) -> tuple[PyTree, AverageState]:
        if unwanted is not None:
            raise ValueError("In a chain, average would get the updates. Call update(params, state) after each step.")
        past = jax.tree.map_with_path(_fitted, state.average, params, is_leaf=is_structured)
        left = jnp.asarray(decay, jnp.float32) ** every
        share = (1 - left) / (1 - left ** (state.calls // every + 1))

        def blended() -> PyTree:
            return jax.tree.map_with_path(functools.partial(_blend, share=share), past, params, is_leaf=is_structured)

        mean = blended() if every == 1 else jax.lax.cond(state.calls % every == 0, blended, lambda: past)
        typed = jax.tree.map(
            lambda kept, new: kept.astype(jnp.result_type(new)) if _is_float(new) else kept, mean, params
        )
        return typed, AverageState(optax.safe_increment(state.calls), mean)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def _stored(leaf: Any) -> jax.Array:
    """A copy, so that both may be donated. In 16 bits a small share of a change would round to nothing."""
    return jnp.copy(widen(leaf) if _is_float(leaf) else leaf)


def _fitted(path: jax.tree_util.KeyPath, old: Any, new: Any) -> Any:
    """An average's directions are in order, so a smaller capacity drops the least ones."""
    resized = isinstance(new, Factors) and old.S.shape != new.S.shape
    return over_layers(lambda w: with_capacity(w, new.S.shape[-2:]), path_name(path))(old) if resized else old


def _blend(path: jax.tree_util.KeyPath, old: Any, new: Any, share: jax.Array) -> Any:
    if isinstance(new, Factors):
        return over_layers(functools.partial(_blend_factors, share=share), path_name(path))(old, new)
    return old + share * (new - old) if _is_float(new) else new


@jit
@precise
def _blend_factors(old: Factors, new: Factors, share: jax.Array) -> Factors:
    """Both kernels are written in a joint basis, where their cores can be added."""
    rows, columns = old.S.shape[-2:]
    (U, in_U), (V, in_V) = jnp.linalg.qr(jnp.hstack([old.U, new.U])), jnp.linalg.qr(jnp.hstack([old.V, new.V]))
    core = (1 - share) * project(old.S, in_U[:, :rows].T, in_V[:, :columns].T)
    core += share * project(new.S, in_U[:, rows:].T, in_V[:, columns:].T)
    if isinstance(old, LowRank):
        left, _, right_t = svd(core)
        right = right_t.T
    else:
        left, right = mode_svd(core, -2)[0], mode_svd(core, -1)[0]
    left, right = left[:, :rows], right[:, :columns]
    return dataclasses.replace(old, U=U @ left, S=project(core, left, right), V=V @ right)
