"""One entry to the fixed-step and the adaptive solvers."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._checks import check_choice, check_integer, check_number, draws_noise
from robustlr._tree import PyTree
from robustlr.ode import _adaptive, _fixed
from robustlr.ode._fixed import Field
from robustlr.weights import factored

SOLVERS = (*_fixed.TABLEAUX, *_adaptive.SOLVERS)
DEFAULT_STEPS, DEFAULT_TOLERANCE, DEFAULT_MAX_STEPS = 2, 1e-3, 64

# What Flax raises when a layer writes to its statistics or draws from a random stream.
_MUTATIONS = "TraceContextError", "ModifyScopeVariableError", "ScopeCollectionNotFound", "InvalidRngError"
_IMPURE = (
    "The ODE's field changes state or draws noise, as BatchNorm and dropout do in training. A solver calls it many "
    "times and needs the same function each time. Use GroupNorm or LayerNorm, and draw noise outside the field. "
    "A Linen layer that has yet to create its variables changes state too: call it once before the solve."
)


def solve(
    field: Field,
    x: PyTree,
    *,
    solver: Any = "rk4",
    steps: int | None = None,
    tolerance: float | jax.Array | None = None,
    max_steps: int | None = None,
    span: tuple[Any, Any] = (0.0, 1.0),
) -> PyTree:
    """The state at the end of `span`, for dx/dt = field(t, x) and the state `x` at its start.

    Gradients are those of the solver's own steps, in `x` and in whatever `field` closes over. An adaptive solver
    has only first derivatives, in reverse mode.

    Args:
        field: A pure function of a scalar time and a state, which gives a slope of the state's shape.
        x: An array or a pytree of floats.
        solver: `"euler"`, `"midpoint"` or `"rk4"`, of orders 1, 2 and 4, take even steps. `"bosh3"`, `"dopri5"`,
            `"tsit5"`, `"dopri8"` or any adaptive solver of diffrax chooses its steps, for the whole of `x` at once.
        steps: The number of even steps; 2 by default.
        tolerance: An adaptive solver's relative and absolute tolerance; 0.001 by default.
        max_steps: The most steps that an adaptive solver tries, 64 by default. Needing more is an error at run time
            or, where JAX has several devices, gives NaN and a warning.
        span: The first and the last time.

    Returns:
        The final state, in the structure and the shapes of `x`.

    Examples:
        >>> round(float(robustlr.ode.solve(lambda t, x: -x, 1.0, steps=8)), 4)  # exp(-1)
        0.3679
    """
    check_solver(solver, steps=steps, tolerance=tolerance, max_steps=max_steps)
    if not isinstance(span, tuple | list) or len(span) != 2:
        raise TypeError(f"span must be a pair of times, such as (0, 1); got {span!r}.")
    for time in span:
        check_number("span", time, low=-math.inf)
    x = jax.tree.map(jnp.asarray, x)
    if not (leaves := jax.tree.leaves(x)) or not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves):
        raise TypeError(f"x must hold floats, got {[leaf.dtype.name for leaf in leaves]}.")
    start, end = (jnp.asarray(time, jnp.result_type(jnp.float32, *leaves)) for time in span)
    # On a CPU, the gradient of XLA's convolution is many times slower inside a loop.
    rewritten = factored(lambda _, t, x: _slope(field, t, x), convolutions="patches")

    def checked(t: jax.Array, x: PyTree) -> PyTree:
        return rewritten(None, t, x)

    try:
        if draws_noise(lambda t, x: _slope(field, t, x), start, x):
            raise ValueError(_IMPURE)
        if is_fixed(solver):
            return _fixed.integrate(checked, start, end, x, _fixed.TABLEAUX[solver], steps or DEFAULT_STEPS)
        tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
        return _adaptive.integrate(checked, start, end, x, solver, tolerance, max_steps or DEFAULT_MAX_STEPS)
    except jax.errors.UnexpectedTracerError as error:
        raise ValueError(_IMPURE) from error


def is_fixed(solver: Any) -> bool:
    return isinstance(solver, str) and solver in _fixed.TABLEAUX


def check_solver(solver: Any = "rk4", *, steps: Any = None, tolerance: Any = None, max_steps: Any = None) -> None:
    if isinstance(solver, str):
        check_choice("solver", solver, SOLVERS)
    if is_fixed(solver) and (tolerance is not None or max_steps is not None):
        raise ValueError(f"The solver {solver} takes a number of steps. A tolerance and a limit are for dopri5, say.")
    if not is_fixed(solver) and steps is not None:
        raise ValueError("An adaptive solver chooses its own steps. Give it a tolerance, or take the solver rk4.")
    for name, count in (("steps", steps), ("max_steps", max_steps)):
        if count is not None:
            check_integer(name, count)
    if tolerance is not None:
        check_number("tolerance", tolerance, positive=True)


def _slope(field: Field, t: jax.Array, x: PyTree) -> PyTree:
    try:
        slope = field(t, x)
    except Exception as error:
        if type(error).__name__ not in _MUTATIONS:
            raise
        raise ValueError(_IMPURE) from error
    if (found := jax.tree.map(jnp.shape, slope)) != (expected := jax.tree.map(jnp.shape, x)):
        raise ValueError(f"field(t, x) must give a slope of the shape of x, {expected}; got {found}.")
    return jax.tree.map(lambda slope, x: jnp.asarray(slope, x.dtype), slope, x)
