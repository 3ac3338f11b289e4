"""Chooses the basis between a matrix's two factors so that rounding them to eight bits loses least."""

import dataclasses
from typing import Any

import jax
import numpy as np
from scipy import fft

from robustlr._tree import PyTree
from robustlr.weights import Folded, is_structured


def balanced(params: PyTree) -> PyTree:
    """`params` that compute the same."""
    return jax.tree.map(_balanced, params, is_leaf=is_structured)


def _balanced(weight: Any) -> Any:
    """W = U S V' becomes (U sqrt(S) R) (R' sqrt(S) V'), where the rotation R mixes all directions evenly.

    The numbers between the factors share one scale, as do those in a column of the second. The rounding error's
    variance then goes with (sum of S)^2 / rank, where it went with the sum of S^2 or worse.
    """
    if not isinstance(weight, Folded) or weight.layout.window or weight.first is not None or weight.last is None:
        return weight
    (left, a), (right, b) = (np.linalg.qr(np.asarray(part, np.float64)) for part in (weight.core, weight.last.T))
    u, values, vt = np.linalg.svd(a @ b.T, full_matrices=False)
    mixing = np.sqrt(values)[:, None] * fft.dct(np.eye(len(values)), type=4, norm="ortho")
    core, last = left @ (u @ mixing), (mixing.T @ vt) @ right.T
    return dataclasses.replace(weight, core=core.astype(weight.core.dtype), last=last.astype(weight.last.dtype))
