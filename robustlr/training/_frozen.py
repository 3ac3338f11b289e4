"""Parameters that a run leaves as they are.

Within a step they travel with the model's state, so no gradient, optimizer or clipping ever sees them.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from robustlr._checks import checked_pattern
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.options import ModelOptions, flag
from robustlr.training._step import Forward, TrainState
from robustlr.weights import is_structured


def frozen_paths(options: ModelOptions, paths: Sequence[str]) -> frozenset[str]:
    """Those of the parameters' `paths` that `--freeze` or `--train-only` holds still."""
    name = "freeze" if options.freeze else "train_only"
    if not (patterns := getattr(options, name)):
        return frozenset()
    matched = {path for pattern in patterns for path in _matching(flag(name), pattern, paths)}
    frozen = frozenset(matched if options.freeze else set(paths) - matched)
    if len(frozen) == len(paths):
        raise ValueError(f"--freeze {' '.join(patterns)} leaves nothing to train. {_listed(paths)}")
    return frozen


def describe_frozen(frozen: Collection[str], paths: Sequence[str]) -> str:
    trained = [path for path in paths if path not in frozen]
    return f"{len(paths) - len(trained)} of {len(paths)} parameter arrays are frozen. Training {_brief(trained)}."


def partition(params: PyTree, frozen: Collection[str]) -> tuple[PyTree, dict[str, Any]]:
    """`params` with None in place of the frozen ones, and those by their paths."""
    held = {path: leaf for path, leaf in named_leaves(params, is_structured).items() if path in frozen}
    return replace_leaves(params, dict.fromkeys(held), is_structured), held


def holding(forward: Forward) -> Forward:
    """`forward` on the trained parameters, with the frozen ones and the model's state as its state."""

    def wrapped(trained: PyTree, state: tuple[dict[str, Any], PyTree], x: jax.Array, key: jax.Array) -> Any:
        logits, after = forward(_joined(trained, state[0]), state[1], x, key)
        return logits, (state[0], after)

    return wrapped


def around(step: Callable[..., TrainState], frozen: Collection[str]) -> Callable[..., TrainState]:
    """A step on whole parameters, from one whose forward passes are `holding`."""

    def wrapped(state: TrainState, *args: Any, **kwargs: Any) -> TrainState:
        trained, held = partition(state.params, frozen)
        state = step(dataclasses.replace(state, params=trained, model_state=(held, state.model_state)), *args, **kwargs)
        held, model_state = state.model_state
        return dataclasses.replace(state, params=_joined(state.params, held), model_state=model_state)

    return wrapped


def _joined(trained: PyTree, held: dict[str, Any]) -> PyTree:
    return replace_leaves(trained, held, lambda node: node is None)


def _matching(option: str, pattern: str, paths: Sequence[str]) -> list[str]:
    found = list(filter(checked_pattern(option, pattern).search, paths))
    if not found:
        raise ValueError(f"{option} {pattern!r} matches no parameter. {_listed(paths)}")
    return found


def _listed(paths: Sequence[str]) -> str:
    layers = list(dict.fromkeys(path.rpartition("/")[0] or path for path in paths))
    return f"The model's layers are {_brief(layers)}; a parameter's path is like {paths[-1]}."


def _brief(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:6], "...", *names[-5:]])
