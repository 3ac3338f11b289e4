"""Calibration batches in a form that `jit` takes."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._tree import is_array
from robustlr.weights import check_finite_inputs

MOST_BATCHES = 10_000


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A model's arguments. Arrays are traced, and flags and strings are not."""

    arrays: list[jax.Array | None]
    others: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Batch":
        leaves, structure = jax.tree.flatten(tree)
        arrays = [leaf if is_array(leaf) else None for leaf in leaves]
        return cls(arrays, tuple(None if is_array(leaf) else leaf for leaf in leaves), structure)

    @property
    def inputs(self) -> Any:
        leaves = (other if array is None else array for array, other in zip(self.arrays, self.others, strict=True))
        return jax.tree.unflatten(self.structure, leaves)


def read_batches(batches: Iterable[Any]) -> list[Batch]:
    if is_array(batches) or isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of batches, got {type(batches).__name__}. For a single batch x, pass [x]."
        )
    taken = list(itertools.islice(batches, MOST_BATCHES + 1))
    if not 1 <= len(taken) <= MOST_BATCHES:
        count = f"more than {MOST_BATCHES:,}" if taken else "none"
        raise ValueError(f"batches must hold a few batches of inputs, got {count}. A few hundred examples are enough.")
    check_finite_inputs("batches", taken)
    return [Batch.of(batch if isinstance(batch, tuple) else (batch,)) for batch in taken]


def alike(batches: Sequence[Batch]) -> list[Batch]:
    """Those of the one shape that holds the most entries."""
    groups: dict[Any, list[Batch]] = {}
    for batch in batches:
        leaves, structure = jax.tree.flatten(batch)
        groups.setdefault((structure, *((jnp.shape(x), x.dtype) for x in leaves)), []).append(batch)
    return max(groups.values(), key=lambda group: sum(x.size for x in jax.tree.leaves(group)))
