"""What `train --epsilon` does differently: its data and its step."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr import data, privacy
from robustlr._tree import PyTree
from robustlr.data import _assemble, _load
from robustlr.data._dataset import as_inputs, fingerprint, public_view
from robustlr.data._source import READING, Reading
from robustlr.training._augment import augment
from robustlr.training._devices import Devices
from robustlr.training._guarantee import check_classes_are_public, needs_public_rows
from robustlr.training._step import Forward, TrainState
from robustlr.weights._lowrank import freeze_bases


def load_data(source: str, config: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> data.Dataset:
    """A run's data. Under a budget, no row is held out unless it has been declared public."""
    reading = {name: config.get(name) for name in READING}
    if config.get("epsilon") is None:
        return data.load(source, validation=config["validation"], seed=config["seed"], **reading)
    shards, may_split = _load.read(source, Reading(**reading)), config["public_split"] or source == "digits"
    _assemble.check_train_is_named(shards)
    if not {"test", "dev"} & {shard.part for shard in shards}:
        shards = [shard._replace(part="test") if shard.part == "validation" else shard for shard in shards]
        if not may_split and all(shard.part != "test" for shard in shards):
            raise needs_public_rows(source)
    validation = config["validation"] if may_split else 0
    dataset = _assemble.divided(source, shards, validation, config["seed"], stratified=source == "digits")
    if not _assemble.lists_classes(shards):
        held = {*dataset.validation.y.tolist(), *dataset.test.y.tolist()}
        check_classes_are_public(dataset.classes, (dataset.classes[label] for label in held))
    if dataset.streams:
        raise ValueError(
            "--epsilon draws each batch from all rows in memory. Give --no-stream, or a lower --image-size."
        )
    return _with_public_columns(dataset) if "features" in (dataset.preprocessing or {}) else dataset


def _with_public_columns(dataset: data.Dataset) -> data.Dataset:
    """A run records its table's columns, so they must tell nothing that only training rows do."""
    assert dataset.preprocessing
    features = dataset.preprocessing["features"]
    inputs = [(feature["name"], word) for feature in features for word in feature.get("categories", [None])]
    seen = dataset.validation.x.any(0) | dataset.test.x.any(0)
    for (name, word), public in zip(inputs, seen, strict=True):
        if word is not None and not public:
            raise ValueError(
                f"The column {name} has {word!r:.40} in training rows alone, and the run would record that. Merge rare "
                "words into one, or leave the column out with --ignore."
            )
    unmarked = [feature | {"decimal": None} if "decimal" in feature else feature for feature in features]
    return dataclasses.replace(dataset, preprocessing=dataset.preprocessing | {"features": unmarked})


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
