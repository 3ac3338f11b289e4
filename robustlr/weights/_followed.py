"""A value inside a traced model that is still a parameter, and the operations that leave it one."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from robustlr._tree import is_array
from robustlr.weights._layout import View
from robustlr.weights._structured import Stacked, is_structured, misuse, stands_in

_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim"}
_IDENTITIES = {"convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint"}


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["weight", "value", "factor"],
    meta_fields=["path", "view", "stopped", "slicing"],
)
@dataclasses.dataclass(frozen=True)
class Followed:
    """A value that is still a parameter, rearranged and times a scalar `factor`. Only a plain one has a `value`."""

    path: str
    weight: Any
    view: View
    value: Any
    stopped: bool = False
    factor: Any = None
    slicing: tuple[int, ...] = ()  # See `Site`.

    @property
    def is_whole(self) -> bool:
        return self.view == View.whole(self.view.source) and self.factor is None

    def scaled(self, results: list[Any] | None) -> list[Any] | None:
        """The results of a product with the parameter itself, as those of one with this value."""
        return results and [y if self.factor is None else (y * self.factor).astype(y.dtype) for y in results]

    def operand(self) -> Any:
        return lax.stop_gradient(self.weight) if self.stopped else self.weight

    def slices(self, axis: int) -> tuple[int, View] | None:
        """`View.slice`. A stack has slices along its own axis only, and a single structured weight has none."""
        found = None if is_structured(self.weight) else self.view.slice(axis)
        return found if found and (self.value is not None or found[0] == self.weight.axis) else None


def stand_in(weight: Any) -> Any:
    return jax.eval_shape(type(weight).dense, weight) if stands_in(weight) else weight


def follow(path: str, leaf: Any, slicing: tuple[int, ...] = ()) -> Any:
    if isinstance(leaf, Stacked) and not any(map(is_structured, jax.tree.leaves(leaf, is_structured))):
        leaf = leaf.dense()
    if stands_in(leaf):
        return Followed(path, leaf, View.whole(stand_in(leaf).shape), None, slicing=slicing)
    if is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size:
        return Followed(path, leaf, View.whole(leaf.shape), leaf, slicing=slicing)
    return leaf


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Followed) else x


def as_result(x: Any) -> Any:
    if not isinstance(x, Followed) or x.value is not None:
        return value_of(x) if isinstance(value_of(x), jax.Array) else jnp.asarray(value_of(x))
    if not x.is_whole:
        raise misuse(x.path, "is returned in another shape or scale")
    return x.operand()


def bind(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        out = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return out if eqn.primitive.multiple_results else [out]


def scanned_axis(x: Any) -> Any:
    """The axis of a parameter that a scan over `x` runs along. None unless it gets that parameter's own slices."""
    found = x.slices(0) if isinstance(x, Followed) and x.factor is None else None
    return found[0] if found and found[1] == View.whole(found[1].source) else None


def rearrange(eqn: core.JaxprEqn, x: Followed) -> list[Any] | None:
    """Follows `x` through an operation that changes none of its entries."""
    name = eqn.primitive.name
    aval: Any = eqn.outvars[0].aval if eqn.outvars else None
    view: View | None = None
    if name == "transpose":
        view = x.view.transpose(eqn.params["permutation"])
    elif name in _RESHAPES and eqn.invars[0].aval.size == aval.size:  # type: ignore[attr-defined]
        permutation = eqn.params["dimensions"] if name == "reshape" else None
        view = (x.view.transpose(permutation) if permutation else x.view).reshape(aval.shape)
    elif name == "stop_gradient" or (name in _IDENTITIES and jnp.issubdtype(aval.dtype, jnp.floating)):
        view = x.view
    if view is None:
        return None
    value = None if x.value is None else bind(eqn, [x.value])[0]
    if name == "stop_gradient":
        x = dataclasses.replace(x, stopped=True, factor=lax.stop_gradient(x.factor))
    return [dataclasses.replace(x, view=view, value=value)]
