"""Each method's training step as a jitted function and the shapes of its arguments. No weight is ever made."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import robustlr
from experiments.harness.trainer import first_state, step_of
from robustlr import federated, models, optim, privacy
from robustlr.models import Transformer, from_nnx, parse_architecture, split
from robustlr.objectives import Objective


class Step(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Classifier:
    """The step of `robustlr train` that does the most: it moves the bases, or with `refresh` takes the curvature."""

    model: str
    rank: int | None = None
    objective: Objective | None = None
    optimizer: Callable[[float], optax.GradientTransformation] = optax.adamw
    refresh: bool = False

    def __call__(self, devices: Sequence[Any]) -> Step:
        shape, (whole, divided) = (8, 8, 3), _placements(devices)
        module = nnx.eval_shape(lambda: models.create(jax.random.key(0), self.model, shape, 10))
        network, inner = from_nnx(module), self.optimizer(1e-3)
        optimizer = optim.dlrt(inner, beta=0.075) if self.rank else inner
        x = jax.ShapeDtypeStruct((32, *shape), jnp.float32)

        def first(key: jax.Array, params: Any, rest: Any, x: jax.Array) -> Any:
            params = robustlr.initialize(key, network.infer, params, rest, x, rank=self.rank) if self.rank else params
            return first_state(params, rest, optimizer, self.objective, x)

        key, index = jax.eval_shape(lambda: (jax.random.key(0), jnp.int32(0)))
        state = jax.eval_shape(first, key, network.params, network.state, x)
        step = step_of(network, optimizer, self.objective, augmentation="flip")
        function = functools.partial(step, basis_gradients=True, refresh=self.refresh)
        y = jax.ShapeDtypeStruct(x.shape[:1], jnp.int32)
        return Step(jax.jit(function, donate_argnums=0), (*whole((state, key, index)), *divided((x, y))))


@dataclasses.dataclass(frozen=True)
class PrivateRound:
    """A round of FedSVD on a RoBERTa of these sizes: a client on each device, and then the server's step."""

    width: int = 32
    depth: int = 1
    vocabulary: int = 100
    tokens: int = 8
    rows: int = 256
    microbatch: int = 4

    def __call__(self, devices: Sequence[Any]) -> Step:
        sizes = {"hidden_size": self.width, "intermediate_size": 4 * self.width, "num_hidden_layers": self.depth}
        sizes |= {"num_attention_heads": max(self.width // 64, 1), "max_position_embeddings": 514}
        architecture = parse_architecture("roberta", sizes | {"vocab_size": self.vocabulary, "type_vocab_size": 1})
        graphdef, dense, _ = split(nnx.eval_shape(lambda: Transformer(architecture, "stock", 2, rngs=nnx.Rngs(0))))
        apply = robustlr.factored(lambda params, tokens: nnx.merge(graphdef, params, copy=True)(tokens))
        federation, (whole, divided) = federated.Federation("fedsvd"), _placements(devices)

        def first(key: jax.Array, dense: Any) -> Any:
            tokens = dict.fromkeys(("ids", "mask"), jnp.ones((1, self.tokens), jnp.int32))
            return federation.init(robustlr.adapt(key, apply, dense, tokens, rank=8, where="query|value"))

        def loss(params: Any, example: Any, key: jax.Array) -> jax.Array:
            logits = apply(params, {name: example[name][None] for name in ("ids", "mask")})
            return optax.softmax_cross_entropy_with_integer_labels(logits[0], example["y"])

        def one_round(key: jax.Array, params: Any, message: federated.Message, rows: Any) -> Any:
            def client(key: jax.Array, rows: Any) -> Any:
                terms: dict[str, Any] = {"sample_rate": 128 / self.rows, "clip": 2.0, "noise_multiplier": 1.0}
                gradient = functools.partial(privacy.gradient, data=rows, microbatch=self.microbatch, **terms)
                return federation.client_step(key, params, message, loss, gradient, optax.sgd(0.5), steps=10)[0]

            updates = jax.vmap(client)(jax.random.split(key, len(devices)), rows)
            return federation.server_step(key, params, message, updates).arrays

        key = jax.eval_shape(jax.random.key, 0)
        rows = dict.fromkeys(("ids", "mask"), jax.ShapeDtypeStruct((len(devices), self.rows, self.tokens), jnp.int32))
        rows["y"] = jax.ShapeDtypeStruct((len(devices), self.rows), jnp.int32)
        return Step(jax.jit(one_round), (*whole((key, *jax.eval_shape(first, key, dense))), divided(rows)))


def _placements(devices: Sequence[Any]) -> list[Callable[[Any], Any]]:
    """Two functions that put shapes on the devices: whole on each, and divided along the first axis."""

    def place(spec: PartitionSpec, shapes: Any) -> Any:
        sharding = NamedSharding(Mesh(np.array(devices), ("data",)), spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)

    return [functools.partial(place, spec) for spec in (PartitionSpec(), PartitionSpec("data"))]


Builder = Callable[[Sequence[Any]], Step]

METHODS: dict[str, Builder] = {
    "RobustDLRT": Classifier("convnet", rank=4),
    "RobustDLRT, N-FGSM and ELLE-A": Classifier(
        "convnet", rank=4, objective=Objective("n-fgsm", eps=0.1, penalty="elle-a")
    ),
    "GTSONO": Classifier("ode-mlp", optimizer=optim.gtsono, refresh=True),
    "FedSVD": PrivateRound(),
}
