"""Separates what is trained from a frozen model, so that gradients and optimizer state cover only that."""

from collections.abc import Collection, Mapping

import jax

from robustlr._checks import check_choice, check_trainable, checked_pattern
from robustlr._tree import PyTree, is_array, named_leaves, replace_leaves
from robustlr.weights._adapters import adapters_in
from robustlr.weights._structured import is_structured

Leaves = dict[str, jax.Array]

_PARTS = "A", "B", "magnitude"


def trainable(params: PyTree, *, parts: Collection[str] = _PARTS, also: str | None = None) -> Leaves:
    """The adapters' trainable arrays by path, such as `layers/0/query/kernel/B`. `combine` puts them back.

    Args:
        params: From `adapt`.
        parts: Among `"A"`, `"B"` and DoRA's `"magnitude"`.
        also: A regular expression to find in the paths of plain parameters to train too, such as a new head.

    Examples:
        >>> params = {"head": jnp.ones(2), "kernel": robustlr.LoRA(jnp.eye(2), jnp.ones((1, 2)), jnp.zeros((2, 1)))}
        >>> sorted(robustlr.trainable(params, also="head"))
        ['head', 'kernel/A', 'kernel/B']
    """
    check_trainable(params)
    for part in parts:
        check_choice("parts", part, _PARTS)
    adapters = adapters_in(params)
    chosen = {
        f"{path}/{part}".lstrip("/"): getattr(w, part)
        for path, w in adapters.items()
        for part in parts
        if hasattr(w, part)
    }
    if not (chosen := chosen | plain_leaves(params, also)):
        raise ValueError("params have nothing to train. Put adapters on them with robustlr.adapt, or pass `also`.")
    return chosen


def combine(params: PyTree, trained: Mapping[str, jax.Array]) -> PyTree:
    """`params` with the arrays of `trained` in their places. Everything else is shared, not copied.

    Args:
        params: All of the model's parameters.
        trained: Arrays by path, as `trainable` gives them.

    Raises:
        ValueError: If `params` has no array of that shape at one of the paths.

    Examples:
        >>> params = {"kernel": robustlr.LoRA(jnp.zeros((2, 1)), A=jnp.array([[3.0, 4.0]]), B=jnp.zeros((1, 1)))}
        >>> robustlr.combine(params, {"kernel/B": jnp.ones((1, 1))})["kernel"].dense().tolist()
        [[3.0], [4.0]]
    """
    leaves = named_leaves(params)
    for path, array in trained.items():
        if path not in leaves or leaves[path].shape != array.shape:
            found = f"the shape {leaves[path].shape}" if path in leaves else "no such leaf"
            raise ValueError(f"trained has {path!r} of shape {array.shape}, where params have {found}.")
    return replace_leaves(params, dict(trained))


def plain_leaves(params: PyTree, pattern: str | None) -> Leaves:
    """The arrays outside structured weights whose paths match."""
    if pattern is None:
        return {}
    leaves = {path: leaf for path, leaf in named_leaves(params, is_structured).items() if is_array(leaf)}
    matching = {path: leaves[path] for path in filter(checked_pattern("also", pattern).search, leaves)}
    if not matching:
        raise ValueError(f"also={pattern!r} matches no plain parameter. The last are {', '.join(list(leaves)[-4:])}.")
    return matching
