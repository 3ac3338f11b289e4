"""A frozen kernel with a trainable low-rank addition."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from robustlr._checks import check_number, is_concrete
from robustlr._linalg import precise, widen
from robustlr._sharding import partitioned
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.weights._layout import Layout, Shape
from robustlr.weights._site import Site
from robustlr.weights._structured import Structured, densify, is_structured, kernel_sharding_of, misuse


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoRA(Structured):
    """The kernel W0 + scale B A: a frozen base and a trainable low-rank addition. `dense()` merges them.

    The factors have the paper's and PEFT's shapes, so a Flax kernel gains the transpose of their product. For a
    convolution, d_in is the size of the window times the number of input channels.

    Attributes:
        base: W0, as the model declared it, or its factors. No gradient reaches it.
        A: `[r, d_in]`.
        B: `[d_out, r]`.
        scale: alpha / r.

    Examples:
        >>> weight = robustlr.LoRA(jnp.zeros((2, 1)), A=jnp.array([[3.0, 4.0]]), B=jnp.ones((1, 1)), scale=2.0)
        >>> weight.dense().tolist()
        [[6.0], [8.0]]

    References:
        Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2022.
    """

    base: Any
    A: jax.Array
    B: jax.Array
    _: dataclasses.KW_ONLY
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})
    _layout: Layout | None = dataclasses.field(default=None, repr=False, metadata={"static": True})
    _dropout: tuple[jax.Array, Any] | None = dataclasses.field(default=None, repr=False)  # A key and a rate.

    @property
    def shape(self) -> Shape:
        """The shape of the dense kernel."""
        return self.base.shape

    @precise
    def dense(self) -> jax.Array:
        """The merged kernel, in the shape and type that the model declared."""
        return partitioned(type(self)._merged, self, out=self._sharding())

    def _merged(self) -> jax.Array:
        merged = base_matrix(self) + self.scale * self.B @ self.A
        return as_base(self, merged if (gains := self._gains()) is None else gains[:, None] * merged)

    def _sharding(self) -> NamedSharding | None:
        return kernel_sharding_of(self.base)

    def _gains(self) -> jax.Array | None:
        """The factor that scales each output, or None if there is none. `DoRA` overrides this."""
        return None

    def _apply(self, site: Site, x: jax.Array) -> jax.Array:
        layout, gains, base = adapter_layout(self), self._gains(), jax.lax.stop_gradient(self.base)
        if site.geometry is not None and site.geometry.groups > 1:
            raise misuse(site.path, "is the kernel of a grouped convolution")
        if layout not in (site.layout, site.transposed):
            raise misuse(site.path, "is multiplied along other axes than it was adapted for")
        tied = site.layout != layout
        x = x * gains if tied and gains is not None else x
        y = base._apply(site, x) if is_structured(base) else site.apply(x, site.layout.to_standard(base))
        if self._dropout is not None and not site.lookup:
            key, rate = self._dropout
            x = jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)
        down, up = (self.B, self.A) if tied else (self.A.T.reshape(*layout.window, layout.n_in, -1), self.B.T)
        y += site.mix(self.scale * site.apply(x, down), up)
        return y if tied or gains is None else y * gains


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DoRA(LoRA):
    """`LoRA` with a trained norm for each output: row i of W = W0 + scale B A becomes magnitude_i W_i / |W_i|.

    As in PEFT, no gradient passes through the norms |W_i|.

    Attributes:
        magnitude: The norms, `[d_out]`.

    Examples:
        >>> A, B = jnp.array([[3.0, 4.0]]), jnp.ones((1, 1))
        >>> print(np.array(robustlr.DoRA(jnp.zeros((2, 1)), A, B, magnitude=jnp.ones(1)).dense().T).round(2))
        [[0.6 0.8]]

    References:
        Liu et al., "DoRA: Weight-Decomposed Low-Rank Adaptation", 2024.
    """

    magnitude: jax.Array

    @precise
    def _gains(self) -> jax.Array:
        base, A, B = base_matrix(self), self.A, self.scale * self.B
        squares = jnp.sum(base**2, 1) + jnp.sum(B * (2 * base @ A.T + B @ (A @ A.T)), 1)
        return self.magnitude * jax.lax.stop_gradient(jax.lax.rsqrt(jnp.where(squares > 0, squares, 1)))


def adapter_dropout(key: jax.Array, params: PyTree, rate: float) -> PyTree:
    """Turns dropout on in every adapter, for one training call: y = W0 x + scale B A dropout(x).

    A kernel that the model uses twice drops the same positions both times. A lookup in a table drops nothing.

    Args:
        key: A new random key for each call.
        params: From `adapt`.
        rate: The share of the inputs to drop. The others are divided by 1 - rate.

    Returns:
        Parameters to pass to the `factored` model. Keep the original ones for the optimizer.

    Examples:
        >>> weight = robustlr.LoRA(jnp.ones((1, 1)), A=jnp.ones((1, 1)), B=jnp.ones((1, 1)))
        >>> noisy = robustlr.adapter_dropout(jax.random.key(0), weight, 0.5)
        >>> y = robustlr.factored(lambda w, x: x @ w)(noisy, jnp.ones((64, 1)))
        >>> sorted(set(y.ravel().tolist()))  # The base gives 1, and the adapter 0 or 2.
        [1.0, 3.0]
    """
    check_number("rate", rate, below=1)
    if is_concrete(rate) and not rate:
        return params
    noisy = {
        path: dataclasses.replace(adapter, _dropout=(jax.random.fold_in(key, index), rate))
        for index, (path, adapter) in enumerate(adapters_in(params).items())
    }
    return replace_leaves(params, noisy, is_structured)


def adapters_in(params: PyTree) -> dict[str, LoRA]:
    return {path: w for path, w in named_leaves(params, is_structured).items() if isinstance(w, LoRA)}


def base_matrix(adapter: LoRA) -> jax.Array:
    """W0 as `[d_out, d_in]`, in float32 or wider."""
    kernel = adapter_layout(adapter).to_standard(widen(densify(jax.lax.stop_gradient(adapter.base))))
    return kernel.reshape(-1, kernel.shape[-1]).T


def as_base(adapter: LoRA, matrix: jax.Array) -> jax.Array:
    """A `[d_out, d_in]` matrix in the shape and type that the model declared."""
    return adapter_layout(adapter).from_standard(matrix.T).astype(jax.eval_shape(densify, adapter.base).dtype)


def adapter_layout(adapter: LoRA) -> Layout:
    layout = adapter._layout or Layout.standard(adapter.shape)
    d_in, A, B = math.prod(layout.window) * layout.n_in, adapter.A.shape, adapter.B.shape
    if len(A) != 2 or A[1] != d_in or (layout.n_out, A[0]) != B:
        raise ValueError(
            f"{type(adapter).__name__} needs A [r, {d_in}] and B [{layout.n_out}, r] for a base of shape "
            f"{adapter.shape}; got A {A} and B {B}."
        )
    return layout
