"""What a Kronecker optimizer keeps for one layer."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from robustlr._linalg import fit_to, precise
from robustlr.optim._basis import Rotation, mask
from robustlr.optim._curvature import WIDEST


class LayerState(NamedTuple):
    """The eigenbasis of a layer's curvature, and the curvature along each of its directions.

    Attributes:
        inputs, outputs: The eigenvectors of A and of B. A side that is too wide has None, for the coordinate axes.
        table: S `[n_in + 1, n_out]`.
        known: `[n_in + 1, 1]`: the rows that a refresh has covered. A core's bias never is, as it adds to the layer's
            output and not to the core's.
        adversary: v as a matrix `[n_in + 1, n_out]`, if the layer has one.
    """

    inputs: jax.Array | None
    outputs: jax.Array | None
    table: jax.Array
    known: jax.Array
    adversary: jax.Array | None

    @classmethod
    def first(cls, zeros: jax.Array, adversary: jax.Array | None) -> Self:
        inputs, outputs = (None if n > WIDEST else jnp.eye(n, dtype=zeros.dtype) for n in zeros.shape)
        return cls(inputs, outputs, zeros, jnp.zeros((len(zeros), 1), bool), adversary)

    def rotate_in(self, matrix: jax.Array) -> jax.Array:
        return _between(None if self.inputs is None else self.inputs.T, matrix, self.outputs)

    def rotate_out(self, matrix: jax.Array) -> jax.Array:
        return _between(self.inputs, matrix, None if self.outputs is None else self.outputs.T)

    def refreshed(self, A: jax.Array, B: jax.Array, rows: jax.Array) -> tuple[Self, jax.Array]:
        """The state for the curvature A (x) B, and whether that failed. A failure changes nothing."""
        biased = A.ravel()[-1] > 0
        if A.ndim == 2:  # If there is no bias, give its row a unique eigenvalue so that it mixes with no other row.
            A = A.at[-1, -1].set(jnp.where(biased, A[-1, -1], -jnp.trace(A) - 1))
        (left, inputs), (right, outputs) = _decompose(A), _decompose(B)
        table = jnp.outer(left, right).astype(self.table.dtype)
        finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves((table, inputs, outputs))]).all()
        known = jnp.ones((len(A), 1), bool).at[-1].set(biased)
        new = self._replace(inputs=inputs, outputs=outputs, table=table, known=known)
        return optax.tree.where(finite & (rows > 0), optax.tree.cast_like(new, self), self), ~finite

    @precise
    def following(self, rotation: Rotation) -> Self:
        """The state after a core has become left' S right, and has lost what lies beyond its ranks."""
        state, (left, right, ranks) = self._plain(), rotation

        def turn_rows(matrix: jax.Array) -> jax.Array:
            taps = left.T @ matrix[:-1].reshape(-1, len(left), matrix.shape[1])
            return matrix.at[:-1].set(taps.reshape(-1, matrix.shape[1]))

        def turn(v: jax.Array) -> jax.Array:
            v = turn_rows(v) @ right
            return v.at[:-1].set(mask(v[:-1].reshape(-1, len(left), len(right)), ranks).reshape(-1, len(right)))

        return state._replace(
            inputs=None if state.inputs is None else turn_rows(state.inputs),
            outputs=None if state.outputs is None else right.T @ state.outputs,
            adversary=None if state.adversary is None else turn(state.adversary),
        )

    def resized(self, shape: tuple[int, ...], capacity: tuple[int, int]) -> Self:
        """The state for a core of `shape` that gets a new capacity. The curvature waits for the next refresh."""
        if shape[-2:] == capacity:
            return self
        state, new = self._plain(), (*shape[:-2], *capacity)
        zeros = jnp.zeros((math.prod(new[:-1]) + 1, new[-1]), state.table.dtype)
        if state.adversary is None:
            return self.first(zeros, None)
        kept = fit_to(state.adversary[:-1].reshape(shape), new).reshape(-1, new[-1])
        return self.first(zeros, fit_to(kept, zeros.shape))

    def _plain(self) -> Self:
        """The state without the variables that `nnx.Optimizer` puts around arrays."""
        return self._replace(**{name: field[...] for name, field in self._asdict().items() if field is not None})


@precise
def _between(left: jax.Array | None, matrix: jax.Array, right: jax.Array | None) -> jax.Array:
    matrix = matrix if left is None else left @ matrix
    return matrix if right is None else matrix @ right


@precise
def _decompose(factor: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """Eigenvalues, clipped at 0, and eigenvectors. They are NaN for a factor that is not finite."""
    if factor.ndim == 1:
        return factor, None
    finite = jnp.isfinite(factor).all()
    values, vectors = jnp.linalg.eigh(jnp.where(finite, factor, 0))
    return jnp.where(finite, jnp.maximum(values, 0), jnp.nan), vectors
