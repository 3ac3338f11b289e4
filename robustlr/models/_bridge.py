"""Lets an NNX module train on factors with no `split` or `merge` in the user's code."""

import functools
import inspect
from typing import Any, Self

import jax
from flax import nnx

from robustlr import optim
from robustlr._tree import named_leaves, replace_leaves
from robustlr.weights._factored import factored
from robustlr.weights._factorize import factorize, initialize
from robustlr.weights._layers import Layer, Rank, Where, layers
from robustlr.weights._structured import densify, is_structured


def split(module: nnx.Module) -> tuple[Any, Any, Any]:
    """The module's structure, its trainable parameters, and the rest of its state."""
    graphdef, *states = nnx.split(module, nnx.Param, ...)
    return graphdef, states[0], states[1]


class Factored(nnx.Module):
    """A copy of an NNX module with factorised kernels. Call it, and its methods, as you would the module.

    It works under `nnx.jit` and `nnx.grad`, and with an `nnx.Optimizer` around `optim.dlrt`. Statistics and
    random streams advance as usual, and `train()` and `eval()` reach the module.

    Args:
        module: The model. It is left as it is.
        *inputs: Example arguments of the module.
        rank, capacity, where, calibration: As in `robustlr.factorize`. Calibration runs in `eval()` mode.
        key: If given, the factors are fresh, for training from scratch, and do not approximate the kernels.
    """

    def __init__(
        self,
        module: nnx.Module,
        *inputs: Any,
        rank: Rank,
        capacity: Rank | None = None,
        where: Where = None,
        calibration: Any = None,
        key: jax.Array | None = None,
    ) -> None:
        if not isinstance(module, nnx.Module):
            raise TypeError(
                f"module must be an nnx.Module, got {type(module).__name__}. "
                "For Linen and plain JAX use robustlr.factorize and robustlr.factored."
            )
        if key is not None and calibration is not None:
            raise ValueError("Pass key (fresh factors) or calibration (fitted factors), not both.")
        graphdef, params, rest = split(module)

        def apply_fn(params: nnx.State, *inputs: Any) -> Any:
            copy = nnx.merge(graphdef, params, rest, copy=True)
            if calibration is not None:
                copy.eval()
            return copy(*inputs)

        options: dict[str, Any] = {"rank": rank, "capacity": capacity, "where": where}
        if key is None:
            params = factorize(apply_fn, params, *inputs, calibration=calibration, **options)
        else:
            params = initialize(key, apply_fn, params, *inputs, **options)
        self.module = nnx.merge(graphdef, params, rest, copy=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("module")
        if module is None or name.startswith("_") or hasattr(nnx.Module, name):
            raise AttributeError(name)
        # Only the module's own methods and plain settings: Flax probes every module for hooks by name.
        member = getattr(module, name)
        return functools.partial(self._run, name) if inspect.ismethod(member) else member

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
            optimizer=optimizer.tx,
        )
        nnx.update(self, params)
        structure = jax.tree.structure(optimizer.opt_state)
        optimizer.opt_state = nnx.data(jax.tree.unflatten(structure, jax.tree.leaves(state)))

    def densify(self) -> nnx.Module:
        """A copy of the original module, with these weights as plain kernels."""
        graphdef, params, rest = split(self.module)
        return nnx.merge(graphdef, densify(params), rest, copy=True)

    def layers(self, *inputs: Any) -> list[Layer]:
        """Each kernel with its rank and cost on `inputs`. See `robustlr.layers`."""
        graphdef, params, rest = split(self.module)
        return layers(lambda params, *xs: nnx.merge(graphdef, params, rest, copy=True)(*xs), params, *inputs)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        graphdef, params, rest = split(self.module)
        before = named_leaves(rest, is_structured)

        def forward(params: nnx.State) -> tuple[Any, dict[str, jax.Array]]:
            copy = nnx.merge(graphdef, params, rest, copy=True)
            out = getattr(copy, method)(*args, **kwargs)
            after = named_leaves(nnx.state(copy, nnx.Not(nnx.Param)))
            return out, {path: leaf for path, leaf in after.items() if leaf is not before.get(path)}

        out, changed = factored(forward)(params)
        if changed:  # In inference nothing is written, so the model may be closed over by any transform.
            nnx.update(self.module, replace_leaves(rest, changed))
        return out
