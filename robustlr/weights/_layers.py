"""Lists a model's kernels with their costs, and decides which to factorise at what rank."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from robustlr._checks import check_integer, checked_pattern, is_concrete
from robustlr._tree import PyTree
from robustlr.weights._adapters import LoRA
from robustlr.weights._layout import Shape
from robustlr.weights._lowrank import Ranks, active_ranks, count_parameters, factors_in
from robustlr.weights._structured import is_structured
from robustlr.weights._usages import Usage, kernels, survey
from robustlr.weights._work import other_work


@dataclasses.dataclass(frozen=True)
class Layer:
    """One kernel of a model.

    Attributes:
        path: Its place in the parameters, such as `layer1/0/conv1/kernel`.
        shape: The shape of the dense kernel.
        window: A convolution's window; empty for matrices and pointwise convolutions.
        n_in: Its input channels.
        n_out: Its output channels.
        rank: The ranks of its input and output sides, equal for a matrix. None if it is dense.
        parameters: Its size at that rank.
        multiply_adds: Its cost on the given inputs at that rank, or at the largest in its stack.
        dense_parameters: The size of the dense kernel.
        dense_multiply_adds: The cost of the dense kernel.
        reason: Why it stays dense. None if it is factorised, or could be.
        kind: `"matrix"`, `"convolution"`, `"table"` for an embedding, or `"other"` for the row of all remaining work.
    """

    path: str
    shape: Shape
    window: Shape
    n_in: int
    n_out: int
    rank: Ranks | None
    parameters: int
    dense_parameters: int
    multiply_adds: int
    dense_multiply_adds: int
    reason: str | None
    kind: str = "matrix"


Rank = int | Callable[[Layer], int | Ranks]
Where = str | Callable[[Layer], bool] | None


class _Table(list[Layer]):
    """A list of layers that prints as a table."""

    def __str__(self) -> str:
        rows = [("kernel", "shape", "rank", "parameters", "multiply-adds", "stays dense because")]
        for layer in self:
            shape, rank = "x".join(map(str, layer.shape)), "x".join(map(str, layer.rank or "-"))
            counts = f"{layer.parameters:,}", f"{layer.multiply_adds:,}"
            rows.append((layer.path, shape, rank, *counts, layer.reason or ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def layers(
    apply_fn: Callable[..., Any], params: PyTree, *inputs: Any, rank: Rank | None = None, where: Where = None
) -> list[Layer]:
    """Each kernel in the order of use, with its size, its multiply-adds and why it stays dense.

    Only shapes are traced. The result prints as a table. If the model has products that apply no kernel as it is
    stored, such as attention's scores, a last row of the kind `"other"` counts them. So the rows add up to the whole.

    Args:
        apply_fn: The model, `apply_fn(params, *inputs)`, wrapped by `factored` or not.
        params: Dense or factorised parameters, or their shapes. Factors count at their active rank, with their core.
            Adapters do not count.
        *inputs: Arrays or shapes. Pass one example to count per example.
        rank: If given, the result shows what `factorize` would make of dense parameters at this rank.
        where: The kernels to factorise, as in `factorize`.

    Returns:
        A `Layer` for each kernel.

    Examples:
        >>> model = lambda params, x: x @ params["a"] @ params["b"] @ params["c"]
        >>> params = dict.fromkeys("abc", jnp.ones((8, 8)))
        >>> print(robustlr.layers(model, params, jnp.ones((1, 8)), rank=2))
        kernel  shape  rank  parameters  multiply-adds  stays dense because
        a       8x8    -     64          64             it is the first layer
        b       8x8    2x2   36          36
        c       8x8    -     64          64             it is the last layer
    """
    usages = survey(apply_fn, params, inputs)
    bases = jax.tree.map(lambda w: w.base if isinstance(w, LoRA) else w, params, is_leaf=is_structured)
    ranks = {
        path: _pair(np.asarray(active_ranks(w)).tolist() if is_concrete(w) else w.S.shape[-2:])
        for path, w in factors_in(bases).items()
    }
    if ranks:
        by_path = kernels(usages)
        listed = [
            describe(by_path[layer.path], ranks[layer.path])
            if layer.path in ranks
            else describe(by_path[layer.path], reason=layer.reason or "it was not selected")
            for layer in plan(usages, max(map(max, ranks.values())) if rank is None else rank, where)
        ]
    else:
        listed = plan(usages, rank, where)
    listed = _with_padding(listed, kernels(usages))
    if work := other_work(apply_fn, params, inputs):
        listed.append(Layer("(other products)", (), (), 0, 0, None, 0, 0, work, work, "they have no kernel", "other"))
    return _Table(listed)


def _with_padding(listed: Sequence[Layer], usages: Mapping[str, Usage]) -> list[Layer]:
    """Each slice of a stack costs what the largest ranks among them do."""
    largest: dict[str, Any] = {}
    for layer in (layer for layer in listed if layer.rank):
        whole = usages[layer.path].whole
        largest[whole] = tuple(map(max, largest.get(whole, (0, 0)), layer.rank or ()))

    def padded(layer: Layer, usage: Usage) -> Layer:
        return dataclasses.replace(layer, multiply_adds=usage.costs(*largest[usage.whole]).multiply_adds)

    return [padded(layer, usages[layer.path]) if layer.rank else layer for layer in listed]


def plan(usages: Sequence[Usage], rank: Rank | None, where: Where) -> list[Layer]:
    """The layers as `factorize` leaves them. With no rank, only the reasons that hold at any rank."""
    if rank is not None and not callable(rank):
        check_integer("rank", rank)
    selects = _selector(where)
    found = list(kernels(usages).values())
    used = [usage for usage in found if usage.is_used]
    ends = {max(used, key=lambda usage: usage.last_call).path: "last", used[0].path: "first"} if used else {}

    def decide(usage: Usage) -> Layer:
        layer, reason = describe(usage), usage.obstacle
        if reason is None and selects is not None and not selects(layer):
            reason = "`where` leaves it out"
        if reason is None and selects is None and usage.is_table:
            reason = "it is an embedding table"
        if reason is None and selects is None and usage.stack is None and usage.path in ends:
            reason = f"it is the {ends[usage.path]} layer"
        if reason or rank is None:
            return describe(usage, reason=reason)
        if callable(rank):
            return describe(usage, fit_ranks("rank", rank(layer), layer))
        ranks = fit_ranks("rank", rank, layer)
        if usage.sites[0].geometry is not None:  # At most half the channels, as in RobustDLRT's code.
            halves = min(ranks[0], max(layer.n_in // 2, 1)), min(ranks[1], max(layer.n_out // 2, 1))
            ranks = halves if layer.window else (min(halves), min(halves))
        if count_parameters(usage.layout, *ranks) >= layer.dense_parameters:
            return describe(usage, reason=f"it would not get smaller at rank {rank}")
        return describe(usage, ranks)

    decided = [(usage, decide(usage)) for usage in found]
    # A scan runs the same code for each layer of a stack, so if one layer stays dense they all do.
    dense = {usage.stack for usage, layer in decided if layer.reason} - {None}
    return [
        describe(usage, reason=layer.reason or "another layer of its stack does") if usage.stack in dense else layer
        for usage, layer in decided
    ]


def reasons_for(layers: Sequence[Layer]) -> str:
    """Why the first few layers stay dense, for an error message."""
    reasons = [f"{layer.path}: {layer.reason}" for layer in layers]
    return "; ".join(reasons[:6] + ["..."] * (len(reasons) > 6)) or "params holds no kernel"


def describe(usage: Usage, ranks: Ranks | None = None, *, reason: str | None = None) -> Layer:
    layout, size = usage.layout, math.prod(usage.shape)
    parameters = size if ranks is None else count_parameters(layout, *ranks)
    dense_cost = usage.multiply_adds
    return Layer(
        path=usage.path,
        shape=usage.shape,
        window=layout.window,
        n_in=layout.n_in,
        n_out=layout.n_out,
        rank=ranks,
        parameters=parameters,
        dense_parameters=size,
        multiply_adds=dense_cost if ranks is None else usage.costs(*ranks).multiply_adds,
        dense_multiply_adds=dense_cost,
        reason=reason,
        kind="table" if usage.is_table else "convolution" if any(site.geometry for site in usage.sites) else "matrix",
    )


def fit_ranks(name: str, value: Any, layer: Layer) -> Ranks:
    """One number or a pair, as the largest pair of ranks within it that `layer` can have."""
    sides = list(value) if isinstance(value, tuple | list) else [value, value]
    if len(sides) != 2:
        raise ValueError(f"{name} must be a number or a pair, got {value!r} for {layer.path!r}.")
    for side in sides:
        check_integer(name, side)
    ranks = _pair([min(sides[0], layer.n_in), min(sides[1], layer.n_out)])
    return ranks if layer.window else (min(ranks), min(ranks))


def _pair(values: Sequence[int]) -> Ranks:
    return int(values[0]), int(values[1])


def _selector(where: Where) -> Callable[[Layer], bool] | None:
    if where is None or callable(where):
        return where
    if not isinstance(where, str):
        raise TypeError(f"where must be a regular expression or a function of a Layer, got {where!r}.")
    pattern = checked_pattern("where", where)
    return lambda layer: pattern.search(layer.path) is not None
