"""Neural ODE classifiers."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from robustlr import ode
from robustlr._tree import PyTree
from robustlr.models._blocks import Normalize, scaled
from robustlr.ode import check_solver


class ODEBlock(nnx.Module):
    """Follows dx/dt = field(t, x) from time 0 to 1.

    Args:
        field: A module or a function without BatchNorm, dropout or other state that a call changes.
        solver: A name or a solver of diffrax, as in `ode.solve`. It and the next three are attributes, which may be set
            later.
        steps: The number of steps of a fixed-step solver.
        tolerance: That of an adaptive solver.
        max_steps: The most steps that an adaptive solver tries.

    Examples:
        >>> block = robustlr.models.ODEBlock(lambda t, x: -x, steps=8)
        >>> round(float(block(1.0)), 4)  # exp(-1)
        0.3679
    """

    def __init__(
        self,
        field: Callable[[jax.Array, PyTree], PyTree],
        *,
        solver: Any = "rk4",
        steps: int | None = None,
        tolerance: float | None = None,
        max_steps: int | None = None,
    ) -> None:
        check_solver(solver, steps=steps, tolerance=tolerance, max_steps=max_steps)
        self.field, self.solver = field, nnx.static(solver)
        self.steps, self.tolerance, self.max_steps = steps, tolerance, max_steps

    def __call__(self, x: PyTree) -> PyTree:
        return ode.solve(
            self.field, x, solver=self.solver, steps=self.steps, tolerance=self.tolerance, max_steps=self.max_steps
        )


def set_solver(module: Any, **options: Any) -> None:
    """Gives every `ODEBlock` of a model these options. It keeps its others, unless it gets a new `solver`."""
    nodes = nnx.iter_graph(module) if isinstance(module, nnx.Module) else ()
    if not (blocks := [node for _, node in nodes if isinstance(node, ODEBlock)]):
        raise ValueError("A solver is for a model with a robustlr.models.ODEBlock, such as ode-cnn or ode-mlp.")
    for block in blocks:
        own = {name: getattr(block, name) for name in ("solver", "steps", "tolerance", "max_steps")}
        ODEBlock.__init__(block, block.field, **options if "solver" in options else own | options)


class TimedField(nnx.Module):
    """Two layers with a ReLU between them. Each gets the time as one more channel."""

    def __init__(self, first: nnx.Module, second: nnx.Module) -> None:
        self.first: Any = first
        self.second: Any = second

    def __call__(self, t: jax.Array, x: jax.Array) -> jax.Array:
        def timed(x: jax.Array) -> jax.Array:
            return jnp.concatenate([x, jnp.zeros_like(x[..., :1]) + t.astype(x.dtype)], axis=-1)

        return self.second(timed(nnx.relu(self.first(timed(x)))))


class ODEMLP(nnx.Module):
    """A dense layer to 128 units, an ODE block of dense layers, and a linear head."""

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, *, width: float, rngs: nnx.Rngs) -> None:
        (units,) = scaled((128,), width)
        self.normalize = Normalize(input_shape[-1])
        self.stem = nnx.Linear(math.prod(input_shape), units, rngs=rngs)
        self.block = ODEBlock(TimedField(*(nnx.Linear(units + 1, units, rngs=rngs) for _ in range(2))))
        self.head = nnx.Linear(units, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(nnx.relu(self.block(self.stem(self.normalize(x).reshape(x.shape[0], -1)))))


class ODECNN(nnx.Module):
    """SNOpt's image network: three convolutions to a quarter of the size, an ODE block of two, and a linear head.

    The head reads the mean of all positions, where the authors' reads that of the first 6 x 6.
    """

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, *, width: float, rngs: nnx.Rngs) -> None:
        (channels,) = scaled((64,), width)
        self.normalize = Normalize(input_shape[-1])
        self.stem = nnx.Conv(input_shape[-1], channels, (3, 3), padding=0, use_bias=False, rngs=rngs)
        self.halvings = nnx.List(
            [nnx.Conv(channels, channels, (4, 4), 2, padding=1, use_bias=False, rngs=rngs) for _ in range(2)]
        )
        layers = (nnx.Conv(channels + 1, channels, (3, 3), padding=1, rngs=rngs) for _ in range(2))
        self.block = ODEBlock(TimedField(*layers))
        self.head = nnx.Linear(channels, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(self.normalize(x))
        for layer in self.halvings:
            x = layer(nnx.relu(x))
        return self.head(nnx.relu(self.block(x)).mean(axis=(1, 2)))
