"""Traces a function of parameters, and replays it with a handler at each product, convolution and lookup."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from robustlr._linalg import widen
from robustlr._sharding import gathered, partitioned
from robustlr._tree import PyTree, path_name
from robustlr.weights._convolution import CHOICE_NAME
from robustlr.weights._followed import Followed, as_result, bind, follow, rearrange, scanned_axis, stand_in, value_of
from robustlr.weights._layout import View
from robustlr.weights._loop_bodies import Driven, driven, read_driven
from robustlr.weights._scans import scan_counts, written_out
from robustlr.weights._site import Site, Use, convolution_use, lookup_use, product_use
from robustlr.weights._structured import Stacked, is_structured, misuse, slice_path, stands_in

Handler = Callable[[Site, jax.Array, Any], jax.Array | None]

SLICED = "slicing"  # What `on_other_use` is told when a scan or a batched product takes an array's slices.

_LINEAR = {"dot_general", "conv_general_dilated", "gather"}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
_REMAT = {"remat2", "remat", "checkpoint"}


def intercept(
    fn: Callable[..., Any],
    handler: Handler,
    *,
    on_other_use: Callable[[str, str], None] = lambda path, primitive: None,
    keep_remat: bool = True,
    unroll: Collection[str] = (),
    on_mesh: Literal["partitioned", "gathered", "typed"] = "partitioned",
) -> Callable[..., Any]:
    """Wraps `fn(params, *args, **kwargs)` so that `handler(site, x, weight)` computes its linear layers.

    `fn` sees every structured weight as a dense array. Parameters are followed through casts, transposes,
    reshapes, scalar factors, `stop_gradient`, `jit`, `remat`, `while_loop`, the constants and slices of a `scan`, the
    experts of a batched product and the field of `ode.solve`.
    Any other use of a structured weight raises.

    Args:
        fn: A pure function.
        handler: Gets the input as `[..., n_in]` and the weight as it is stored in `params`. It returns the
            output as `[..., n_out]`, or None to leave the operation as it was.
        on_other_use: Told the path and the primitive when a plain parameter is used in any other way.
        keep_remat: False dissolves `remat` blocks, so that a handler may keep values from inside them.
        unroll: Paths of plain parameters. A scan or a batched product that takes one is unrolled, so that a handler
            may keep its values. The slices of such a parameter have the paths `PATH/0`, `PATH/1` and so on.
        on_mesh: How a handler sees an Explicit mesh. `"partitioned"` makes its axes Auto, and the handler must then
            use no arrays but its arguments. `"gathered"` gives it those whole, and `"typed"` as they are.
    """

    @functools.wraps(fn, updated=())
    def wrapped(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        pairs, treedef = jax.tree.flatten_with_path(params, is_leaf=stands_in)
        leaves = [follow(path_name(path), leaf) for path, leaf in pairs]
        followed = [leaf for leaf in leaves if isinstance(leaf, Followed)]

        def call(*arrays: jax.Array) -> Any:
            traced = iter(arrays)
            dense = [next(traced) if isinstance(leaf, Followed) else leaf for leaf in leaves]
            return fn(jax.tree.unflatten(treedef, dense), *args, **kwargs)

        closed, shapes = jax.make_jaxpr(call, return_shape=True)(*(stand_in(f.weight) for f in followed))
        replay = _Replay(handler, on_other_use, keep_remat, unroll, on_mesh)
        return jax.tree.unflatten(jax.tree.structure(shapes), map(as_result, replay.run(closed, followed)))

    return wrapped


def _convolves(eqn: core.JaxprEqn) -> bool:
    inner = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return eqn.primitive.name == "conv_general_dilated" or any(map(_convolves, inner))


@dataclasses.dataclass(frozen=True)
class _Replay:
    handler: Handler
    on_other_use: Callable[[str, str], None]
    keep_remat: bool
    unroll: Collection[str]
    on_mesh: str
    repeats: int = 1
    in_while: bool = False
    undoing: bool = False  # True inside a `robustlr_convolution` that an earlier rewrite put in.

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr, consts = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, core.Literal) else env[var]

        for eqn in jaxpr.eqns:
            operands = [read(var) for var in eqn.invars]
            results = None
            if any(isinstance(x, Followed) for x in operands) or _convolves(eqn):
                results = self._rewrite(eqn, operands)
            if results is None:
                results = bind(eqn, [self._release(x, eqn) for x in operands])
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _release(self, x: Any, eqn: core.JaxprEqn) -> Any:
        """Stops following `x`, because `eqn` needs it as an array."""
        if isinstance(x, Followed):
            if x.value is None:
                raise misuse(x.path, f"is used by `{eqn.primitive.name}`")
            self.on_other_use(x.path, eqn.primitive.name)
        return value_of(x)

    def _rewrite(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
        name = eqn.primitive.name
        if name in _LINEAR:
            results = self._on_mesh(eqn, operands)
            return bind(eqn, list(map(value_of, operands))) if results == [] else results
        if name == "jit" and (call := read_driven(eqn.params["jaxpr"], operands)):
            return self._drive(eqn, call)
        if name in _CALLS:
            undoing = self.undoing or eqn.params.get("name") == CHOICE_NAME
            return dataclasses.replace(self, undoing=undoing).run(eqn.params[_CALLS[name]], operands)
        if name == "cond" and self.undoing:
            return self.run(eqn.params["branches"][-1], operands[1:])  # The default: XLA's own convolution.
        if name in _REMAT:
            return self._remat(eqn, operands)
        if name == "scan":
            return self._scan(eqn, operands)
        if name == "while":
            return self._while(eqn, operands)
        if name in ("mul", "div"):
            return self._scale(eqn, operands)
        if len(operands) == 1 and isinstance(operands[0], Followed):
            return rearrange(eqn, operands[0])
        return None

    def _on_mesh(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
        """`_linear`, with the sharding that the model's own operation has."""
        out = eqn.outvars[0].aval.sharding  # type: ignore[attr-defined]
        if self.on_mesh == "typed":
            return self._linear(eqn, operands)
        run = gathered if self.on_mesh == "gathered" else partitioned
        return run(functools.partial(self._linear, eqn), operands, out=out)

    def _linear(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
        """The handler's result. It is empty if the handler leaves the operation as it was, and None without a site."""
        if eqn.primitive.name == "dot_general":
            return self._product(eqn, operands)
        if eqn.primitive.name == "conv_general_dilated":
            return self._convolution(eqn, operands)
        if not isinstance(table := operands[0], Followed):
            return None
        use = lookup_use(eqn, jnp.asarray(operands[1]), table.view, path=table.path, repeats=self.repeats)
        return self._handle(eqn, use, table)

    def _product(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
        left, right = operands
        left_is_kernel = isinstance(left, Followed) and (left.value is None or not isinstance(right, Followed))
        side = 0 if left_is_kernel else 1
        kernel, x = operands[side], jnp.asarray(self._release(operands[1 - side], eqn))
        contracted, batched = eqn.params["dimension_numbers"]
        if batched[side]:
            return kernel.scaled(self._experts(eqn, operands, x, side)) if len(batched[side]) == 1 else None
        use = product_use(eqn, x, kernel.view, contracted, side=side, path=kernel.path, repeats=self.repeats)
        return self._handle(eqn, use, kernel)

    def _experts(self, eqn: core.JaxprEqn, operands: list[Any], x: jax.Array, side: int) -> list[Any] | None:
        """A product for each slice of a parameter, each with an input of its own."""
        stack, (contracted, batched) = operands[side], eqn.params["dimension_numbers"]
        if not contracted[side] or (found := stack.slices(batched[side][0])) is None:
            return None
        view, slicing = found[1], (*stack.slicing, found[0])
        contracted = [[a - (a > axis) for a in axes] for axes, (axis,) in zip(contracted, batched, strict=True)]
        self.on_other_use(stack.path, SLICED)

        def expert(x: jax.Array, weight: Any, path: str, repeats: int) -> jax.Array | None:
            use = product_use(eqn, x, view, contracted, side=side, path=path, repeats=repeats)
            if use is None or isinstance(weight, Stacked) or (y := self._handled(use, weight, slicing)) is None:
                return None
            return use.restore(y)

        x, weights = jnp.moveaxis(x, batched[1 - side][0], 0), stack.operand()
        weights = weights._scanned() if stack.value is None else jnp.moveaxis(weights, slicing[-1], 0)
        if self._unrolls(stack.path):
            slices = (jax.tree.map(operator.itemgetter(index), weights) for index in range(len(x)))
            ys: Any = [expert(x[n], w, slice_path(stack.path, n), self.repeats) for n, w in enumerate(slices)]
            y = None if any(each is None for each in ys) else jnp.stack(ys)
        else:
            y = jax.vmap(functools.partial(expert, path=stack.path, repeats=self.repeats * len(x)))(x, weights)
        if y is None:
            return None if stack.value is None else []
        return [y.astype(eqn.outvars[0].aval.dtype)]  # type: ignore[attr-defined]

    def _unrolls(self, path: str) -> bool:
        return any(path == whole or f"{path}/".startswith(f"{whole}/".lstrip("/")) for whole in self.unroll)

    def _convolution(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
        x, kernel = self._release(operands[0], eqn), operands[1]
        path = kernel.path if isinstance(kernel, Followed) else None
        if path is None:
            kernel = Followed("", jnp.asarray(kernel), View.whole(kernel.shape), kernel)
        return self._handle(eqn, convolution_use(eqn, x, kernel.view, path=path, repeats=self.repeats), kernel)

    def _handle(self, eqn: core.JaxprEqn, use: Use | None, kernel: Followed) -> list[Any] | None:
        if use is None or isinstance(kernel.weight, Stacked):
            return None
        y = self._handled(use, kernel.operand(), kernel.slicing)
        if y is not None:
            aval: Any = eqn.outvars[0].aval
            return kernel.scaled([use.restore(y).astype(aval.dtype)])
        return None if is_structured(kernel.weight) else []

    def _handled(self, use: Use, weight: Any, slicing: tuple[int, ...]) -> jax.Array | None:
        return self.handler(dataclasses.replace(use.site, in_while=self.in_while, slicing=slicing), use.x, weight)

    def _scale(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
        """Follows a kernel that is multiplied or divided by a scalar."""
        shapes = [var.aval.shape for var in eqn.invars]  # type: ignore[attr-defined]
        side = int(eqn.primitive.name == "mul" and not shapes[0])
        kernel = operands[side]
        if shapes[1 - side] or not isinstance(kernel, Followed) or sum(n > 1 for n in kernel.view.source) < 2:
            return None
        scalar = self._release(operands[1 - side], eqn)
        value = None if kernel.value is None else bind(eqn, list(map(value_of, operands)))[0]
        factor = jnp.asarray(scalar if eqn.primitive.name == "mul" else 1 / widen(scalar))
        factor = factor if kernel.factor is None else kernel.factor * factor
        return [dataclasses.replace(kernel, value=value, factor=factor)]

    def _while(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
        p, inner = eqn.params, dataclasses.replace(self, in_while=True)
        if p["cond_jaxpr"].out_avals[0].shape or not any(isinstance(x, Followed) for x in operands):
            return None  # After `vmap` each example may stop at its own round, which `while_loop` cannot express.
        first, last = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]

        def replayed(jaxpr: Any, consts: list[Any], carry: list[Any]) -> list[Any]:
            return [inner._release(x, eqn) for x in inner.run(jaxpr, [*consts, *carry])]

        return lax.while_loop(
            lambda carry: replayed(p["cond_jaxpr"], operands[:first], carry)[0],
            functools.partial(replayed, p["body_jaxpr"], operands[first:last]),
            [self._release(x, eqn) for x in operands[last:]],
        )

    def _remat(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if self.undoing or not self.keep_remat:
            return self.run(eqn.params["jaxpr"], operands)
        results: list[Any] = []

        def block() -> list[Any]:
            results[:] = self.run(eqn.params["jaxpr"], operands)
            return [(x.value, x.factor) if isinstance(x, Followed) else (x, None) for x in results]

        prevent_cse = eqn.params["prevent_cse"]
        prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
        values = jax.checkpoint(block, policy=eqn.params["policy"], prevent_cse=prevent_cse)()
        passed = set(map(id, operands))

        def outside(x: Any, value: Any, factor: Any) -> Any:
            return dataclasses.replace(x, value=value, factor=factor) if isinstance(x, Followed) else value

        return [x if id(x) in passed else outside(x, *pair) for x, pair in zip(results, values, strict=True)]

    def _scan(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        p = eqn.params
        n_consts, n_carry = scan_counts(p)
        consts = operands[:n_consts]
        stacked = [x if scanned_axis(x) is not None else self._release(x, eqn) for x in operands[n_consts + n_carry :]]
        unrolled = any(isinstance(x, Followed) and self._unrolls(x.path) for x in operands)
        inner = self if unrolled else dataclasses.replace(self, repeats=self.repeats * p["length"])
        returned: dict[int, Any] = {}  # Parameters that are stacked again as they were, as `nnx.scan` does.

        def body(carry: list[Any], slices: list[Any], index: int | None = None) -> tuple[list[Any], list[Any]]:
            def name(path: str) -> str:
                """A slice has the path of its stack. If that path is in `unroll`, its index is appended."""
                return slice_path(path, index) if index is not None and self._unrolls(path) else path

            slices = [
                follow(name(x.path), piece, (*x.slicing, scanned_axis(x))) if isinstance(x, Followed) else piece
                for x, piece in zip(stacked, slices, strict=True)
            ]
            results = inner.run(p["jaxpr"], [*consts, *carry, *slices])
            wholes = {id(piece): x for x, piece in zip(stacked, slices, strict=True) if isinstance(piece, Followed)}
            returned.update({k: wholes[id(y)] for k, y in enumerate(results[n_carry:]) if id(y) in wholes})
            ys = [None if k in returned else inner._release(y, eqn) for k, y in enumerate(results[n_carry:])]
            return [inner._release(x, eqn) for x in results[:n_carry]], ys

        first = [self._release(x, eqn) for x in operands[n_consts : n_consts + n_carry]]
        xs, options = list(map(self._to_slice, stacked)), {key: p[key] for key in ("length", "reverse")}
        if unrolled:
            carry, ys = written_out(body, first, xs, **options)
        else:
            carry, ys = lax.scan(body, first, xs, unroll=p["unroll"], **options)
        return [*carry, *(returned.get(k, y) for k, y in enumerate(ys))]

    def _to_slice(self, x: Any) -> Any:
        if not isinstance(x, Followed):
            return x
        self.on_other_use(x.path, SLICED)
        return x.operand()._scanned() if x.value is None else x.value

    def _drive(self, eqn: core.JaxprEqn, call: Driven) -> list[Any]:
        inner = dataclasses.replace(self, repeats=self.repeats * call.repeats)

        def body(*args: jax.Array) -> list[Any]:
            return [inner._release(x, eqn) for x in inner.run(call.body, [*call.constants, *args])]

        return driven(call.driver, body, *(jnp.asarray(self._release(x, eqn)) for x in call.args), repeats=call.repeats)
