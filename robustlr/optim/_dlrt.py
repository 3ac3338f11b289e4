"""RobustDLRT as an Optax transform."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_choice, check_integer, check_number, is_concrete
from robustlr._linalg import widen
from robustlr._tree import PyTree, layer_shape, one_layer, over_layers, paths_and_layers, replace_leaves, stored_leaves
from robustlr.optim import _moments
from robustlr.optim._basis import aligned, augment, mask, plan_truncation, rotate
from robustlr.optim._chain_check import check_applied_whole
from robustlr.optim._groups import in_groups, in_groups_where_it_pays
from robustlr.optim._layerwise import layerwise
from robustlr.optim._preconditions import (
    check_params,
    check_rank_bounds,
    check_reachable,
    check_state_fits,
    check_state_shapes,
    trained_factors,
)
from robustlr.optim._relative import relative
from robustlr.optim._state import DLRTState, Limits, UnalignedState, Weights
from robustlr.regularizers import gram_deviation, spectral
from robustlr.weights import Factors, active_ranks, cores_of, default_min_rank, is_structured, layout_of


def dlrt(
    inner: optax.GradientTransformation,
    *,
    beta: Scalar = 0.0,
    tolerance: Scalar | None = None,
    compression: Scalar | optax.Schedule | None = None,
    coefficient_steps: int = 9,
    min_rank: int | None = None,
    max_rank: int | None = None,
    moments: str = "transport",
    idle_pass: bool = False,
    also_regularize: Collection[str] = (),
    align: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Rank-adaptive low-rank training with a spectral regulariser (Schotthöfer, Yang and Schnake, 2025).

    Every call steps the cores and all dense parameters with `inner`, on loss + beta * sum of R(core). The
    first call of a cycle also augments each basis with its gradient, which doubles the ranks. The last one
    truncates the cores. Shapes never change, so this compiles once; see `resize` and `compact`.

    Its updates turn the bases, and must be applied as they are: a later transform in a chain, or a wrapper such as
    `optax.lookahead`, that changes them is refused. The parameters may be averaged over steps.

    `update(grads, state, params, *, basis_gradients=True, **extra)` hands `extra` to `inner`. Only a cycle's
    first call needs the gradients of the bases. To spare them, differentiate through `freeze_bases(params)`
    and pass `basis_gradients=False`; an augmentation that is due then waits.

    Args:
        inner: Any Optax optimizer, clipping included. It sees each factorised kernel as its core. It sees
            those of scanned layers as one array, unless that would change the statistics that it keeps.
        beta: The regulariser's weight; 0 gives plain DLRT. The paper has 0.075. What a weight does depends on the
            kernels' scale, unless `relative` wraps this transform.
        tolerance: The share of a core's norm that a truncation may discard. By default 0.1.
        compression: In place of a tolerance, the share of the dense model's parameters to remove, or a
            schedule of it. Ranks then fill that size, as far as `max_rank` lets them, with the directions that hold
            the most of their core's energy for each parameter.
        coefficient_steps: The calls after an augmentation, so that a cycle is one call longer.
        min_rank: By default 2 for matrices and 3 for convolutions.
        max_rank: By default each weight's rank at `init`. A weight's capacity bounds both of these.
        moments: How `inner`'s statistics follow a truncation. `"transport"` suits Adam, momentum and their
            relatives; `"transport-roots"` is the rule of the authors' code; `"reset"` suits any optimizer.
        idle_pass: Whether the augmenting call trains nothing, as in the paper.
        also_regularize: Paths of dense kernels, outputs last, to penalise too. The authors' code does so
            for the first and the last layer.
        align: Whether a truncation keeps the bases close to the old ones, which an average of the parameters needs.
            False leaves the singular vectors as the bases, as in the paper.

    Returns:
        An Optax transform for parameters with `LowRank` or `Tucker` weights.

    Examples:
        One cycle finds that the target has rank 2:

        >>> loss = lambda w: jnp.sum((w.dense() - jnp.diag(jnp.array([3.0, 2.0, 0.0, 0.0]))) ** 2)
        >>> optimizer = robustlr.optim.dlrt(optax.sgd(0.5), beta=0.0, coefficient_steps=1)
        >>> state = optimizer.init(weight := robustlr.LowRank(jnp.eye(4), jnp.eye(4), jnp.eye(4)))
        >>> for _ in range(2):
        ...     updates, state = jax.jit(optimizer.update)(jax.grad(loss)(weight), state, weight)
        ...     weight = optax.apply_updates(weight, updates)
        >>> robustlr.optim.compact(weight, state).S.shape
        (2, 2)

    References:
        Schotthöfer, Yang and Schnake, "Dynamical Low-Rank Compression of Neural Networks with Robustness under
        Adversarial Attacks", NeurIPS 2025. The cycle and R, which is `regularizers.spectral`, are the paper's. The
        fixed shapes, `compression`, `align` and the rule `"transport"` are ours.
    """
    if not isinstance(inner, optax.GradientTransformation):
        raise TypeError(f"inner must be an Optax optimizer such as optax.adamw(1e-3), got {inner!r}.")
    if getattr(inner.update, "__module__", None) == __name__:
        raise ValueError("inner is itself a dlrt. Wrap the optimizer once, as in dlrt(optax.adamw(1e-3)).")
    if getattr(inner.update, "__module__", None) == relative.__module__:
        raise ValueError("relative goes around dlrt, to reach its regulariser too: relative(dlrt(optax.adamw(1e-3))).")
    if tolerance is not None and compression is not None:
        raise ValueError("Pass tolerance or compression, not both: each decides the ranks.")
    if tolerance is None:
        tolerance = 0.1 if compression is None else 0.0
    check_number("beta", beta)
    check_number("tolerance", tolerance, below=1)
    if compression is not None and not callable(compression):
        check_number("compression", compression, below=1)
    check_integer("coefficient_steps", coefficient_steps)
    check_rank_bounds(min_rank, max_rank)
    check_choice("moments", moments, _moments.RULES)
    inner = layerwise(optax.with_extra_args_support(inner))
    regularized = not is_concrete(beta) or beta > 0

    def budget(params: PyTree, step: jax.Array) -> jax.Array | None:
        if compression is None:
            return None
        return _budget(params, compression(step) if callable(compression) else compression)

    def init(params: PyTree) -> DLRTState:
        weights = check_params(params, also_regularize)
        cores = cores_of(params)
        if moments != "reset":
            _moments.check_transportable(inner, cores, list(weights))
        ranks = {path: over_layers(active_ranks, path)(weight) for path, weight in weights.items()}
        state = (DLRTState if align else UnalignedState)(
            step=jnp.zeros((), jnp.int32),
            phase=jnp.zeros((), jnp.int32),
            truncated=jnp.zeros((), bool),
            ranks=ranks,
            limits={path: _limits(one_layer(path, w), ranks[path], min_rank, max_rank) for path, w in weights.items()},
            tolerance=jnp.asarray(tolerance, jnp.float32),
            budget=budget(params, jnp.zeros((), jnp.int32)),
            moments=jnp.asarray(_moments.RULES.index(moments), jnp.int32),
            inner_state=inner.init(cores),
        )
        check_reachable(weights, state.limits, state.budget)
        if callable(compression) and is_concrete(last := compression(jnp.int32(2**30))) and last < 1:
            check_reachable(weights, state.limits, _budget(params, last))
        return state

    def update(
        grads: PyTree, state: DLRTState, params: PyTree = None, *, basis_gradients: bool = True, **extra: Any
    ) -> tuple[PyTree, DLRTState]:
        if params is None:
            raise ValueError("dlrt needs the parameters: call update(grads, state, params).")
        if jnp.shape(basis_gradients) or jnp.result_type(basis_gradients) != jnp.bool_:
            raise TypeError(f"basis_gradients must be True or False, got {basis_gradients!r}.")
        weights, gradients = trained_factors(params), trained_factors(grads)
        check_state_fits(weights, state)
        check_applied_whole(
            "dlrt",
            weights,
            because="The bases would not stay orthonormal.",
            remedy="Put scaling, clipping, decay and momentum inside it, as in dlrt(optax.chain(...)).",
        )
        if moments == "reset":
            check_state_shapes(state.inner_state, jax.eval_shape(inner.init, cores_of(params)))
        augmenting = (state.phase == 0) & basis_gradients
        truncating = state.phase >= coefficient_steps

        cores = cores_of(params)
        core_grads = _core_gradients(
            cores, cores_of(grads), state.ranks, beta if regularized else None, also_regularize
        )
        updates, inner_state = inner.update(core_grads, state.inner_state, cores, **extra)
        if idle_pass:
            updates = jax.tree.map(lambda u: jnp.where(augmenting, 0, u), updates)
            inner_state = optax.tree.where(augmenting, state.inner_state, inner_state)
        steps = stored_leaves(updates)
        moved = {
            path: dataclasses.replace(w, S=mask(w.S + steps[path].astype(w.S.dtype), state.ranks[path]))
            for path, w in weights.items()
        }
        state = state._replace(
            step=optax.safe_increment(state.step),
            phase=state.phase + (state.phase > 0),
            tolerance=jnp.asarray(tolerance, jnp.float32),
            budget=budget(params, state.step),
            inner_state=inner_state,
        )

        moved, state = _basis_step(
            moved, None if basis_gradients is False else gradients, state, augmenting, truncating
        )
        if moments == "reset":
            cores = replace_leaves(cores, {path: w.S for path, w in moved.items()})
            state = state._replace(
                inner_state=_moments.reset(inner, state.inner_state, cores, list(weights), truncating)
            )
        of_factors = replace_leaves(grads, jax.tree.map(jnp.subtract, moved, weights), is_structured)
        return replace_leaves(of_factors, steps), state

    return optax.GradientTransformationExtraArgs(init, update)


def truncate(weights: Weights, state: DLRTState) -> tuple[Weights, DLRTState]:
    """Ends the cycle. Cores that are already truncated are only held to the budget."""
    tolerance = jnp.where(state.truncated, 0, state.tolerance)
    rotations = plan_truncation(weights, state.ranks, state.limits, tolerance, state.budget)
    if not isinstance(state, UnalignedState):
        rotations = in_groups(aligned, rotations, in_turn=True)
    return rotate(weights, rotations), state._replace(
        phase=jnp.zeros_like(state.phase),
        truncated=jnp.ones_like(state.truncated),
        ranks={path: rotation.ranks for path, rotation in rotations.items()},
        inner_state=_moments.transport(state.inner_state, rotations, state.moments),
    )


def _basis_step(
    weights: Weights, gradients: Weights | None, state: DLRTState, augmenting: jax.Array, truncating: jax.Array
) -> tuple[Weights, DLRTState]:
    def begin(weights: Weights, state: DLRTState) -> tuple[Weights, DLRTState]:
        assert gradients is not None
        weights, ranks = augment(weights, gradients, state.ranks)
        return weights, state._replace(
            phase=jnp.ones_like(state.phase), truncated=jnp.zeros_like(state.truncated), ranks=ranks
        )

    def branch(fn: Callable[..., tuple[Weights, DLRTState]]) -> tuple[Weights, dict[str, Any]]:
        moved, after = fn(weights, state._replace(inner_state=of_cores))
        return moved, {name: getattr(after, name) for name in ("phase", "truncated", "ranks", "inner_state")}

    # What a basis step leaves alone stays outside the conditional, which would copy it on every call.
    paths = paths_and_layers(weights)
    of_cores = _moments.map_moments(lambda path, _, m: m if path in paths else None, state.inner_state)
    steps = [lambda *unchanged: unchanged, truncate] + ([] if gradients is None else [begin])
    weights, changed = jax.lax.switch(truncating + 2 * augmenting, [functools.partial(branch, fn) for fn in steps])
    changed["inner_state"] = jax.tree.map(
        lambda new, old: old if new is None else new,
        changed["inner_state"],
        state.inner_state,
        is_leaf=lambda node: node is None,
    )
    return weights, state._replace(**changed)


def _core_gradients(
    cores: PyTree, grads: PyTree, ranks: dict[str, jax.Array], beta: Scalar | None, dense: Collection[str]
) -> PyTree:
    """The gradients of the regularised loss, with zeros outside each active block."""
    values, named = stored_leaves(cores), stored_leaves(grads)
    if beta is not None:
        for path, gradient in in_groups_where_it_pays(
            _spectral_gradient, {path: values[path] for path in ranks}, ranks
        ).items():
            named[path] += beta * gradient
        for path in dense:
            matrix = widen(values[path]).reshape(-1, values[path].shape[-1])
            penalty = beta * jax.grad(gram_deviation)(matrix, matrix.shape[1])
            named[path] += penalty.reshape(values[path].shape).astype(named[path].dtype)
    return replace_leaves(grads, named | {path: mask(named[path], ranks[path]) for path in ranks})


@jax.jit
def _spectral_gradient(core: jax.Array, ranks: jax.Array) -> jax.Array:
    return jax.grad(spectral)(core, rank=ranks)


def _limits(layer: Factors, ranks: jax.Array, min_rank: int | None, max_rank: int | None) -> Limits:
    lowest = jnp.full_like(ranks, default_min_rank(layout_of(layer)) if min_rank is None else min_rank)
    if max_rank is not None:
        highest = jnp.full_like(ranks, max_rank)
    else:
        highest = jnp.array(ranks) if min_rank is None else jnp.maximum(ranks, lowest)
    return Limits(jnp.minimum(lowest, highest), highest, 0 * ranks + jnp.array(layer.S.shape[-2:], jnp.int32))


def _sizes(params: PyTree) -> tuple[int, int]:
    """The dense model's parameter count, and how many of those are not factorised."""
    leaves = {path: leaf for path, leaf in stored_leaves(params, is_structured).items() if jax.tree.leaves(leaf)}
    plain = sum(jnp.size(leaf) for leaf in leaves.values() if not is_structured(leaf))
    shapes = ((*layer_shape(path, w), *one_layer(path, w).shape) for path, w in leaves.items() if is_structured(w))
    return plain + sum(map(math.prod, shapes)), plain


def _budget(params: PyTree, compression: Any) -> jax.Array:
    total, plain = map(float, _sizes(params))
    # The margin keeps float32 rounding from ever leaving the model larger than asked.
    return jnp.asarray((1 - compression - 2e-7) * total - plain, jnp.float32)
