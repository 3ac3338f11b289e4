"""Lets the rewriter reach a function that is called from a loop which it cannot follow, such as a library's solver.

The loop is traced inside a `jit` that begins with a note of how to build it again, and with one unused call of the
function. The rewriter replays that call with its handler, and builds a new loop around the result.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import mlir

Body = Callable[..., Sequence[jax.Array]]
Driver = Callable[..., Sequence[jax.Array]]

# With neither operands nor results, it needs no rule for any transformation.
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
    """None for the jaxpr of any other `jit`, and for one that `vmap` or a derivative has changed."""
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
