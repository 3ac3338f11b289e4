"""One training step, for every method."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from robustlr._tree import PyTree
from robustlr.data._dataset import as_inputs
from robustlr.training._augment import augment
from robustlr.weights._lowrank import freeze_bases


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally:
    """Sums over the steps of an epoch so far. Skipped steps add nothing to the loss and the accuracy."""

    loss: jax.Array
    accuracy: jax.Array
    taken: jax.Array
    skipped: jax.Array
    skipped_in_a_row: jax.Array

    @classmethod
    def empty(cls) -> Self:
        return cls(*(jnp.zeros((), dtype) for dtype in ("float32", "float32", "int32", "int32", "int32")))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    params: PyTree
    model_state: PyTree
    optimizer_state: optax.OptState
    tally: Tally


def make_step(
    forward: Callable[..., tuple[jax.Array, PyTree]],
    optimizer: optax.GradientTransformation,
    *,
    augmentation: str,
    sharding: jax.sharding.Sharding | None = None,
) -> Callable[..., TrainState]:
    """Compiles `step(state, key, index, x, y, basis_gradients)`, which consumes `state`.

    A step whose loss or gradient is not finite changes nothing but the tally.

    Args:
        forward: `forward(params, model_state, x, key)` gives the logits and the new model state.
        optimizer: Any Optax transform.
        augmentation: See `augment`.
        sharding: Where the state lives.
    """
    transform = optax.with_extra_args_support(optimizer)

    def step(
        state: TrainState, key: jax.Array, index: int, x: jax.Array, y: jax.Array, basis_gradients: bool
    ) -> TrainState:
        augment_key, model_key = jax.random.split(jax.random.fold_in(key, index))
        x = as_inputs(augment(augment_key, x, augmentation))

        def objective(params: PyTree) -> tuple[jax.Array, Any]:
            logits, model_state = forward(
                params if basis_gradients else freeze_bases(params), state.model_state, x, model_key
            )
            loss = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y).mean()
            return loss, (jnp.mean(logits.argmax(-1) == y), model_state)

        (loss, (accuracy, model_state)), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        updates, optimizer_state = transform.update(
            grads, state.optimizer_state, state.params, basis_gradients=basis_gradients
        )
        tally = state.tally
        taken = Tally(tally.loss + loss, tally.accuracy + accuracy, tally.taken + 1, tally.skipped, 0 * tally.skipped)
        skipped = dataclasses.replace(tally, skipped=tally.skipped + 1, skipped_in_a_row=tally.skipped_in_a_row + 1)
        finite = jnp.isfinite(loss) & jnp.isfinite(optax.tree.norm(grads))
        return jax.tree.map(
            lambda new, old: jnp.where(finite, new, old),
            TrainState(optax.apply_updates(state.params, updates), model_state, optimizer_state, taken),
            dataclasses.replace(state, tally=skipped),
        )

    return jax.jit(step, static_argnames="basis_gradients", donate_argnums=0, out_shardings=sharding)
