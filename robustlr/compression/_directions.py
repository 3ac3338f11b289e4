"""A kernel's directions in the order of their worth, and its best factors at any rank.

With the moments A = La La' of a kernel's inputs and G = Lg Lg' of the gradients at its outputs, a change D costs
the squared norm of La' D Lg. So the best kernel of a rank is the truncated SVD of La' W Lg, mapped back.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from robustlr._compile import jit
from robustlr._linalg import mode_svd, orthonormalize, precise, project, svd, widen
from robustlr._sharding import replicated
from robustlr.compression._moments import Moments
from robustlr.weights import Factors, Layout, Ranks, assemble, capped

_LEAST_RIDGE, _MOST_RIDGE = 1e-2, 1e4  # As shares of the mean variance.
_UNSEEN = 0.3  # The ridge of a diagonal moment. It is the weight of a token that the data lack.
_ROUNDING = 1e-3  # This share of each variance is added, so that float32 rounding leaves eigenvalues positive.


class Side(NamedTuple):
    """Directions as columns, the best first. `read` gives their coordinates, and `write` maps those back."""

    read: jax.Array
    write: jax.Array


class Directions(NamedTuple):
    """All that is needed to cut one kernel to any rank.

    Attributes:
        inputs, taps: Only for a kernel with a window. `taps` is the root of the moment over its positions.
        worth: What each direction adds to the loss if it is dropped: `[k]`, or `[n_in, n_out]` with a window.
    """

    outputs: Side
    inputs: Side | None
    taps: jax.Array | None
    worth: jax.Array


class Cut(NamedTuple):
    """The kernel U core write', where U is orthonormal. `kernel @ read` is what U core stands for."""

    U: jax.Array
    core: jax.Array
    outputs: Side

    @precise
    def factors(self, layout: Layout, dtype: jnp.dtype) -> Factors:
        V = orthonormalize(self.outputs.write)
        return assemble(self.U, self.core @ (self.outputs.write.T @ V), V, layout, dtype)


@functools.partial(jit, static_argnums=1)
@precise
def directions(parameter: jax.Array, layout: Layout, moments: Moments) -> Directions:
    kernel = layout.to_standard(widen(replicated(parameter)))
    before, after = _root(moments.inputs, moments.counts[0]), _root(moments.outputs, moments.counts[1])
    # The whitened kernel is decomposed, and not its Gram matrix, in which one huge channel would round off the others.
    whitened = _times(_times(kernel, after).mT, before).mT
    if not layout.window:
        if layout.n_in >= layout.n_out:
            vectors, values = mode_svd(whitened, -1)
        else:
            _, values, vectors_t = svd(whitened)
            vectors = vectors_t.T
        return Directions(_side(after, vectors), None, None, _scale(moments.total) * values**2)
    taps = _root(moments.taps, jnp.inf)
    whitened = _over_taps(whitened, taps)
    left, right = mode_svd(whitened, -2)[0], mode_svd(whitened, -1)[0]
    worth = jnp.sum(project(whitened, left, right) ** 2, 0)
    return Directions(_side(after, right), _side(before, left), taps, _scale(jnp.trace(moments.taps)) * worth)


@precise
def cut(parameter: jax.Array, layout: Layout, found: Directions, ranks: Ranks) -> Cut:
    outputs = Side(*(part[:, : ranks[1]] for part in found.outputs))
    kept = layout.to_standard(widen(replicated(parameter))) @ outputs.read
    if found.inputs is None or found.taps is None:
        U = orthonormalize(kept)
        return Cut(U, U.T @ kept, outputs)
    # The input directions are ordered again, by what they give to the outputs that are left.
    whitened = found.inputs.read.T @ kept
    best = mode_svd(_over_taps(whitened, found.taps), -2)[0][:, : ranks[0]]
    U = orthonormalize(write := found.inputs.write @ best)
    return Cut(U, (U.T @ write) @ best.T @ whitened, outputs)


@functools.partial(jit, static_argnums=1)
@precise
def masked(parameter: jax.Array, layout: Layout, found: Directions, ranks: Ranks) -> jax.Array:
    """The dense parameter, with only its best directions. The ranks are traced."""

    def kept(kernel: jax.Array, side: Side, rank: int) -> jax.Array:
        return (kernel @ side.read * (jnp.arange(side.read.shape[1]) < rank)) @ side.write.T

    kernel = kept(layout.to_standard(widen(replicated(parameter))), found.outputs, ranks[1])
    kernel = kernel if found.inputs is None else kept(kernel.mT, found.inputs, ranks[0]).mT
    return layout.from_standard(kernel).astype(parameter.dtype)


def _root(moment: jax.Array, rows: jax.Array | float) -> jax.Array:
    """A lower triangular L with L L' = moment / trace + ridge I, or only its diagonal for a diagonal moment.

    The ridge keeps some weight on the directions that the rows missed. It follows the oracle approximating shrinkage
    of Chen, Wiesel, Eldar and Hero (2010), so it grows until the rows decide nothing when they are too few to tell
    their moment from a multiple of I. It is taken with outlying channels capped, which would otherwise set its scale.
    """
    width, trace = float(len(moment)), jnp.sum(moment) if moment.ndim == 1 else jnp.trace(moment)
    if moment.ndim == 1:
        return jnp.sqrt((jnp.where(trace > 0, moment / trace, 1 / width) + _UNSEEN / width) / (1 + _UNSEEN))
    moment = jnp.where(trace > 0, moment / trace, jnp.eye(len(moment), dtype=moment.dtype) / width)
    variances = jnp.diagonal(moment)
    usual = capped(variances)
    scales = jnp.sqrt(usual / jnp.where(variances > 0, variances, 1) / usual.mean())
    power = jnp.sum(jnp.square(scales[:, None] * moment * scales))  # The trace of the square, at a mean variance of 1.
    noise, signal = power + width**2, (rows + 1) * (power - width)
    share = jnp.clip(jnp.where(signal > noise, noise / (signal - noise), _MOST_RIDGE), _LEAST_RIDGE, _MOST_RIDGE)
    damped = moment + jnp.diag(usual.mean() * share + _ROUNDING * variances)
    return jnp.linalg.cholesky(damped / jnp.trace(damped))


def _scale(total: jax.Array) -> jax.Array:
    """A kernel that autodiff never came to has no moments. Its directions still get their order."""
    return jnp.where(total > 0, total, 1)


def _times(x: jax.Array, root: jax.Array) -> jax.Array:
    return x * root if root.ndim == 1 else x @ root


def _over_taps(kernel: jax.Array, root: jax.Array) -> jax.Array:
    return jnp.einsum("st,sio->tio", root, kernel.reshape(-1, *kernel.shape[-2:]))


def _side(root: jax.Array, vectors: jax.Array) -> Side:
    if root.ndim == 1:
        return Side(root[:, None] * vectors, vectors / root[:, None])
    return Side(root @ vectors, jax.scipy.linalg.solve_triangular(root, vectors, trans="T", lower=True))
