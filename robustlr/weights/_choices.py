"""Which kernels become factors, at what ranks and capacities, and whether they can."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from robustlr._checks import check_trainable, is_concrete
from robustlr._tree import PyTree, named_leaves
from robustlr.weights._layers import Layer, Rank, Where, describe, fit_ranks, plan, reasons_for
from robustlr.weights._lowrank import Ranks
from robustlr.weights._structured import is_structured
from robustlr.weights._usages import Usage, kernels, survey, unstack


class Choice(NamedTuple):
    usage: Usage
    ranks: Ranks
    capacity: Ranks


def choose(
    apply_fn: Callable[..., Any], params: PyTree, inputs: Sequence[Any], rank: Rank, capacity: Rank | None, where: Where
) -> tuple[list[Usage], dict[str, Choice]]:
    check_trainable(params)
    if rank is None:
        raise TypeError("rank must be a whole number or a function of a Layer, got None.")
    check_dense(params)
    usages = survey(apply_fn, params, inputs)
    by_path = kernels(usages)
    planned = plan(usages, rank, where)
    chosen = {
        layer.path: Choice(usage, layer.rank, _capacity(capacity, describe(usage), layer.rank))
        for layer in planned
        if layer.rank is not None and (usage := by_path[layer.path])
    }
    if not chosen:
        raise ValueError(
            f"No kernel was factorised ({reasons_for(planned)}). Lower the rank, or choose kernels with `where`; "
            "robustlr.layers lists them all."
        )
    return usages, chosen if capacity is not None else _with_common_capacities(chosen)


def _with_common_capacities(chosen: dict[str, Choice]) -> dict[str, Choice]:
    """A stack runs at its largest capacity anyway, and can be joined if all of its layers have that."""
    largest: dict[str, Any] = {}
    for usage, _, capacity in chosen.values():
        largest[usage.whole] = tuple(map(max, largest.get(usage.whole, capacity), capacity))
    return {path: choice._replace(capacity=largest[choice.usage.whole]) for path, choice in chosen.items()}


def _capacity(capacity: Rank | None, layer: Layer, ranks: Ranks) -> Ranks:
    if capacity is None:
        return fit_ranks("capacity", (2 * ranks[0], 2 * ranks[1]), layer)
    columns = fit_ranks("capacity", capacity(layer) if callable(capacity) else capacity, layer)
    if columns[0] < ranks[0] or columns[1] < ranks[1]:
        raise ValueError(f"capacity must be at least the rank, {ranks} for {layer.path!r}; got {columns}.")
    return columns


def check_dense(params: PyTree) -> None:
    if any(map(is_structured, jax.tree.leaves(params, is_leaf=is_structured))):
        raise ValueError("params are already factorised or adapted. Pass robustlr.densify(params) to start again.")


def check_kernels(params: PyTree, usages: Collection[Usage]) -> None:
    """Requires these kernels to be finite arrays."""
    leaves = named_leaves(unstack(params, usages))
    for path in (usage.path for usage in usages):
        if isinstance(leaves[path], jax.ShapeDtypeStruct):
            raise TypeError(f"params must hold arrays, got only the shape of {path!r}. Use initialize for shapes.")
        if is_concrete(finite := jnp.isfinite(leaves[path]).all()) and not finite:
            raise ValueError(f"params must be finite, got NaN or infinity in {path!r}.")
