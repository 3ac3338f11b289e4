"""The interface of a method of adversarial training: it takes a `Step` and returns `Terms`."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from robustlr._checks import Scalar, check_number
from robustlr._tree import PyTree
from robustlr.attacks import Threat, finite_part, for_loops

Scheduled = Scalar | Callable[[jax.Array], Any]
Losses = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Step:
    """One batch, and the model at the current parameters.

    Attributes:
        count: The number of the step, for schedules.
        carried: What the method's `carry` gave after the step before.
        train: Gives the logits of a batch and the model's new state. The parameters' gradient flows through it.
        probe: Gives the logits that an attack sees. The parameters are constants in it.
        losses: Gives each example's loss from the logits.
    """

    key: jax.Array
    count: jax.Array
    threat: Threat
    y: jax.Array
    carried: jax.Array | None
    train: Callable[[jax.Array], tuple[jax.Array, PyTree]]
    probe: Callable[[jax.Array], jax.Array]
    losses: Losses

    def gradient(self, losses: Losses, u: jax.Array) -> jax.Array:
        """The attack's gradient of `losses(logits)` at `u`, with zero for what is not finite."""
        return finite_part(jax.grad(lambda u: losses(self.probe(u)).sum())(u))[0]

    def ascend(self, losses: Losses, u: jax.Array, size: Scalar) -> jax.Array:
        """One steepest step of `size` radii, not projected."""
        return u + size * self.threat.eps * self.threat.steepest(self.gradient(losses, u))

    def climb(self, losses: Losses, u: jax.Array, size: Scalar, steps: int) -> jax.Array:
        """Takes `steps` steps of `ascend`, and projects after each."""
        if steps == 1:
            return self.threat.project(self.ascend(losses, u, size))
        looped = dataclasses.replace(self, probe=for_loops(self.probe))
        return jax.lax.fori_loop(0, steps, lambda _, u: looped.climb(losses, u, size, 1), u)

    def noise(self, size: Scalar) -> jax.Array:
        """A uniform point within `size` radii of each example, not clipped."""
        threat = self.threat
        return Threat.around(threat.x, threat.norm, size * threat.eps, None).sample(self.key)

    def trained_on(self, u: jax.Array) -> "Terms":
        logits, model_state = self.train(u)
        return Terms(self.losses(logits).mean(), logits, model_state, u)


class Terms(NamedTuple):
    """A method's loss, with the logits and the model state of its pass on the `adversarial` inputs."""

    loss: jax.Array
    logits: jax.Array
    model_state: PyTree
    adversarial: jax.Array


class Method(abc.ABC):
    @abc.abstractmethod
    def _terms(self, step: Step) -> Terms: ...

    def _first_carried(self, x: jax.Array) -> jax.Array | None:
        return None

    def _carry(self, threat: Threat, adversarial: jax.Array, gradient: Any) -> jax.Array | None:
        """The next step's `carried`. `gradient` is the loss's gradient with respect to this step's `carried`."""
        return None


def check_scheduled(name: str, value: Scheduled) -> None:
    if not callable(value):
        check_number(name, value)


def at(value: Scheduled, count: jax.Array) -> Any:
    return value(count) if callable(value) else value
