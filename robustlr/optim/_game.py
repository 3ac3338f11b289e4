"""The game between weights u and an adversary v that adds to them."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import optax

from robustlr._checks import Scalar, check_number, is_concrete
from robustlr.optim._chain_check import check_applied_whole


@dataclasses.dataclass(frozen=True)
class Game:
    """min over u, max over v of loss(u + v) + r_u |u|^2 / 2 - r_v |v|^2 / 2, with each player's damping."""

    r_u: Scalar = 1e-3
    r_v: Scalar = 1e-2
    eps_u: Scalar = 0.044
    eps_v: Scalar = 0.44

    def __post_init__(self) -> None:
        check_regularization(self.r_u, self.r_v, may_vanish=True)
        check_number("eps_u", self.eps_u)
        check_number("eps_v", self.eps_v)
        if is_concrete(self.a, self.b) and not self.b > self.a > 0:
            raise ValueError(
                f"The game needs r_v + eps_v > r_u + eps_u > 0, got {self.b:g} and {self.a:g}. Otherwise the adversary "
                "outruns the weights, and the loss rises. Raise eps_v."
            )

    @property
    def a(self) -> Scalar:
        return self.r_u + self.eps_u

    @property
    def b(self) -> Scalar:
        return self.r_v + self.eps_v

    def newton_step(self, S: jax.Array, G: jax.Array, u: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        """du + dv, and dv, for the Hessian [[S + a, S], [S, S - b]] in each entry.

        This form avoids dividing by S - b, which may be 0, and adding the players' large and opposite steps.
        """
        a, b, g_u, g_v = self.a, self.b, G + self.r_u * u, G - self.r_v * v
        determinant = a * b + (b - a) * S
        return (a * g_v - b * g_u) / determinant, (a * g_v - S * (self.r_u * u + self.r_v * v)) / determinant


def check_regularization(r_u: Scalar, r_v: Scalar, *, may_vanish: bool = False) -> None:
    check_number("r_u", r_u)
    check_number("r_v", r_v)
    if is_concrete(r_u, r_v) and r_v <= r_u and not (may_vanish and r_u == 0):
        raise ValueError(f"r_v must be above r_u, or the game rewards large weights; got {r_v:g} and {r_u:g}.")


def check_players_in_step(name: str, opposed: Collection[str]) -> None:
    """Refuses a later transform that changes the update of w = u + v, because v has already moved in the state."""
    check_applied_whole(
        name,
        opposed,
        because="The adversary in its state would no longer match the parameters.",
        remedy="Put clipping before it, and give a schedule as its learning_rate.",
    )


def check_rate(learning_rate: optax.ScalarOrSchedule) -> None:
    if not callable(learning_rate):
        check_number("learning_rate", learning_rate)


def rate_at(learning_rate: optax.ScalarOrSchedule, count: jax.Array) -> Any:
    return learning_rate(count) if callable(learning_rate) else learning_rate
