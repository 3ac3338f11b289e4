"""The states of `dlrt` and of its baselines, and how to find a `dlrt` state inside another transform's."""

from typing import Any, NamedTuple

import jax
import optax

from robustlr._tree import by_layer
from robustlr.weights import Factors

Weights = dict[str, Factors]


class Limits(NamedTuple):
    """One weight's bounds, each `[2]`: for the input side and the output side."""

    min_rank: jax.Array
    max_rank: jax.Array
    max_capacity: jax.Array


class DLRTState(NamedTuple):
    """The state of `dlrt`. Read it through `optim.ranks`; its fields are not public."""

    step: jax.Array  # Calls so far.
    phase: jax.Array  # Calls since the augmentation, counting that one; 0 while an augmentation is due.
    truncated: jax.Array  # Whether the tolerance has already been applied to these cores.
    ranks: dict[str, jax.Array]
    limits: dict[str, Limits]
    tolerance: jax.Array
    budget: jax.Array | None  # The most entries that all factors together may have.
    moments: jax.Array  # An index into `RULES`.
    inner_state: optax.OptState


class UnalignedState(DLRTState):
    """The state of `dlrt(..., align=False)`. The type tells `resize` of that choice, and the fields are the same."""


class MomentumState(NamedTuple):
    """The state of `condlr` and `stiefel`."""

    count: jax.Array  # type: ignore[assignment]
    trace: optax.Params


def is_dlrt_state(node: Any) -> bool:
    return isinstance(node, DLRTState)


def find_states(state: optax.OptState) -> list[DLRTState]:
    found = list(filter(is_dlrt_state, jax.tree.leaves(state, is_leaf=is_dlrt_state)))
    if not found:
        raise TypeError(
            f"state must be, or contain, the state of robustlr.optim.dlrt; got {type(state).__name__}. "
            "Pass what the optimizer's init or update returned."
        )
    return found


def ranks(state: optax.OptState) -> dict[str, jax.Array]:
    """Each factorised kernel's active ranks, `[input side, output side]`, by path.

    The two are equal for a matrix. Between augmentation and truncation they are up to twice the kept ranks.

    Args:
        state: The state of `dlrt`, or of any transform that wraps it.

    Examples:
        >>> params = {"kernel": robustlr.LowRank(jnp.eye(4), jnp.diag(jnp.array([3.0, 2.0, 0.0, 0.0])), jnp.eye(4))}
        >>> robustlr.optim.ranks(robustlr.optim.dlrt(optax.sgd(0.1)).init(params))["kernel"].tolist()
        [2, 2]
    """
    return by_layer({path: pair[...] for found in find_states(state) for path, pair in found.ranks.items()})
