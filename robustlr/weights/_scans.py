"""What the rewriter needs to replay a scan."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._tree import PyTree


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:  # jax 0.10.
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def written_out(
    body: Callable[[PyTree, PyTree, int], Any], carry: PyTree, xs: PyTree, *, length: int, reverse: bool
) -> tuple[PyTree, PyTree]:
    """`lax.scan` as a Python loop, whose `body` is also told the index of its slice."""
    ys = [None] * length
    for index in reversed(range(length)) if reverse else range(length):
        carry, ys[index] = body(carry, jax.tree.map(operator.itemgetter(index), xs), index)
    return carry, jax.tree.map(lambda *slices: jnp.stack(slices), *ys)
