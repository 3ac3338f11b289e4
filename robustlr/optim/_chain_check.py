"""Refuses Optax compositions that would alter an update which must be applied as it is.

Optax does not tell a transform which chain or wrapper it is in. Nor can we mark its updates, since
`optax.apply_if_finite` needs them in exactly the structure of the gradients. So the check finds the enclosing
transforms on the Python call stack while the step is traced. It adds nothing to the compiled program.
"""

import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import Any

import jax
import optax

from robustlr._tree import PyTree, stored_leaves

# Optax's wrappers that pass an update on whole, or skip it together with the change of state.
_FAITHFUL = {
    "MultiSteps",
    "apply_if_finite",
    "conditionally_mask",
    "inject_hyperparams",
    "masked",
    "partition",
    "with_extra_args_support",
}

Link = tuple[Callable[..., Any], optax.OptState]  # A transform's update function, and its state.


def check_applied_whole(name: str, paths: Collection[str], *, because: str, remedy: str) -> None:
    """Raises if the optimizer that is calling goes on to change the updates at or below `paths`.

    Args:
        name: The transform that makes those updates.
        paths: The paths of the parameters that it constrains.
        because: The sentence of the error that says what would go wrong.
        remedy: The sentence that says what to do.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is _changed_by.__code__:  # An earlier transform's check is making this call.
            return
        wrapper = _wrapper(frame)
        if wrapper in ("chain", "named_chain"):
            variables = frame.f_locals
            if (links := _later_links(variables)) and (path := _changed_by(links, variables, paths)) is not None:
                raise ValueError(
                    f"{name} must come last in a chain, but a later transform changes its update of {path!r}. "
                    f"{because} {remedy}"
                )
        elif wrapper is not None and wrapper not in _FAITHFUL:
            raise ValueError(f"Optax's {wrapper} cannot wrap {name}, as it changes the updates. {because} {remedy}")


def _wrapper(frame: FrameType) -> str | None:
    """The name of the Optax transform whose update is running in `frame`."""
    outer, _, inner = frame.f_code.co_qualname.partition(".")
    if not frame.f_globals.get("__name__", "").startswith("optax.") or "update" not in inner:
        return None
    return None if frame.f_code.co_name == "opaque_update_fn" else outer  # In that mode `sam` only moves the gradient.


def _later_links(variables: Mapping[str, Any]) -> list[Link]:
    """What a chain has yet to run, from its local variables. It has a new state for each link that is done."""
    if "update_fns" in variables:
        links = list(zip(variables["update_fns"], variables["state"], strict=True))
    else:
        links = [(transform.update, variables["state"][name]) for name, transform in variables.get("transforms", ())]
    return links[len(variables.get("new_state", links)) + 1 :]


def _changed_by(links: list[Link], variables: Mapping[str, Any], paths: Collection[str]) -> str | None:
    """The first of `paths` whose update does not come out of `links` as the same array that went in."""
    changed: list[str] = []

    def follow(updates: PyTree) -> None:
        before = stored_leaves(updates)
        for update, state in links:
            updates, _ = update(updates, state, variables["params"], **variables["extra_args"])
        after = stored_leaves(updates)
        others = [leaf for leaf in before if after.get(leaf) is not before[leaf]]
        changed.extend(path for path in paths if any(not path or f"{leaf}/".startswith(f"{path}/") for leaf in others))

    jax.eval_shape(follow, variables["updates"])
    return changed[0] if changed else None
