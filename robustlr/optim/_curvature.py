"""Kronecker factors of every layer of an unchanged model, from the backward pass that gives its gradient.

Each layer's output passes through an identity that also takes a zero `Sums`. Its backward rule returns the sums of
z z' and e e' as the cotangent of that argument, and autodiff adds them up over every use of the layer.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from robustlr._checks import check_integer, check_trainable
from robustlr._linalg import precise, widen
from robustlr._tree import PyTree, named_leaves, varying_with
from robustlr.optim._layer_matrices import Block, find_blocks
from robustlr.weights import Site, apart, cores_of, factors_in, intercept

WIDEST = 2048  # A larger Kronecker factor keeps only its diagonal, as its eigenvectors would cost too much.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Curvature:
    """The empirical Fisher matrix of each layer, as the Kronecker product of two factors.

    A row is one use of a layer, with the input z (a 1 appended for the bias) and the output's cotangent e. A side of
    more than 2,048 entries has a diagonal in place of a matrix. A kernel with no rows has zeros.

    Attributes:
        inputs: For each kernel's path A `[n_in + 1, n_in + 1]`, the mean of z z'.
        outputs: B `[n_out, n_out]`, the sum of e e' times the examples that the layer saw over all its calls.
        rows: How many rows there were.
        batch_size: The examples in the loss's mean.
    """

    inputs: dict[str, jax.Array]
    outputs: dict[str, jax.Array]
    rows: dict[str, jax.Array]
    batch_size: jax.Array


class Sums(NamedTuple):
    inputs: jax.Array
    outputs: jax.Array
    rows: jax.Array
    examples: jax.Array


def grad_and_curvature(
    loss_fn: Callable[..., Any], *, batch_size: int, has_aux: bool = False, axis_name: Hashable | None = None
) -> Callable[..., Any]:
    """Like `jax.grad(loss_fn)`, but it gives `(grads, curvature)`, or `(grads, curvature, aux)` if `has_aux`.

    The curvature is what `snopt` and `gtsono` refresh their bases from. It costs several gradients, so take it only
    every hundred steps or so. A factorised weight's is that of its core. Passes behind a `stop_gradient` add nothing.

    Args:
        loss_fn: `loss_fn(params, *args, **kwargs)`, the mean loss of a batch.
        batch_size: The examples in that mean.
        has_aux: Whether `loss_fn` gives `(loss, aux)`.
        axis_name: Under `pmap` or `shard_map`, the axis to combine the gradient and the curvature over.

    Examples:
        >>> x, params = jnp.array([[1.0], [3.0]]), {"kernel": jnp.zeros((1, 1))}
        >>> loss = lambda params: (x @ params["kernel"]).mean()
        >>> grads, curvature = robustlr.optim.grad_and_curvature(loss, batch_size=2)(params)
        >>> float(grads["kernel"][0, 0]), float(curvature.inputs["kernel"][0, 0])  # The means of x and of x^2.
        (2.0, 5.0)

    References:
        Liu, Chen and Theodorou, "Second-Order Neural ODE Optimizer", NeurIPS 2021.
    """
    check_integer("batch_size", batch_size)

    @functools.wraps(loss_fn, updated=())
    def wrapped(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        check_trainable(params)
        inputs = on_each_device((params, empty_sums(params)), axis_name)
        result: Any = jax.grad(tapped(loss_fn), (0, 1), has_aux)(*inputs, *args, **kwargs)
        (grads, sums), *aux = result if has_aux else (result,)
        grads = grads if axis_name is None else jax.lax.pmean(grads, axis_name)
        return grads, curvature_of(sums, batch_size, axis_name), *aux

    return wrapped


def on_each_device(tree: PyTree, axis_name: Hashable | None) -> PyTree:
    """`tree` as each device's own copy, so that `shard_map` leaves its gradient unsummed, as `pmap` does."""
    return tree if axis_name is None else varying_with(tree, jax.lax.axis_index(axis_name))


def empty_sums(params: PyTree) -> dict[str, Sums]:
    cores = cores_of(params)
    leaves = named_leaves(cores)

    def empty(block: Block) -> Sums:
        shapes = [(n,) if n > WIDEST else (n, n) for n in (block.n_in + 1, block.n_out)]
        dtype = jnp.promote_types(leaves[block.kernel].dtype, jnp.float32)
        return Sums(*(jnp.zeros(shape, dtype) for shape in (*shapes, (), ())))

    return {path: empty(block) for path, block in find_blocks(cores).items()}


def tapped(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn(params, *args)` as `(params, sums, *args)`, whose gradient in `sums` holds the statistics."""

    def wrapped(params: PyTree, sums: dict[str, Sums], /, *args: Any, **kwargs: Any) -> Any:
        params = apart(params)
        blocks = find_blocks(cores_of(params))
        for path in factors_in(params):  # A bias adds to the layer's output, not to the core's.
            blocks[f"{path}/S".lstrip("/")] = dataclasses.replace(blocks.pop(path), bias=None)

        def handler(site: Site, x: jax.Array, weight: jax.Array) -> jax.Array | None:
            block, site = blocks.get(site.path or ""), site.convolving("auto")
            if site.lookup or (block is None and site.geometry is None):
                return None
            y = site.apply(x, site.layout.to_standard(weight))
            return y if block is None or _side(site, block) is None else _tap(site, block, y, x, sums[block.kernel])

        # Pass U, S and V as separate arrays, so that the handler sees the product with each core on its own.
        def of_leaves(leaves: dict[str, jax.Array]) -> Any:
            return fn(jax.tree.unflatten(jax.tree.structure(params), [leaves[path] for path in named]), *args, **kwargs)

        named = named_leaves(params)
        return intercept(of_leaves, handler, on_mesh="typed")(named)

    return wrapped


def curvature_of(sums: dict[str, Sums], batch_size: int, axis_name: Hashable | None) -> Curvature:
    """Combines the devices' sums. `sums` and `batch_size` are those of one device, whose loss is its own mean."""
    devices = 1
    if axis_name is not None:
        sums, devices = jax.lax.psum(sums, axis_name), jax.lax.axis_size(axis_name)
    return Curvature(
        {path: s.inputs / jnp.maximum(s.rows, 1) for path, s in sums.items()},
        {path: s.outputs * (s.examples / devices**2) for path, s in sums.items()},
        {path: s.rows for path, s in sums.items()},
        jnp.asarray(batch_size * devices, jnp.float32),
    )


def _side(site: Site, block: Block) -> int | None:
    """0 if the site's inputs meet the rows of the block's matrix, 1 if its columns, and None if neither."""
    if site.geometry is not None and site.geometry.groups > 1:
        return None
    for side, layout in enumerate((site.layout, site.transposed)):
        if layout and layout.shape and len(layout.order) <= 1 and layout.n_out == block.n_out:
            stacked = math.prod(layout.shape) != block.n_in * block.n_out
            return None if stacked else side
    return None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tap(site: Site, block: Block, y: jax.Array, x: jax.Array, sums: Sums) -> jax.Array:
    return y


@precise
def _collect(site: Site, block: Block, saved: tuple[jax.Array, Sums], cotangent: jax.Array) -> tuple[Any, ...]:
    x, sums = saved
    z, e = widen(site.patches(x)), widen(cotangent).reshape(-1, cotangent.shape[-1])
    transposed = _side(site, block)
    z, e = (e, z) if transposed else (z, e)
    z = jnp.concatenate([z, jnp.full_like(z[:, :1], block.bias is not None and not transposed)], axis=1)
    used = jnp.any(cotangent != 0)  # An adaptive solver's rejected steps have no cotangent, and may be far off.
    z = jnp.where(used, z, 0)

    def paired(rows: jax.Array, moment: jax.Array) -> jax.Array:
        return jnp.sum(rows * (rows @ moment if moment.ndim == 2 else rows * moment))

    # The sums are computed as a gradient, so that each gets the sharding of `sums` however the rows are sharded.
    def total(s: Sums) -> jax.Array:
        counts = s.rows * len(z) + s.examples * (len(x) if x.ndim > 1 else 1)
        return paired(z, s.inputs) + paired(e, s.outputs) + used * counts

    return cotangent, None, jax.grad(total)(sums)


_tap.defvjp(lambda site, block, y, x, sums: (y, (x, sums)), _collect)
