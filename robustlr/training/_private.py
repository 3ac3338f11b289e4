"""What `train --epsilon` does differently: its step."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import optax

from robustlr import privacy
from robustlr._compile import jit
from robustlr._tree import PyTree
from robustlr.data import (
    as_inputs,
)
from robustlr.options import PrivacyOptions
from robustlr.runtime import Devices
from robustlr.tasks import Task
from robustlr.training._augment import augment
from robustlr.training._step import Forward, TrainState
from robustlr.weights import freeze_bases


def make_private_step(
    forward: Forward,
    optimizer: optax.GradientTransformation,
    task: Task,
    options: PrivacyOptions,
    account: privacy.Account,
    devices: Devices,
    *,
    clip: float,
    batch_size: int,
    augmentation: str,
) -> Callable[..., TrainState]:
    """As `make_step`, but with all training rows and their people in place of `x` and `y`, and a secret `key`.

    `forward` must be in inference mode, so that BatchNorm neither mixes examples nor records them.
    """
    transform = optax.with_extra_args_support(optimizer)
    gradient = functools.partial(
        privacy.gradient,
        sample_rate=account.sample_rate,
        clip=clip,
        noise_multiplier=account.noise_multiplier,
        microbatch=devices.count * -(-(options.microbatch or 16 * devices.count) // devices.count),
        sharding=devices.divided,
    )

    def step(
        state: TrainState, key: jax.Array, index: int, rows: PyTree, people: jax.Array | None, basis_gradients: bool
    ) -> TrainState:
        def loss(params: PyTree, example: tuple[jax.Array, jax.Array], key: jax.Array) -> jax.Array:
            inputs = as_inputs(augment(key, example[0][None], augmentation))
            outputs, _ = forward(params if basis_gradients else freeze_bases(params), state.model_state, inputs, key)
            return task.loss(outputs, example[1][None])[0]

        grads, info = gradient(jax.random.fold_in(key, index), loss, state.params, rows, people=people)
        updates, optimizer_state = transform.update(
            optax.tree.cast_like(grads, state.params),
            state.optimizer_state,
            state.params,
            basis_gradients=basis_gradients,
        )
        tally = dataclasses.replace(state.tally, taken=state.tally.taken + 1)
        if options.unsafe_diagnostics:  # The tally is checkpointed.
            tally = dataclasses.replace(tally, loss=tally.loss + info.loss / batch_size)
        params = optax.apply_updates(state.params, updates)
        return devices.keep(TrainState(params, state.model_state, optimizer_state, tally))

    return jit(step, static_argnames="basis_gradients", donate_argnums=0)
