"""One training step, for every method."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from robustlr._compile import jit
from robustlr._tree import PyTree
from robustlr.data import as_inputs
from robustlr.objectives import Objective, ObjectiveInfo, ObjectiveState
from robustlr.optim import Curvature, batch_adversary
from robustlr.tasks import Classification, Task
from robustlr.training._augment import augment
from robustlr.training._distillation import Distillation
from robustlr.weights import freeze_bases

_CLASSIFICATION = Classification()

Forward = Callable[[PyTree, PyTree, jax.Array, jax.Array], tuple[jax.Array, PyTree]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally:
    """Sums over the steps of an epoch so far. Skipped steps add only to their own counts.

    Attributes:
        penalty: In a run that has one, the sums of its value and of its weight.
    """

    loss: jax.Array
    accuracy: jax.Array
    taken: jax.Array
    skipped: jax.Array
    skipped_in_a_row: jax.Array
    penalty: jax.Array | None = None

    @classmethod
    def empty(cls, *, penalty: bool = False) -> Self:
        loss, accuracy, *counts = (jnp.zeros((), dtype) for dtype in ("float32", "float32", "int32", "int32", "int32"))
        return cls(loss, accuracy, *counts, penalty=jnp.zeros(2, "float32") if penalty else None)  # type: ignore[misc]

    def after(self, info: ObjectiveInfo, scores: jax.Array) -> "Tally":
        accuracy = self.accuracy + scores[1].sum() / jnp.maximum(scores[2].sum(), 1)
        penalty = None if self.penalty is None else self.penalty + jnp.stack([info.penalty, info.weight])
        return Tally(self.loss + info.loss, accuracy, self.taken + 1, self.skipped, 0 * self.skipped, penalty)

    def after_skipping(self) -> Self:
        return dataclasses.replace(self, skipped=self.skipped + 1, skipped_in_a_row=self.skipped_in_a_row + 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    params: PyTree
    model_state: PyTree
    optimizer_state: optax.OptState
    tally: Tally
    objective_state: ObjectiveState | None = None


def make_step(
    forward: Forward,
    optimizer: optax.GradientTransformation,
    task: Task = _CLASSIFICATION,
    *,
    augmentation: str,
    objective: Objective | None = None,
    penalty_fn: Forward | None = None,
    attack_fn: Forward | None = None,
    replays: int = 1,
    rho: float | None = None,
    distillation: Distillation | None = None,
    keep: Callable[[Any], Any] = lambda tree: tree,
) -> Callable[..., TrainState]:
    """Compiles `step(state, key, index, x, y, basis_gradients, refresh=False)`, which consumes `state`.

    With `refresh`, the optimizer gets the curvature. A step whose loss or gradient is not finite changes nothing but
    the tally. The optimizer is a program of its own, so that steps with and without the bases' gradients share it.

    Args:
        forward: `forward(params, model_state, x, key)` gives the outputs and the new model state.
        optimizer: Any Optax transform.
        task: It gives the loss and the scores.
        augmentation: See `augment`.
        objective: By default the task's loss on clean inputs, which has no state.
        penalty_fn, attack_fn: Other modes of `forward`; see `Objective.grad`.
        replays: How many steps in a row get one batch, and so one augmentation.
        rho: That of `optim.batch_adversary`, if the gradient is to be taken there.
        distillation: Its targets take the place of the labels, so an `objective` must have its loss.
        keep: Constrains parts of the state to where they live.
    """
    transform = optax.with_extra_args_support(optimizer)
    standard = Objective("clean", eps=0.0, bounds=None, loss=(distillation or task).loss)

    def measure(
        state: TrainState,  # Without the parameters and the optimizer's state.
        params: PyTree,
        key: jax.Array,
        index: int,
        x: jax.Array,
        y: jax.Array,
        teacher: Distillation | None,  # An argument, so that its weights are not compiled in.
        basis_gradients: bool,
        refresh: bool,
    ) -> tuple[TrainState, PyTree, Curvature | None, jax.Array]:
        augment_key, _ = jax.random.split(jax.random.fold_in(key, index // replays))
        _, model_key = jax.random.split(jax.random.fold_in(key, index))
        x = as_inputs(augment(augment_key, x, augmentation))
        targets = teacher.targets(x, y) if teacher else y
        # An objective takes inputs that it could move. Tokens are none, so they reach the model past it.
        movable = jnp.zeros((len(x), 1)) if task.reads_text else x

        def bound(fn: Forward | None) -> Any:
            if fn is None:
                return None

            def call(params: PyTree, rest: PyTree, moved: jax.Array) -> Any:
                params = params if basis_gradients else freeze_bases(params)
                return fn(params, rest, x if task.reads_text else moved, model_key)

            return call

        def gradient(params: PyTree, curvature: bool) -> tuple[PyTree, ObjectiveState, ObjectiveInfo]:
            return (objective or standard).grad(
                jax.random.fold_in(model_key, 2**31 - 1),
                bound(forward),
                params,
                state.objective_state or standard.init(movable),
                movable,
                targets,
                model_state=state.model_state,
                penalty_fn=bound(penalty_fn),
                attack_fn=bound(attack_fn),
                curvature=curvature,
            )

        grads, objective_state, info = gradient(params, refresh and not rho)
        curvature = info.curvature
        if rho:
            grads, _, moved = gradient(batch_adversary(grads, params, rho=rho), refresh)
            curvature = moved.curvature
        tally = state.tally.after(info, task.score(info.logits, y))
        after = TrainState(None, info.model_state, None, tally, objective_state if objective else None)
        finite = jnp.isfinite(info.loss + info.penalty) & jnp.isfinite(optax.tree.norm(grads))
        after = optax.tree.where(finite, after, dataclasses.replace(state, tally=state.tally.after_skipping()))
        return keep(after), keep(grads), curvature, finite

    def move(
        trained: tuple[PyTree, optax.OptState],
        grads: PyTree,
        curvature: Curvature | None,
        finite: jax.Array,
        basis_gradients: bool,
    ) -> tuple[PyTree, optax.OptState]:
        params, state = trained
        updates, state = transform.update(grads, state, params, basis_gradients=basis_gradients, curvature=curvature)
        return keep(optax.tree.where(finite, (optax.apply_updates(params, updates), state), trained))

    measured = jit(measure, static_argnames=("basis_gradients", "refresh"), donate_argnums=0)
    moved = jit(move, light=True, donate_argnums=0)

    def step(
        state: TrainState,
        key: jax.Array,
        index: int,
        x: jax.Array,
        y: jax.Array,
        basis_gradients: bool,
        refresh: bool = False,
    ) -> TrainState:
        rest = dataclasses.replace(state, params=None, optimizer_state=None)
        rest, *found = measured(rest, state.params, key, index, x, y, distillation, basis_gradients, refresh)
        params, optimizer_state = moved((state.params, state.optimizer_state), *found, basis_gradients)
        return dataclasses.replace(rest, params=params, optimizer_state=optimizer_state)

    return step
