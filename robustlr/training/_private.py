"""What `train --epsilon` does differently: its data and its step."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robustlr import data, privacy
from robustlr._tree import PyTree
from robustlr.data import _assemble, _load
from robustlr.data._dataset import as_inputs, fingerprint, public_view
from robustlr.data._source import READING, Reading, Shard
from robustlr.data._stream import select
from robustlr.training._augment import augment
from robustlr.training._devices import Devices
from robustlr.training._public_rows import PublicSplit, check_classes_are_public, check_declared
from robustlr.training._step import Forward, TrainState
from robustlr.training._upgrade import is_earlier
from robustlr.weights._lowrank import freeze_bases


def load_data(source: str, config: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> data.Dataset:
    """A run's data, prepared as its `stored` run.json says if it has one.

    Under a budget, no row is held out unless it has been declared public, and only those decide how rows are read.
    """
    facts = stored["data"] if stored else {}
    reading = Reading(**{name: config.get(name) for name in READING}, stored=facts.get("preprocessing"))
    divide = functools.partial(_assemble.divided, source, seed=config["seed"], stored_classes=facts.get("classes", ()))
    if config.get("epsilon") is None or source == "digits":
        return divide(_load.read(source, reading), config["validation"])
    may_split = bool(config["public_split"])
    public = PublicSplit(source, config["seed"], may_split, config["validation"], by_name=not is_earlier(stored))
    shards = _load.read(source, dataclasses.replace(reading, public=public))
    _assemble.check_train_is_named(shards)
    if not stored:
        held_out = (shard.told_by for shard in shards if shard.told_by and shard.part != "train")
        check_declared(held_out, config.get("public_parts"))
    dataset = divide(_cut(shards, public), 0, private=True)
    if not _assemble.lists_classes(shards):
        held = {*dataset.validation.y.tolist(), *dataset.test.y.tolist()}
        check_classes_are_public(dataset.classes, (dataset.classes[label] for label in held))
    if dataset.streams:
        raise ValueError(
            "--epsilon draws each batch from all rows in memory. Give --no-stream, or a lower --image-size."
        )
    return dataset


def _cut(shards: list[Shard], public: PublicSplit) -> list[Shard]:
    """The shards, cut so that each lies within one of the final parts."""
    told = [shard.part for shard in shards for _ in range(len(shard.y))]
    names = None if shards[0].names is None else [name for shard in shards for name in shard.names or ()]
    parts = np.split(public.parts(told, names), np.cumsum([len(shard.y) for shard in shards])[:-1])
    return [
        shard._replace(part=part, x=select(shard.x, own == part), y=shard.y[own == part], names=None)
        for shard, own in zip(shards, parts, strict=True)
        for part in np.unique(own).tolist()
    ]


def row_digests(split: data.Split) -> Iterator[bytes]:
    return (hashlib.sha256(x.tobytes() + y.tobytes()).digest() for x, y in zip(split.x, split.y, strict=True))


def data_digest(dataset: data.Dataset, config: Mapping[str, Any]) -> str:
    """Under a budget it leaves out the training rows, as their digest would confirm a guess at any one of them."""
    if config.get("epsilon") is None:
        return fingerprint(dataset)
    return f"{fingerprint(public_view(dataset))}+{len(dataset.train)}"


def make_private_step(
    forward: Forward,
    optimizer: optax.GradientTransformation,
    config: Any,
    account: privacy.Account,
    devices: Devices,
) -> Callable[..., TrainState]:
    """As `make_step`, but `x` and `y` are all training rows, and `key` is secret.

    `forward` must be in inference mode, so that BatchNorm neither mixes examples nor records them.
    """
    transform = optax.with_extra_args_support(optimizer)
    gradient = functools.partial(
        privacy.gradient,
        sample_rate=account.sample_rate,
        clip=config.clip,
        noise_multiplier=account.noise_multiplier,
        microbatch=devices.count * -(-(config.microbatch or 16 * devices.count) // devices.count),
        sharding=devices.divided,
    )

    def step(
        state: TrainState, key: jax.Array, index: int, x: jax.Array, y: jax.Array, basis_gradients: bool
    ) -> TrainState:
        def loss(params: PyTree, example: tuple[jax.Array, jax.Array], key: jax.Array) -> jax.Array:
            inputs = as_inputs(augment(key, example[0][None], config.augment))
            logits, _ = forward(params if basis_gradients else freeze_bases(params), state.model_state, inputs, key)
            return optax.softmax_cross_entropy_with_integer_labels(logits[0].astype(jnp.float32), example[1])

        grads, info = gradient(jax.random.fold_in(key, index), loss, state.params, (x, y))
        updates, optimizer_state = transform.update(
            optax.tree.cast_like(grads, state.params),
            state.optimizer_state,
            state.params,
            basis_gradients=basis_gradients,
        )
        tally = dataclasses.replace(state.tally, taken=state.tally.taken + 1)
        if config.unsafe_diagnostics:  # The tally is checkpointed.
            tally = dataclasses.replace(tally, loss=tally.loss + info.loss / config.batch_size)
        return TrainState(optax.apply_updates(state.params, updates), state.model_state, optimizer_state, tally)

    return jax.jit(step, static_argnames="basis_gradients", donate_argnums=0, out_shardings=devices.replicated)
