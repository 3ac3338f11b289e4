"""A method of adversarial training and a penalty, as one gradient."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_choice, check_integer, check_trainable, draws_noise
from robustlr._linalg import widen
from robustlr._tree import PyTree
from robustlr.attacks import LOSSES, NORMS, Bounds, Loss, Threat, check_labels, check_logits, check_threat, constant
from robustlr.objectives import _penalties
from robustlr.objectives._consistency import GAT, TRADES, NuAT
from robustlr.objectives._method import Method, Scheduled, Step, at, check_scheduled
from robustlr.objectives._perturbed import FGSM, PGD, AdvMixUp, Clean, Free, HalfBatch
from robustlr.optim import Curvature, curvature_of, empty_sums, on_each_device, tapped
from robustlr.regularizers import Controller, ControllerState, per_example

ApplyFn = Callable[..., Any]

METHODS: dict[str, Method] = {
    "fgsm": FGSM(),
    "rs-fgsm": FGSM(noise=1, step=1.25),
    "n-fgsm": FGSM(noise=2, clip_noise=True, project=False),
    "pgd": PGD(),
    "free": Free(),
    "trades": TRADES(),
    "fast-trades": TRADES(steps=1),
    "gat": GAT(),
    "nuat": NuAT(),
    "advmixup": AdvMixUp(),
    "half-batch": HalfBatch(),
    "clean": Clean(),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ObjectiveState:
    """What an objective carries between steps. Checkpoint it with the optimizer's state.

    Attributes:
        count: The steps so far.
        perturbation: Free training's; otherwise None.
        controller: That of the penalty's weight, if there is a penalty.
    """

    count: jax.Array
    perturbation: jax.Array | None
    controller: ControllerState | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ObjectiveInfo:
    """What a step computed. The gradient is that of `loss + weight * penalty`.

    Attributes:
        loss: The method's own loss.
        penalty: The unweighted penalty; 0 if there is none.
        weight: The penalty's weight in this step; 0 if there is none.
        adversarial: The inputs that were trained on.
        logits: The model's outputs on those inputs.
        model_state: The state after that pass. No other pass moves it.
        curvature: For `optim.snopt` and `optim.gtsono`, if it was asked for.
    """

    loss: jax.Array
    penalty: jax.Array
    weight: jax.Array
    adversarial: jax.Array
    logits: jax.Array
    model_state: PyTree
    curvature: Curvature | None = None


class Objective:
    """Adversarial training for any model and optimizer: `init` gives a state, and `grad` a step's gradient.

    The gradient is that of the method's loss plus weight times the penalty. Any optimizer can apply it.

    Args:
        method: `"fgsm"`, `"rs-fgsm"`, `"n-fgsm"`, `"pgd"`, `"free"`, `"trades"`, `"fast-trades"`, `"gat"`, `"nuat"`,
            `"advmixup"`, `"half-batch"` or `"clean"`; or one of this module's methods with its options.
        eps: The radius in the units of the data, or a schedule of it.
        norm: `"linf"` or `"l2"`.
        bounds: The lowest and highest valid input, which attacks are clipped to; None for no clipping.
        loss: A function of `(logits, y)` with one value for each example. By default the cross-entropy, for
            integer labels. With a loss of your own, the outputs and `y` may be any arrays that it takes; but
            TRADES, GAT and AdvMixUp need a logit for each class, and AdvMixUp integer labels too.
        penalty: `"elle"`, `"gradalign"`, `"llr"` or `"cure"`, with `-a` for ELLE-A's adaptive weight (`"elle-a"`);
            or a function called as `regularizers.elle` is. One that has an argument `adversarial` gets those inputs,
            if there is an attack.
        weight: The penalty's weight (with `-a`, its peak) or a `regularizers.Controller`. By default it is
            relative, 1% of the loss, as fixed weights do not carry over between data sets.
        stride: The penalty is measured on every `stride`-th example, for that much less work and a noisier mean.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> objective = robustlr.objectives.Objective("fgsm", eps=0.3, penalty="elle")
        >>> grads, state, info = objective.grad(key, model, w, objective.init(x), x, y)
        >>> grads.shape, round(float(info.loss), 3)  # The attack reaches the boundary, where the loss is log(2).
        ((2, 2), 0.693)
    """

    def __init__(
        self,
        method: str | Method,
        *,
        eps: Scheduled,
        norm: str = "linf",
        bounds: Bounds = (0.0, 1.0),
        loss: Loss | None = None,
        penalty: str | _penalties.Penalty | None = None,
        weight: Scalar | Controller | None = None,
        stride: int = 1,
    ) -> None:
        if isinstance(method, type):
            raise TypeError(f"method must be a name or an instance, got a class. Write {method.__name__}().")
        if not isinstance(method, Method):
            check_choice("method", method, METHODS)
        check_scheduled("eps", eps)
        check_choice("norm", norm, NORMS)
        if loss is not None and not callable(loss):
            raise TypeError(f"loss must be a function of (logits, y), got {loss!r}.")
        check_integer("stride", stride)
        if penalty is None and (weight is not None or stride != 1):
            name = "stride" if weight is None else "weight"
            raise ValueError(f"{name} is that of a penalty. Pass one, such as penalty='elle', or leave {name} out.")
        self._method = method if isinstance(method, Method) else METHODS[method]
        self._eps, self._norm, self._bounds, self._loss, self._stride = eps, norm, bounds, loss, stride
        self._penalty = None if penalty is None else _penalties.as_penalty(penalty)
        self._controller = None if penalty is None else _penalties.as_controller(penalty, weight)

    def init(self, x: jax.Array) -> ObjectiveState:
        """The first state. `x` is a batch of inputs, which is checked against the bounds and the radius."""
        check_threat(x, self._norm, 0.0 if callable(self._eps) else self._eps, self._bounds)
        controller = self._controller.init() if self._controller else None
        return ObjectiveState(jnp.zeros((), jnp.int32), self._method._first_carried(x), controller)

    def grad(
        self,
        key: jax.Array,
        apply_fn: ApplyFn,
        params: PyTree,
        state: ObjectiveState,
        x: jax.Array,
        y: jax.Array,
        *,
        model_state: PyTree = None,
        penalty_fn: ApplyFn | None = None,
        attack_fn: ApplyFn | None = None,
        axis_name: Hashable | None = None,
        curvature: bool = False,
    ) -> tuple[PyTree, ObjectiveState, ObjectiveInfo]:
        """The gradient in `params` on one batch, the next state, and what the step computed.

        Args:
            key: A new random key for each step.
            apply_fn: The model in training mode: `apply_fn(params, x)` gives the logits or, with a `model_state`,
                `apply_fn(params, model_state, x)` gives the logits and the new state.
            params: What is trained.
            state: From `init`, or from the step before.
            x: Clean inputs `[batch, ...]`.
            y: Their labels.
            model_state: Statistics and random streams. Every pass starts from this one.
            penalty_fn: `apply_fn` without dropout or other noise, for the penalty. Needed if `apply_fn` has any.
            attack_fn: `apply_fn` as the attack is to see it, such as in inference mode.
            axis_name: Under `pmap` or `shard_map`, the axis to average the gradient, the loss and the penalty over.
                Each device then draws its own noise from the key.
            curvature: Whether to collect `optim.Curvature` from the passes of the method's loss. Those of the attack
                and the penalty add nothing. Under `jit` it is static.
        """
        check_trainable(params)
        if not isinstance(state, ObjectiveState) or (state.controller is None) != (self._controller is None):
            raise TypeError(f"state must come from this objective's init, got a {type(state).__name__} that does not.")
        eps = at(self._eps, state.count)
        check_threat(x, self._norm, eps, self._bounds)
        x, y = constant(widen(x)), jnp.asarray(y)
        threat = Threat.around(x, self._norm, jnp.asarray(eps, x.dtype), self._bounds)
        if axis_name is not None:
            key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
        method_key, penalty_key = jax.random.split(key)
        call = functools.partial(self._call, model_state=model_state)

        def average(tree: PyTree) -> PyTree:
            return tree if axis_name is None else jax.lax.pmean(tree, axis_name)

        def total(params: PyTree, sums: Any, carried: jax.Array | None) -> tuple[jax.Array, tuple[Any, ObjectiveInfo]]:
            """One device's own loss."""
            train_fn = (lambda params, *args: tapped(apply_fn)(params, sums, *args)) if curvature else apply_fn
            step = Step(
                method_key,
                state.count,
                threat,
                y,
                carried,
                train=lambda u: call(train_fn, params, u),
                probe=lambda u: call(attack_fn or apply_fn, constant(params), u)[0],
                losses=lambda logits: self._losses(logits, y),
            )
            terms = self._method._terms(step)
            loss, controller = average(terms.loss), state.controller
            penalty = weight = jnp.zeros((), jnp.float32)
            if self._penalty and self._controller:

                def loss_fn(u: jax.Array, y: jax.Array) -> jax.Array:
                    return self._losses(call(penalty_fn or apply_fn, params, u)[0], y)

                _check_deterministic(loss_fn, x, y)
                penalty = _penalties.measure(penalty_key, self._penalty, step, loss_fn, terms.adversarial, self._stride)
                weight, controller = self._controller.update(controller, average(penalty), loss)
            info = ObjectiveInfo(loss, average(penalty), weight, terms.adversarial, terms.logits, terms.model_state)
            return terms.loss + weight * penalty, (controller, info)

        own = on_each_device((params, empty_sums(params) if curvature else None), axis_name)
        (grads, sums, pull), (controller, info) = jax.grad(total, (0, 1, 2), has_aux=True)(*own, state.perturbation)
        if curvature:
            info = dataclasses.replace(info, curvature=curvature_of(sums, len(x), axis_name))
        perturbation = self._method._carry(threat, info.adversarial, pull)
        return average(grads), ObjectiveState(optax.safe_increment(state.count), perturbation, controller), info

    def _call(self, fn: ApplyFn, params: PyTree, u: jax.Array, model_state: PyTree) -> tuple[jax.Array, PyTree]:
        out = (fn(params, u), None) if model_state is None else fn(params, model_state, u)
        if not isinstance(out, tuple | list) or len(out) != 2:
            raise TypeError(f"With a model_state, the model must return (logits, new state); got {type(out).__name__}.")
        if self._loss is None:
            check_logits(out[0], len(u))
        return widen(out[0]), out[1]

    def _losses(self, logits: jax.Array, y: jax.Array) -> jax.Array:
        if self._loss is None:
            check_labels(y, len(logits), logits.shape[1])
        return per_example(self._loss or LOSSES["cross-entropy"], logits, y)


def _check_deterministic(loss_fn: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> None:
    if draws_noise(loss_fn, x, y):
        raise ValueError(
            "The model draws random numbers, as dropout does, and a penalty would count that noise as curvature. "
            "Pass penalty_fn: the same model with its batch statistics, and with dropout off."
        )
