"""Lets an NNX module train on factors with no `split` or `merge` in the user's code."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, Self

import jax
from flax import nnx

from robustlr import optim
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.compression import factorize
from robustlr.weights import Layer, Rank, Where, densify, factored, initialize, layers, stands_in


def split(module: Any) -> tuple[Any, Any, Any]:
    """The module's structure, its trainable parameters, and the rest of its state."""
    graphdef, *states = nnx.split(module, nnx.Param, ...)
    return graphdef, states[0], states[1]


def _set_optimizer_value(variable: nnx.OptVariable, value: Any, **options: Any) -> None:
    """Keeps the type of an optimizer's statistics for a structured weight, or for a stack of them.

    `nnx.Optimizer` holds those in one variable, and writes each step's back as a `State` of their arrays. The next
    step would find them in another structure than the gradients.
    """
    if isinstance(value, nnx.State) and stands_in(held := variable.get_raw_value()):
        value = replace_leaves(held, named_leaves(value))
    nnx.Variable.set_raw_value(variable, value, **options)


nnx.OptVariable.set_raw_value = _set_optimizer_value  # type: ignore[method-assign, assignment]


class Factored(nnx.Module):
    """A copy of an NNX module with factorised kernels. Call it, and its methods, as you would the module.

    It works under `nnx.jit` and `nnx.grad`, and with an `nnx.Optimizer` around `optim.dlrt`. Statistics and
    random streams advance as usual. Attributes, `train()` and `eval()` reach the copy, which is `.module`.

    Args:
        module: The model. It is left as it is.
        *inputs: Example arguments of the module.
        rank: The starting rank, as in `robustlr.factorize`.
        capacity: The columns to store; by default twice the rank.
        where: The kernels to factorise; by default all but the first and the last.
        calibration: Real inputs to fit the factors to, as in `robustlr.factorize`. They run in `eval()` mode.
        scratch_key: A random key, to train from scratch: the factors are fresh, and the kernels discarded.
        kwargs: Example keyword arguments of the module.

    Examples:
        >>> from flax import nnx
        >>> x = jnp.ones((1, 16))
        >>> model = robustlr.models.Factored(nnx.Linear(16, 8, rngs=nnx.Rngs(0)), x, rank=2, where="kernel")
        >>> model(x).shape, [(layer.parameters, layer.dense_parameters) for layer in model.layers(x)]
        ((1, 8), [(52, 128)])
    """

    def __init__(
        self,
        module: nnx.Module,
        *inputs: Any,
        rank: Rank,
        capacity: Rank | None = None,
        where: Where = None,
        calibration: Any = None,
        scratch_key: jax.Array | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(module, nnx.Module):
            raise TypeError(
                f"module must be an nnx.Module, got {type(module).__name__}. "
                "For Linen and plain JAX use robustlr.factorize and robustlr.factored."
            )
        if scratch_key is not None and calibration is not None:
            raise ValueError("Pass scratch_key (fresh factors) or calibration (fitted factors), not both.")
        graphdef, params, rest = split(module)

        def apply_fn(params: nnx.State, *inputs: Any) -> Any:
            copy = nnx.merge(graphdef, params, rest, copy=True)
            if calibration is not None:
                copy.eval()
            return copy(*_copied(inputs), **_copied(kwargs or {}))

        options: dict[str, Any] = {"rank": rank, "capacity": capacity, "where": where}
        if scratch_key is None:
            params = factorize(apply_fn, params, *inputs, calibration=calibration, **options)
        else:
            params = initialize(scratch_key, apply_fn, params, *inputs, **options)
        self.module = nnx.merge(graphdef, params, rest, copy=True)
        for _, kernel in nnx.to_flat_state(nnx.state(self.module, nnx.Param)):
            if stands_in(kernel.get_raw_value()) and kernel.get_metadata().get("out_sharding"):
                kernel.set_metadata("optimizer_sharding", ())  # Or a core's statistics would be split as the kernel is.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("module")
        if module is None or name.startswith("_") or hasattr(nnx.Module, name):
            raise AttributeError(name)
        # Only the module's own methods and plain settings: Flax probes every module for hooks by name.
        member = getattr(module, name)
        return functools.partial(self._run, name) if inspect.ismethod(member) else member

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "module" or name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def compact(self, optimizer: nnx.Optimizer) -> Self:
        """A copy for inference: truncated, and stored at exactly its ranks. See `optim.compact`."""
        graphdef, params, rest = split(self)
        return nnx.merge(graphdef, optim.compact(params, optimizer.opt_state), rest, copy=True)

    def resize(self, optimizer: nnx.Optimizer, *, headroom: float = 2.0) -> None:
        """Fits the capacities of this model and its optimizer to the ranks, in place. See `optim.resize`."""
        params, state = optim.resize(
            nnx.as_pure(nnx.state(self, nnx.Param)),
            nnx.as_pure(optimizer.opt_state),
            headroom=headroom,
            transform=optimizer.tx,
        )
        nnx.update(self, params)
        structure = jax.tree.structure(optimizer.opt_state)
        optimizer.opt_state = nnx.data(jax.tree.unflatten(structure, jax.tree.leaves(state)))

    def densify(self) -> nnx.Module:
        """A copy of the original module, with these weights as plain kernels."""
        graphdef, params, rest = split(self.module)
        return nnx.merge(graphdef, densify(params), rest, copy=True)

    def layers(self, *inputs: Any, **kwargs: Any) -> list[Layer]:
        """Each kernel with its rank and cost on these arguments. See `robustlr.layers`."""
        graphdef, params, rest = split(self.module)

        def apply_fn(params: nnx.State, *inputs: Any) -> Any:
            return nnx.merge(graphdef, params, rest, copy=True)(*_copied(inputs), **_copied(kwargs))

        return layers(apply_fn, params, *inputs)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method on copies of the module and of its NNX arguments, and writes back what it changed."""
        leaves, arguments = jax.tree.flatten((args, kwargs), is_leaf=_is_stateful)
        nodes = {"module": self.module} | {f"argument{i}": x for i, x in enumerate(leaves) if _is_stateful(x)}
        graphdef, params, rest = split(nodes)
        after: dict[str, Any] = {}

        def forward(params: nnx.State) -> tuple[Any, dict[str, jax.Array]]:
            copies = nnx.merge(graphdef, params, rest, copy=True)
            args, kwargs = jax.tree.unflatten(arguments, [copies.get(f"argument{i}", x) for i, x in enumerate(leaves)])
            out = getattr(copies["module"], method)(*args, **kwargs)
            after["graphdef"], after["state"] = nnx.split(copies)
            before = named_leaves(params) | named_leaves(rest, stands_in)
            now = named_leaves(after["state"], stands_in)
            return out, {path: leaf for path, leaf in now.items() if leaf is not before.get(path)}

        out, changed = factored(forward)(params)
        # In inference nothing is written, so the model may be closed over by any transform.
        if changed or after["graphdef"] != graphdef:
            values = named_leaves(params, stands_in) | named_leaves(rest, stands_in) | changed
            state = replace_leaves(after["state"], values, stands_in)
            if after["graphdef"] == graphdef:
                nnx.update(nodes, state)
            else:  # Attributes were set, added or removed, as by `sow` or `init_cache`.
                self.module = nnx.merge(after["graphdef"], state, copy=True)["module"]
                nnx.update(nodes, {name: part for name, part in state.items() if name != "module"})
        return out


def _is_stateful(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _copied(arguments: PyTree) -> PyTree:
    """Example arguments whose random streams may advance inside a trace."""
    return jax.tree.map(lambda x: nnx.clone(x) if _is_stateful(x) else x, arguments, is_leaf=_is_stateful)
