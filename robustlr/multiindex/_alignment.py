"""How well features cover a target's directions.

The paper's two notions of a feature learner, deterministic and stochastic, were not available to us word for word.
These are working definitions in their spirit.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import check_number
from robustlr._linalg import orthonormalize, precise, svd
from robustlr.multiindex._arrays import check_widths, independent, matrix, unit_rows

_PROBES = 512


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Alignment:
    """Measures of unit rows w against the target's subspace U. Zero rows count as unaligned.

    Attributes:
        rows: Each row's ||U w||^2, in [0, 1].
        mean: Their mean: k / d for random rows.
        coverage: The least, over unit u in the subspace, of the share of rows with <w, u> >= 1 - tolerance. For
            k > 1 it tries 1,024 fixed u, and so may be too high.
        relative_coverage: That over tolerance^((k - 1) / 2), the order of an even cover.
        share: The share of rows with ||U w||^2 >= 1 - tolerance.
        spread: Of those rows within the subspace: 1 if even, 0 if they miss a direction.
        overlap: ||U Q||^2 / k, with Q the rows' top k right singular vectors.
    """

    rows: jax.Array
    mean: jax.Array
    coverage: jax.Array
    relative_coverage: jax.Array
    share: jax.Array
    spread: jax.Array
    overlap: jax.Array


@precise
def alignment(features: jax.Array, directions: jax.Array, *, tolerance: float = 0.1) -> Alignment:
    """Measures how well features cover a target's directions. The measures are our own; see `Alignment`.

    Args:
        features: `[neurons, d]`. Each row is normalised.
        directions: `[k, d]`, linearly independent. Only their span matters.
        tolerance: How far below 1 a row's alignment may be for it to count as aligned.

    Examples:
        >>> features = jnp.array([[1.0, 0.0], [1.0, 1.0], [0.0, 1.0]])
        >>> print(np.array(robustlr.multiindex.alignment(features, jnp.array([[1.0, 0.0]])).rows).round(2))
        [1.  0.5 0. ]
    """
    W, directions = unit_rows(matrix("features", features, "neurons, d")), independent(directions)
    check_widths("features", W, "directions", directions)
    check_number("tolerance", tolerance, positive=True, below=1)
    k, U = len(directions), orthonormalize(directions.T).T

    inside = W @ U.T
    rows = jnp.minimum(jnp.sum(inside**2, -1), 1)
    probes = unit_rows(jnp.asarray(np.random.default_rng(0).normal(size=(_PROBES, k)), W.dtype))
    coverage = jnp.mean(inside @ jnp.vstack([probes, -probes]).T >= 1 - tolerance, 0).min()
    aligned = rows >= 1 - tolerance
    v = unit_rows(inside) * aligned[:, None]
    spread = k * jnp.linalg.eigvalsh(v.T @ v / jnp.maximum(aligned.sum(), 1))[0]
    _, values, vectors = svd(W)
    leading = vectors[:k] * (values[:k, None] > 1e-5 * values[0])  # Vectors of zero singular values are arbitrary.
    return Alignment(
        rows=rows,
        mean=rows.mean(),
        coverage=coverage,
        relative_coverage=coverage / tolerance ** ((k - 1) / 2),
        share=aligned.mean(),
        spread=jnp.clip(spread, 0, 1),
        overlap=jnp.sum((leading @ U.T) ** 2) / k,
    )
