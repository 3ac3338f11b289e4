"""robustlr's side: the trainer's step, with every matrix and table factorised at the largest rank that fits."""

import bisect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import robustlr
from experiments.harness.trainer import KEY, timed_steps
from experiments.harness.workloads import CYCLE, Timed
from experiments.speed.text.steps import Texts
from robustlr.models import Network, Transformer, parse_architecture, split


def prepare(case: str, work: Texts, x: np.ndarray, y: np.ndarray) -> Timed:
    architecture = parse_architecture("bert", work.config)
    graphdef, shapes, _ = split(nnx.eval_shape(lambda: Transformer(architecture, "stock", 2, rngs=nnx.Rngs(0))))

    def call(params: Any, ids: Any, key: Any = None) -> Any:
        return nnx.merge(graphdef, params, copy=True)({"ids": ids.astype(int), "mask": jnp.ones_like(ids)}, key)

    network = Network(
        shapes,
        {},
        train=lambda params, state, ids, key: (call(params, ids, key), state),
        steady=lambda params, state, ids, key: (call(params, ids), state),
        infer=lambda params, state, ids: call(params, ids),
    )
    ids, dense = x.astype(np.float32), sum(leaf.size for leaf in jax.tree.leaves(shapes))  # The step takes floats.
    listed = [layer for layer in robustlr.layers(call, shapes, ids[:1]) if min(layer.n_in, layer.n_out) > 2]

    def size(rank: int) -> int:
        return dense + sum(rank * (each.n_in + each.n_out + rank) - each.dense_parameters for each in listed)

    rank = bisect.bisect(range(1, work.width), dense / 10, key=size)
    paths = {layer.path for layer in listed}
    params = robustlr.initialize(KEY, call, shapes, ids[:1], rank=rank, where=lambda layer: layer.path in paths)
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    optimizer = robustlr.optim.dlrt(inner, beta=0.075, coefficient_steps=CYCLE - 1, align=False)
    return timed_steps(network, params, optimizer, (ids, y.astype(np.int32)))
