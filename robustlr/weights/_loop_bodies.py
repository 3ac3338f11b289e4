"""Lets the rewriter reach a function that is called from a loop which it cannot follow, such as a library's solver.

`driven` traces the loop inside a `jit` that begins with two extra operations: a marker that records how to build the
loop, and one unused call of the function. The rewriter finds the marker, replays that call with its handler, and builds
a new loop around the result.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import mlir

Body = Callable[..., Sequence[jax.Array]]
Driver = Callable[..., Sequence[jax.Array]]

# The marker. It has no operands and no results, so it needs no rule for `grad` or `vmap`.
_note = core.Primitive("robustlr_note")
_note.multiple_results = True
_note.def_impl(lambda **_: [])
_note.def_abstract_eval(lambda **_: [])
mlir.register_lowering(_note, lambda context, **_: [])


class Driven(NamedTuple):
    """A call of `driven`. Its `body` is a jaxpr of the `constants` and then the `args`."""

    driver: Driver
    repeats: int
    body: Any
    constants: list[Any]
    args: list[Any]


def driven(driver: Driver, body: Body, *args: jax.Array, repeats: int) -> list[jax.Array]:
    """`driver(body, *args)`, where the driver calls `body` about `repeats` times, on arrays like `args`."""
    closed = jax.make_jaxpr(body)(*args)
    traced, results = jax.jit(core.jaxpr_as_fun(closed)), tuple(aval.shape for aval in closed.out_avals)

    @jax.jit
    def robustlr_driven(*args: jax.Array) -> list[jax.Array]:
        _note.bind(driver=driver, repeats=repeats, count=len(args), results=results)
        traced(*args)
        return list(driver(traced, *args))

    return robustlr_driven(*args)


def read_driven(jaxpr: Any, operands: Sequence[Any]) -> Driven | None:
    """Reads a call of `driven` from its jaxpr. Gives None for any other `jit`, or if a transformation changed it."""
    jaxpr, consts = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
    if len(jaxpr.eqns) < 2 or jaxpr.eqns[0].primitive is not _note or jaxpr.eqns[1].primitive.name != "jit":
        return None
    note, call = jaxpr.eqns[0].params, jaxpr.eqns[1]
    if tuple(var.aval.shape for var in call.outvars) != note["results"]:
        return None
    count = note["count"]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))
    given = [var.val if isinstance(var, core.Literal) else values[var] for var in call.invars]
    return Driven(note["driver"], note["repeats"], call.params["jaxpr"], given[:-count], given[-count:])
