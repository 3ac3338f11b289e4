"""Makes adapters a part of their bases, for inference."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._linalg import precise
from robustlr._tree import PyTree
from robustlr.weights._adapters import LoRA
from robustlr.weights._lowrank import LowRank, active_ranks, layout_of, with_capacity
from robustlr.weights._structured import is_structured


def merge_adapters(params: PyTree) -> PyTree:
    """A matrix of low rank stays one, with the adapter's rank added and bases that are not orthonormal."""
    return jax.tree.map(_merged, params, is_leaf=is_structured)


@precise
def _merged(weight: Any) -> Any:
    if not isinstance(weight, LoRA):
        return weight
    if not isinstance(weight.base, LowRank) or weight._layout not in (None, layout_of(weight.base)):
        return weight.dense()
    base, gains = with_capacity(weight.base, tuple(active_ranks(weight.base).tolist())), weight._gains()
    first, last = jnp.hstack([base.U @ base.S, weight.scale * weight.A.T]), jnp.hstack([base.V, weight.B])
    last = last if gains is None else gains[:, None] * last
    return dataclasses.replace(base, U=first, S=jnp.eye(last.shape[1], dtype=base.S.dtype), V=last)
