"""A Llama-style language model in plain JAX, whose layers run under one `scan`, and its training step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import robustlr


@dataclasses.dataclass(frozen=True)
class Decoder:
    """With `rows`, it keeps its activations split that way, and recomputes each layer's for the gradient."""

    width: int
    depth: int
    hidden: int
    heads: int
    vocabulary: int
    tied: bool = True
    dtype: str = "float32"
    rows: jax.NamedSharding | None = None

    def shapes(self) -> Any:
        d, h = self.width, self.hidden
        layer: dict[str, tuple[int, ...]] = dict.fromkeys(("query", "key", "value", "output"), (d, d))
        layer |= {"gate": (d, h), "up": (d, h), "down": (h, d), "attention_norm": (d,), "mlp_norm": (d,)}
        others = {"words": (self.vocabulary, d), "norm": (d,)} | ({} if self.tied else {"head": (d, self.vocabulary)})
        layers = {name: jax.ShapeDtypeStruct((self.depth, *shape), "float32") for name, shape in layer.items()}
        return {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in others.items()} | {"layers": layers}

    def first_params(self, key: jax.Array, rank: int | None) -> Any:
        """Dense, or with every kernel of the layers at `rank`. Either way a kernel's variance is 1 / its inputs."""
        shapes, tokens = self.shapes(), jnp.zeros((1, 2), jnp.int32)
        if rank is not None:
            alone = dataclasses.replace(self, rows=None)
            return robustlr.initialize(key, alone, shapes, tokens, rank=rank, where="layers", scale=1.0)
        keys = iter(jax.random.split(key, len(jax.tree.leaves(shapes))))

        def drawn(path: jax.tree_util.KeyPath, x: Any) -> jax.Array:
            if "norm" in (name := jax.tree_util.keystr(path)):
                return jnp.ones(x.shape)
            return jax.random.normal(next(keys), x.shape) / x.shape[-1 if "words" in name else -2] ** 0.5

        return jax.tree.map_with_path(drawn, shapes)

    def __call__(self, params: Any, tokens: jax.Array) -> jax.Array:
        layer = self._layer if self.rows is None else jax.checkpoint(self._layer, prevent_cse=False)
        x = self._kept(params["words"][tokens].astype(self.dtype))
        x = _normed(jax.lax.scan(layer, x, params["layers"])[0], params["norm"])
        return self._times(x, params["words"].T if self.tied else params["head"]).astype("float32")

    def _layer(self, x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
        h = _normed(x, weights["attention_norm"])
        q, k, v = (self._times(h, weights[n]).reshape(*x.shape[:2], self.heads, -1) for n in ("query", "key", "value"))
        mixed = jax.nn.dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
        x += self._times(mixed.reshape(x.shape), weights["output"])
        h = _normed(x, weights["mlp_norm"])
        gated = jax.nn.silu(self._times(h, weights["gate"])) * self._times(h, weights["up"])
        return x + self._times(gated, weights["down"]), None

    def _times(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return self._kept((x.reshape(-1, x.shape[-1]) @ kernel.astype(self.dtype)).reshape(*x.shape[:-1], -1))

    def _kept(self, x: jax.Array) -> jax.Array:
        return x if self.rows is None else jax.lax.with_sharding_constraint(x, self.rows)


def _normed(x: jax.Array, scale: jax.Array) -> jax.Array:
    return (x * jax.lax.rsqrt(jnp.mean(jnp.square(x.astype("float32")), -1, keepdims=True) + 1e-6) * scale).astype(
        x.dtype
    )


def _rotated(x: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -np.linspace(0, 1, first.shape[-1], endpoint=False)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def losses(model: Decoder, params: Any, tokens: jax.Array) -> jax.Array:
    """The cross-entropy of each token but the first."""
    logits = robustlr.factored(model)(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])


def optimizer_for(rank: int | None, rate: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    def kernels(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: "norm" not in jax.tree_util.keystr(path), params)

    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.1, mask=kernels))
    return adamw if rank is None else robustlr.optim.dlrt(adamw, tolerance=0.02)


def step_of(model: Decoder, optimizer: optax.GradientTransformationExtraArgs, *, bases: bool) -> Callable[..., Any]:
    """`step((params, state), tokens)`. Without `bases` it takes the fast path, for all but a cycle's first batch."""

    def step(trained: Any, tokens: jax.Array) -> Any:
        params, state = trained
        grads = jax.grad(lambda p: losses(model, p if bases else robustlr.freeze_bases(p), tokens).mean())(params)
        updates, state = optimizer.update(grads, state, params, basis_gradients=bases)
        return optax.apply_updates(params, updates), state

    return step
