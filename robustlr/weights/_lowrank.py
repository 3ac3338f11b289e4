"""Kernels stored as two orthonormal bases and a small core."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from robustlr._linalg import fit_to, project, resize_basis
from robustlr._sharding import Axes, axes_of, partitioned, place, sharding_of, split
from robustlr._tree import PyTree, by_layer, stored_leaves
from robustlr.weights._layout import Layout, Shape
from robustlr.weights._placement import divides, kernel_sharding, side_axes
from robustlr.weights._site import Site
from robustlr.weights._structured import Structured, is_structured, misuse

Ranks = tuple[int, int]  # The rank of the input side, and that of the output side.


@dataclasses.dataclass(frozen=True)
class Factors(Structured):
    """What `LowRank` and `Tucker` share: a core `[*window, c_in, c_out]` between two bases."""

    U: jax.Array
    S: jax.Array
    V: jax.Array
    _: dataclasses.KW_ONLY
    _layout: Layout | None = dataclasses.field(default=None, repr=False, metadata={"static": True})
    _dtype: str | None = dataclasses.field(default=None, repr=False, metadata={"static": True})

    @property
    def shape(self) -> Shape:
        """The shape of the dense kernel."""
        return self._layout.shape if self._layout else (*self.S.shape[:-2], self.U.shape[0], self.V.shape[0])

    def dense(self) -> jax.Array:
        """The kernel as a plain array, in the shape and type that the model declared."""
        kernel = partitioned(
            lambda w: layout_of(w).from_standard(project(w.S, w.U.T, w.V.T)), self, out=self._sharding()
        )
        return kernel.astype(self._dtype or self.S.dtype)

    def _sharding(self) -> NamedSharding | None:
        of_u, of_v = sharding_of(self.U), sharding_of(self.V)
        return of_u and of_v and kernel_sharding(layout_of(self), of_u, axes_of(of_u, 1)[0], axes_of(of_v, 1)[0])

    def _oriented(self, site: Site) -> Self:
        """The weight as `site` reads it: itself, or the transpose of a tied matrix."""
        if site.geometry is not None and site.geometry.groups > 1:
            raise misuse(site.path, "is the kernel of a grouped convolution")
        if site.layout == layout_of(self):
            return self
        if site.transposed == layout_of(self):
            return type(self)(self.V, self.S.T, self.U)
        raise misuse(site.path, "is multiplied along other axes than it was factorised for")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank(Factors):
    """The kernel U S V^T of a dense layer or a pointwise convolution.

    The capacity c may exceed the rank: all c columns are orthonormal, and `S` is exactly zero outside its
    leading block.

    Attributes:
        U: The input basis, `[n_in, c]`.
        S: The core, `[c, c]`.
        V: The output basis, `[n_out, c]`.

    Examples:
        >>> weight = robustlr.LowRank(U=jnp.eye(3, 1), S=jnp.array([[2.0]]), V=jnp.eye(2, 1))
        >>> weight.dense().tolist()
        [[2.0, 0.0], [0.0, 0.0], [0.0, 0.0]]

    References:
        Schotthöfer, Yang and Schnake, "Dynamical Low-Rank Compression of Neural Networks with Robustness under
        Adversarial Attacks", NeurIPS 2025. The spare capacity is ours: it lets ranks change while shapes stay fixed.
    """

    def _apply(self, site: Site, x: jax.Array) -> jax.Array:
        weight = self._oriented(site)
        return site.mix(site.mix(site.apply(x, weight.U), weight.S), weight.V.T)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tucker(Factors):
    """The convolution kernel K[..., i, o] = sum over p, q of U[i, p] S[..., p, q] V[o, q].

    The window is not compressed, and the two sides have ranks and capacities of their own.

    Attributes:
        U: The basis of the input channels, `[n_in, c_in]`.
        S: The core, `[*window, c_in, c_out]`.
        V: The basis of the output channels, `[n_out, c_out]`.

    Examples:
        >>> robustlr.Tucker(U=jnp.eye(16, 2), S=jnp.ones((3, 3, 2, 4)), V=jnp.eye(32, 4)).shape
        (3, 3, 16, 32)

    References:
        Schotthöfer, Yang and Schnake, "Dynamical Low-Rank Compression of Neural Networks with Robustness under
        Adversarial Attacks", NeurIPS 2025.
    """

    def _apply(self, site: Site, x: jax.Array) -> jax.Array:
        weight = self._oriented(site)
        return site.mix(site.apply(site.mix(x, weight.U), weight.S), weight.V.T)


def freeze_bases(params: PyTree) -> PyTree:
    """Stops the gradient at U and V of every factorised weight, so that the backward pass does less work.

    Use it with `basis_gradients=False` in the `update` of `optim.dlrt`.

    Args:
        params: Parameters with `LowRank` or `Tucker` weights.

    Returns:
        The same values. Only cores and plain arrays get a gradient through them.

    Examples:
        >>> weight = robustlr.LowRank(U=jnp.eye(3, 1), S=jnp.array([[2.0]]), V=jnp.eye(2, 1))
        >>> grads = jax.grad(lambda w: robustlr.freeze_bases(w).dense().sum())(weight)
        >>> bool(grads.U.any()), grads.S.tolist()
        (False, [[1.0]])
    """

    def freeze(w: Any) -> Any:
        if not isinstance(w, Factors):
            return w
        return dataclasses.replace(w, U=jax.lax.stop_gradient(w.U), V=jax.lax.stop_gradient(w.V))

    return jax.tree.map(freeze, params, is_leaf=is_structured)


def split_bases(params: PyTree) -> PyTree:
    """Splits both bases of each factorised weight by rows, over every mesh axis that splits either. This is for FSDP.

    `factorize` and `initialize` split U like the kernel's inputs and V like its outputs. That suits tensor parallelism,
    but a kernel that is split on one side only then has a basis that is whole on every device.

    Args:
        params: Parameters on a mesh. On an Auto mesh call this outside `jit`, which hides their shardings.

    Returns:
        The same values. A basis leaves out a mesh axis that does not divide its rows.

    Examples:
        >>> mesh = jax.make_mesh((1,), ("fsdp",))
        >>> weight = robustlr.LowRank(U=jnp.eye(4, 1), S=jnp.ones((1, 1)), V=jnp.eye(2, 1))
        >>> specs = robustlr.LowRank(U=jax.P("fsdp"), S=jax.P(), V=jax.P())
        >>> weight = jax.device_put(weight, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))
        >>> robustlr.split_bases(weight).V.sharding.spec[0]
        'fsdp'
    """

    def over(basis: jax.Array, like: NamedSharding, names: Axes) -> jax.Array:
        taken: Axes = ()
        for name in dict.fromkeys(names):
            taken += (name,) * divides(like, (*taken, name), basis.shape[-2])
        return place(basis, split(like, *[()] * (basis.ndim - 2), taken))

    def both(w: Any) -> Any:
        if not isinstance(w, Factors) or not (of_u := sharding_of(w.U)) or not (of_v := sharding_of(w.V)):
            return w
        inputs, outputs = axes_of(of_u, w.U.ndim)[-2], axes_of(of_v, w.V.ndim)[-2]
        return dataclasses.replace(w, U=over(w.U, of_u, inputs + outputs), V=over(w.V, of_v, outputs + inputs))

    return jax.tree.map(both, params, is_leaf=lambda node: isinstance(node, Factors))


def placed_as(weight: Factors, kernel: NamedSharding | None) -> Factors:
    """The factors of a kernel that has this sharding."""
    if kernel is None:
        return weight
    U, V = (split(kernel, axes) for axes in side_axes(layout_of(weight), kernel))
    return dataclasses.replace(weight, U=place(weight.U, U), S=place(weight.S, split(kernel)), V=place(weight.V, V))


def stored_factors(params: PyTree) -> dict[str, Factors]:
    """A joined stack is one entry, whose arrays have leading axes."""
    return {path: w for path, w in stored_leaves(params, is_structured).items() if isinstance(w, Factors)}


def factors_in(params: PyTree) -> dict[str, Factors]:
    return by_layer(stored_factors(params))


def cores_of(tree: PyTree) -> PyTree:
    """`tree` with each factorised weight replaced by its core."""
    return jax.tree.map(lambda w: w.S if isinstance(w, Factors) else w, tree, is_leaf=is_structured)


def layout_of(weight: Factors) -> Layout:
    """The weight's layout; factors that were put together by hand are in the standard one."""
    U, S, V = weight.U.shape, weight.S.shape, weight.V.shape
    if len(U) != 2 or len(V) != 2 or S[-2:] != (U[1], V[1]) or (isinstance(weight, LowRank) and len(S) != 2):
        raise ValueError(
            f"{type(weight).__name__} needs U [n_in, c_in], V [n_out, c_out] and a core that ends in "
            f"[c_in, c_out]; got U {U}, S {S} and V {V}. Unreplicate weights that come from pmap."
        )
    return weight._layout or Layout.standard(weight.shape)


def assemble(U: jax.Array, S: jax.Array, V: jax.Array, layout: Layout, dtype: Any) -> Factors:
    """The weight for a parameter of this layout. A model with narrower parameters goes on seeing `dtype`."""
    kind = Tucker if layout.window else LowRank
    return kind(U, S, V, _layout=layout, _dtype=None if dtype == S.dtype else jnp.dtype(dtype).name)


def with_capacity(weight: Factors, capacity: Ranks) -> Factors:
    """Cuts off unused directions or adds some. The kernel is unchanged while its active block fits."""
    return dataclasses.replace(
        weight,
        U=resize_basis(weight.U, capacity[0]),
        S=fit_to(weight.S, (*weight.S.shape[:-2], *capacity)),
        V=resize_basis(weight.V, capacity[1]),
    )


@jax.jit  # Op by op, each new shape would compile a dozen programs.
def active_ranks(weight: Factors) -> jax.Array:
    """The size `[2]` of the core's non-zero leading block. A zero core counts as half its capacity."""
    used = jnp.any(weight.S != 0, axis=range(weight.S.ndim - 2))
    ranks = jnp.stack([jnp.max(side * jnp.arange(1, len(side) + 1)) for side in (used.any(1), used.any(0))])
    ranks = jnp.where(ranks > 0, ranks, (jnp.array(used.shape) + 1) // 2).astype(jnp.int32)
    return jnp.full(2, ranks.max()) if isinstance(weight, LowRank) else ranks


def count_parameters(layout: Layout, rank_in: Any, rank_out: Any) -> Any:
    """The entries of U, S and V at these ranks."""
    return layout.n_in * rank_in + math.prod(layout.window) * rank_in * rank_out + layout.n_out * rank_out


def default_min_rank(layout: Layout) -> int:
    """The smallest rank that RobustDLRT's code allows: 3 for a convolution and 2 for a matrix."""
    return 3 if layout.window else 2
