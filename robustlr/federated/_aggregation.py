"""Checks the clients' updates and weights, so that no client can make the mean meaningless."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import is_concrete
from robustlr._linalg import widen
from robustlr.weights import Leaves

Updates = Sequence[Leaves] | Leaves  # A list, or one update with a leading axis of clients.


def finite_clients(updates: Updates) -> jax.Array:
    """For each client, whether `server_step` can use its update. One whose squared norm overflows is not finite.

    Args:
        updates: A list of the clients' updates, or one update with a leading axis of clients.

    Returns:
        Booleans, `[clients]`.

    Examples:
        >>> robustlr.federated.finite_clients([{"B": jnp.ones(2)}, {"B": jnp.array([1.0, jnp.nan])}]).tolist()
        [True, False]
    """
    stacked = updates if isinstance(updates, Mapping) else jax.tree.map(lambda *arrays: jnp.stack(arrays), *updates)
    squares = [jnp.square(widen(arrays)).reshape(len(arrays), -1).sum(1) for arrays in stacked.values()]
    return jnp.isfinite(jnp.stack(squares)).all(0)


def gathered(updates: Updates, weights: Any, idle: Leaves) -> tuple[Leaves, jax.Array, jax.Array]:
    """The updates with a leading axis of clients, weights that sum to 1, and whether any client counts.

    A client whose update or weight is unusable gets the weight 0. If none is left, all are taken to have sent `idle`.

    Args:
        updates, weights: As `server_step` got them.
        idle: The update of a client that has learnt nothing. It gives the paths and shapes.
    """
    stacked = _stacked(updates, idle)
    finite = finite_clients(stacked)
    weights = _checked(weights, len(finite))
    if is_concrete(finite, weights) and (lost := np.flatnonzero(~finite & (weights > 0)).tolist()):
        warnings.warn(f"Updates {lost} are not finite, and were left out of the mean.", RuntimeWarning, stacklevel=3)
    weights = jnp.where(finite & jnp.isfinite(weights) & (weights > 0), weights, 0)
    heard = jnp.isfinite(weights.sum()) & (weights.sum() > 0)
    counts = heard & (weights > 0)

    def cleaned(arrays: jax.Array, idle: jax.Array) -> jax.Array:
        """Replaces unusable updates by `idle`. A weight of 0 is not enough, as 0 times NaN is NaN."""
        return jnp.where(counts.reshape(-1, *[1] * idle.ndim), arrays, idle).astype(idle.dtype)

    weights = jnp.where(heard, weights, jnp.arange(len(weights)) == 0)
    return {path: cleaned(stacked[path], idle[path]) for path in idle}, weights / weights.sum(), heard


def mean(stacked: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.tensordot(weights, stacked, 1, precision="highest").astype(stacked.dtype)


def _stacked(updates: Updates, like: Leaves) -> Leaves:
    each = [updates] if isinstance(updates, Mapping) else updates
    if not each or any(not isinstance(update, Mapping) or set(update) != set(like) for update in each):
        raise ValueError("updates must be a list of what client_step returned first for this message, and not empty.")
    clients = jnp.shape(next(iter(updates.values())))[:1] if isinstance(updates, Mapping) else ()
    for index, update in enumerate(each):
        for path, array in update.items():
            if jnp.shape(array) != (expected := (*clients, *like[path].shape)):
                sender = "The stacked update" if clients else f"Update {index}"
                raise ValueError(
                    f"{sender} has {path!r} of shape {jnp.shape(array)}, where the server needs {expected}. All "
                    "clients must train at the rank of the common start, and updates must be a list or have a "
                    "leading axis of clients."
                )
    return dict(updates) if isinstance(updates, Mapping) else jax.tree.map(lambda *arrays: jnp.stack(arrays), *updates)


def _checked(weights: Any, count: int) -> jax.Array:
    array = jnp.asarray(np.ones(count) if weights is None else weights, float)
    values = np.asarray(weights, float) if weights is not None and is_concrete(weights) else np.ones(count)
    if array.shape != (count,) or not ((values >= 0).all() and 0 < values.sum() < np.finfo(np.float32).max):
        raise ValueError(f"weights must be {count} finite numbers, none negative and not all 0; got {weights}.")
    return array
