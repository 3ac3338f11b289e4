"""Adds a microbatch's gradients to a sum: as they are, clipped row by row, or clipped person by person."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from robustlr._checks import on_private_rows
from robustlr._linalg import widen
from robustlr._tree import PyTree
from robustlr.privacy._batch import Shares

ExampleLoss = Callable[[PyTree, PyTree, jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GradientInfo:
    """Sums over a step's batch. They are NOT private: no guarantee covers showing or storing them.

    With `people`, a person is one example, whose loss and gradient are the means over their rows.

    Attributes:
        examples: The size of the batch.
        loss: The sum of the finite losses.
        clipped: The examples whose gradient was longer than the clip norm.
        nonfinite: The rows whose gradient, or without clipping whose loss, was not finite.
    """

    examples: jax.Array
    loss: jax.Array
    clipped: jax.Array
    nonfinite: jax.Array


class Microbatch(NamedTuple):
    """Some rows of a batch, each with its key. Those that are not `real` only fill it."""

    examples: PyTree
    keys: jax.Array
    real: jax.Array
    shares: Shares | None


class Sums(NamedTuple):
    """Over the microbatches so far. `unfinished` is the gradient of a person who has more rows in the next."""

    total: PyTree
    info: GradientInfo
    unfinished: PyTree = None

    @classmethod
    def empty(cls, params: PyTree, *, by_person: bool) -> Self:
        zero, zeros = jnp.zeros((), jnp.int32), jax.tree.map(lambda p: widen(jnp.zeros_like(p)), params)
        return cls(zeros, GradientInfo(zero, zero.astype(jnp.float32), zero, zero), zeros if by_person else None)

    def plus(self, total: PyTree, info: GradientInfo, unfinished: PyTree = None) -> "Sums":
        total, info = jax.tree.map(jnp.add, (self.total, self.info), (total, info))
        return Sums(total, info, unfinished)


def add_clipped(clip: float, loss_fn: ExampleLoss, params: PyTree, part: Microbatch, sums: Sums) -> Sums:
    with on_private_rows(True):
        losses, grads = jax.vmap(jax.value_and_grad(_scalar(loss_fn)), (None, 0, 0))(params, part.examples, part.keys)
    grads = jax.tree.map(widen, grads)
    finite = part.real & jnp.isfinite(norms := _norms(grads))
    grads = jax.tree.map(lambda g: jnp.where(finite.reshape(-1, *[1] * (g.ndim - 1)), g, 0), grads)
    kept, unfinished = finite, None
    if part.shares is not None:
        grads = _of_people(grads, part.shares, sums.unfinished)
        norms, kept = _norms(grads), part.real & part.shares.last
        unfinished = jax.tree.map(lambda g: jnp.where(part.real[-1] & ~kept[-1], g[-1], 0), grads)
    factors = jnp.where(kept, clip / jnp.maximum(norms, clip), 0)
    total = jax.tree.map(lambda g: _weighted(factors, g), grads)
    return sums.plus(total, _info(part, losses, kept & (norms > clip), part.real & ~finite), unfinished)


def add_plain(loss_fn: ExampleLoss, params: PyTree, part: Microbatch, sums: Sums) -> Sums:
    def total(params: PyTree) -> tuple[jax.Array, jax.Array]:
        losses = jax.vmap(_scalar(loss_fn), (None, 0, 0))(params, part.examples, part.keys)
        return jnp.where(part.real, losses if part.shares is None else part.shares.weight * losses, 0).sum(), losses

    grads, losses = jax.grad(total, has_aux=True)(params)
    info = _info(part, losses, jnp.zeros_like(part.real), part.real & ~jnp.isfinite(losses))
    return sums.plus(jax.tree.map(widen, grads), info)


def _of_people(grads: PyTree, shares: Shares, unfinished: PyTree) -> PyTree:
    """In each row's place, its person's mean gradient as far as it is known. The first may have begun earlier."""
    same = shares.owner[:, None] == shares.owner

    def means(g: jax.Array, earlier: jax.Array) -> jax.Array:
        return _weighted(same * shares.weight, g) + jnp.where(same[0].reshape(-1, *[1] * earlier.ndim), earlier, 0)

    return jax.tree.map(means, grads, unfinished)


def _weighted(weights: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.tensordot(weights.astype(rows.dtype), rows, 1, precision="highest")


def _norms(grads: PyTree) -> jax.Array:
    return jnp.sqrt(sum(jnp.square(g).reshape(len(g), -1).sum(1) for g in jax.tree.leaves(grads)))


def _info(part: Microbatch, losses: jax.Array, clipped: jax.Array, nonfinite: jax.Array) -> GradientInfo:
    weight, last = (1, True) if part.shares is None else (part.shares.weight, part.shares.last)
    loss = jnp.where(part.real & jnp.isfinite(losses), weight * losses, 0).sum(dtype=jnp.float32)
    examples, clipped, nonfinite = (mask.sum(dtype=jnp.int32) for mask in (part.real & last, clipped, nonfinite))
    return GradientInfo(examples, loss, clipped, nonfinite)


def _scalar(loss_fn: ExampleLoss) -> ExampleLoss:
    def checked(params: PyTree, example: PyTree, key: jax.Array) -> jax.Array:
        loss = loss_fn(params, example, key)
        if jnp.size(loss) != 1:
            raise ValueError(f"loss_fn must give one number for one example, got the shape {jnp.shape(loss)}.")
        return jnp.reshape(loss, ())

    return checked
