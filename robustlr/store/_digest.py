"""A digest of arrays and settings that is the same in every process."""

import dataclasses
import functools
import hashlib
import inspect
from typing import Any

import jax
import numpy as np

from robustlr._tree import PyTree
from robustlr.weights import apart


def digest(tree: PyTree) -> str:
    """A partial function counts with its arguments."""
    hasher = hashlib.sha256()
    for leaf in jax.tree.leaves(apart(tree)):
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
            hasher.update(f"{_identify(leaf) if callable(leaf) else repr(leaf)};".encode())
    return hasher.hexdigest()


def _identify(function: Any) -> str:
    """A user's function by its source. The library's go by name, which outlasts a release."""
    name = getattr(function, "__qualname__", type(function).__qualname__)
    if not inspect.isfunction(function) or (function.__module__ or "").partition(".")[0] == "robustlr":
        return name
    try:
        return inspect.getsource(function)
    except OSError:
        code = function.__code__
        return repr((code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)]))
