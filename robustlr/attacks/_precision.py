"""The precision of attacks and their verdicts."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")


def full_precision(fn: Callable[P, T]) -> Callable[P, T]:
    """Runs `fn` at the highest matmul precision, unless the user has set one.

    By default a TPU rounds the inputs of a product to bfloat16, whose spacing near 1 is a whole grey level. That
    hides small steps from the model and blurs its gradients, so an attack would look weaker than it is.
    """

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
            return fn(*args, **kwargs)

    return wrapped
