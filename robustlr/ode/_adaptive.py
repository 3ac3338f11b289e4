"""diffrax's solvers with an error controller. diffrax is imported at the first solve."""

import re
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._checks import on_private_rows
from robustlr._tree import PyTree
from robustlr.ode._fixed import Field
from robustlr.weights import Body, driven

SOLVERS = {"bosh3": "Bosh3", "dopri5": "Dopri5", "tsit5": "Tsit5", "dopri8": "Dopri8"}
_OUT_OF_STEPS = "The ODE solver used all its steps before the end of the span."


def integrate(
    field: Field, start: jax.Array, end: jax.Array, x: PyTree, solver: Any, tolerance: Any, max_steps: int
) -> PyTree:
    import diffrax

    solver = getattr(diffrax, SOLVERS[solver])() if isinstance(solver, str) else solver
    if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        raise TypeError(f"solver must be a name, or an adaptive solver such as diffrax.Tsit5(); got {solver!r}.")
    leaves, structure = jax.tree.flatten(x)

    def body(t: jax.Array, end: jax.Array, tolerance: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(field(t, jax.tree.unflatten(structure, leaves)))

    def driver(body: Body, start: jax.Array, end: jax.Array, tolerance: jax.Array, *leaves: jax.Array) -> Any:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, leaves, _: list(body(jnp.asarray(t, start.dtype), end, tolerance, *leaves))),
            solver,
            start,
            end,
            None,
            list(leaves),
            stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),
            max_steps=max_steps,
            throw=False,
        )
        # A field that is not finite rejects every step. That gives NaN, as with a fixed grid, for the caller to skip.
        finite = jnp.array([jnp.isfinite(slope).all() for slope in body(start, end, tolerance, *leaves)]).all()
        failed = solution.result != diffrax.RESULTS.successful
        message = f"{_OUT_OF_STEPS} Raise max_steps ({max_steps}) or the tolerance, or take a fixed-step solver."
        ends = [path[-1] for path in solution.ys]
        if not on_private_rows.value:
            ends = _complain(ends, failed & finite, message)
        return [leaf + jnp.where(finite & ~failed, 0, jnp.nan).astype(leaf.dtype) for leaf in ends]

    weights = getattr(getattr(solver, "tableau", None), "b_sol", None)
    stages = 2 if weights is None else len(weights)
    ends = driven(driver, body, start, end, jnp.asarray(tolerance, start.dtype), *leaves, repeats=stages)
    return jax.tree.unflatten(structure, ends)


def out_of_steps(error: Exception) -> str | None:
    """The solver's out-of-steps message if `error` holds one, without the traceback that a compiled program adds."""
    found = re.search(f"{_OUT_OF_STEPS}.*", str(error))
    return found[0] if found else None


def _complain(ends: list[jax.Array], failed: jax.Array, message: str) -> list[jax.Array]:
    """Raises at run time if `failed`. With several devices it warns, as an error on one would hang the others."""
    import equinox

    if jax.device_count() == 1:
        return equinox.error_if(ends, failed, message)

    def warn(failed: Any) -> Any:
        if failed.any():
            warnings.warn(f"{message} The result is NaN.", RuntimeWarning, stacklevel=1)
        return failed

    def report() -> jax.Array:
        return jax.pure_callback(warn, jax.ShapeDtypeStruct((), bool), failed, vmap_method="expand_dims")

    warned = jax.lax.cond(failed, report, lambda: failed)
    return [leaf + jnp.where(warned, jnp.nan, 0).astype(leaf.dtype) for leaf in ends]
