"""Divides rows among clients, and clients among rounds. Both work on the host, not under `jit`."""

from typing import Any

import jax
import numpy as np

from robustlr._checks import check_integer, check_number

_DRAWS = 100


def partition(
    key: jax.Array, labels: Any, *, clients: int, concentration: float = 0.5, shares: Any = None, min_size: int = 1
) -> list[np.ndarray]:
    """Each client's rows, when every class is divided by shares from a Dirichlet distribution. Not under `jit`.

    Every row goes to exactly one client. Both the sizes and the mixes of labels are uneven.

    Args:
        key: A random key.
        labels: One for each row, of any kind.
        clients: How many there are.
        concentration: Dirichlet's parameter: near 0 each class goes to one client, and from 100 they are much alike.
        shares: In place of random ones, `[classes, clients]` with the classes in sorted order.
        min_size: Shares are drawn again until no client has fewer rows. If 100 draws fail, as they do with many
            clients, the largest give rows to the smallest.

    Returns:
        For each client, the indices of its rows.

    Examples:
        >>> labels, shares = ["cat", "dog", "cat", "dog"], [[1, 0], [0, 1]]
        >>> clients = robustlr.federated.partition(jax.random.key(0), labels, clients=2, shares=shares)
        >>> [rows.tolist() for rows in clients]
        [[0, 2], [1, 3]]
    """
    check_integer("clients", clients)
    check_integer("min_size", min_size)
    check_number("concentration", concentration, positive=True)
    labels, rng = np.asarray(labels), _generator(key)
    if labels.ndim != 1 or len(labels) < clients * min_size:
        raise ValueError(
            f"labels must be a vector with at least {min_size} for each of {clients} clients, got the shape "
            f"{labels.shape}. Use fewer clients."
        )
    classes, index = np.unique(labels, return_inverse=True)
    counts = np.bincount(index)
    if shares is not None:
        sizes = _cut(counts, _checked_shares(shares, (len(classes), clients)))
        if sizes.sum(0).min() < min_size:
            raise ValueError(f"shares leave client {sizes.sum(0).argmin()} with fewer than {min_size} rows.")
    else:
        for _ in range(_DRAWS):
            sizes = _cut(counts, rng.dirichlet(np.full(clients, concentration), len(classes)))
            if sizes.sum(0).min() >= min_size:
                break
        _top_up(sizes, min_size)
    owners = np.empty(len(labels), int)
    for label, row in enumerate(sizes):
        owners[rng.permutation(np.flatnonzero(index == label))] = np.repeat(np.arange(clients), row)
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes.sum(0))[:-1])


def schedule(key: jax.Array, *, clients: int, per_round: int, rounds: int, balanced: bool = True) -> np.ndarray:
    """The distinct clients of each round, `[rounds, per_round]`. Not under `jit`.

    Args:
        key: A random key. It need not be secret.
        clients: How many there are.
        per_round: How many take part in a round.
        rounds: The number of rounds.
        balanced: Whether to draw among those who have taken part least, so that counts differ by one at most.
            Otherwise each round is uniform, as in the FedSVD paper, and the busiest client needs more noise.

    Examples:
        >>> chosen = robustlr.federated.schedule(jax.random.key(0), clients=3, per_round=2, rounds=3)
        >>> sorted(chosen.ravel().tolist())  # Each takes part twice.
        [0, 0, 1, 1, 2, 2]
    """
    for name, value in (("clients", clients), ("per_round", per_round), ("rounds", rounds)):
        check_integer(name, value)
    if per_round > clients:
        raise ValueError(f"per_round must be at most the {clients} clients, got {per_round}.")
    rng, joined, chosen = _generator(key), np.zeros(clients), np.empty((rounds, per_round), int)
    for row in chosen:
        row[:] = np.sort(np.argsort(rng.random(clients) + balanced * joined)[:per_round])
        joined[row] += 1
    return chosen


def _generator(key: jax.Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.bits(key, (4,), "uint32")))


def _cut(counts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Whole numbers of rows by class and client. Rounding the running sums loses none."""
    ends = np.cumsum(shares, 1)
    return np.diff(np.rint(counts[:, None] * ends / ends[:, -1:]).astype(int), axis=1, prepend=0)


def _top_up(sizes: np.ndarray, min_size: int) -> None:
    totals = sizes.sum(0)
    for client in np.repeat(np.arange(len(totals)), np.maximum(min_size - totals, 0)):
        donor = totals.argmax()
        sizes[sizes[:, donor].argmax(), [donor, client]] += -1, 1
        totals[[donor, client]] += -1, 1


def _checked_shares(shares: Any, shape: tuple[int, int]) -> np.ndarray:
    shares = np.asarray(shares, float)
    if shares.shape != shape or not np.all(shares >= 0) or not np.allclose(shares.sum(1), 1, atol=0.01):
        raise ValueError(
            f"shares must be {shape}, for classes and clients, with rows that are not negative and sum to 1; "
            f"got the shape {shares.shape}."
        )
    return shares
