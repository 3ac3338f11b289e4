"""A digest of arrays and settings that is the same in every process."""

import dataclasses
import functools
import hashlib

import jax
import numpy as np

from robustlr._tree import PyTree


def digest(tree: PyTree) -> str:
    """Functions count by name, and partial ones by their arguments too."""
    hasher = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if hasattr(leaf, "dtype") and hasattr(leaf, "__array__"):
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
            hasher.update(f"{array.dtype}{array.shape}".encode())
            for row in np.atleast_2d(array):  # No copy of the whole.
                hasher.update(row.tobytes())
        elif isinstance(leaf, functools.partial):
            hasher.update(digest([leaf.func, leaf.args, sorted(leaf.keywords.items())]).encode())
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = [(field.name, getattr(leaf, field.name)) for field in dataclasses.fields(leaf)]
            hasher.update(digest([type(leaf), fields]).encode())
        else:
            text = getattr(leaf, "__qualname__", type(leaf).__qualname__) if callable(leaf) else repr(leaf)
            hasher.update(f"{text};".encode())
    return hasher.hexdigest()
