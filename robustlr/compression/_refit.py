"""Fits each core again, to the dense model's outputs there, given the compressed layers before it.

So later layers make up for the errors of earlier ones. Moments are not centred: a layer keeps its mean output, and
biases and BatchNorm statistics stay valid.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._linalg import precise, widen
from robustlr._tree import PyTree, replace_leaves
from robustlr.compression._batches import Batch
from robustlr.compression._directions import Cut
from robustlr.weights import Site, Usage, effective_count, intercept, is_structured, row_weights, weighted

_CORE_RIDGE = 1e-2  # The smallest ridge, as a share of the mean eigenvalue.
_STRAY = 100  # Weighted rows with a larger squared length are dropped. In the dense model none exceeds 1.
_AXIS = "robustlr_batches"

# A weight for each input row, and the dense outputs for the weighted rows, in the kept directions.
Target = tuple[jax.Array, jax.Array]


def refit(
    apply_fn: Callable[..., Any],
    params: PyTree,
    batches: Sequence[Batch],
    cuts: Mapping[str, Cut],
    usages: Mapping[str, Usage],
    fitted: Collection[str],
) -> dict[str, Cut]:
    """New cuts for the `fitted` kernels, each of which is applied once in a call. The `batches` are alike."""
    settled = {p: cut.factors(usages[p].layout, usages[p].dtype) for p, cut in cuts.items() if p not in fitted}
    options: dict[str, Any] = {"keep_remat": False, "unroll": {usages[path].whole for path in fitted}}
    options["on_mesh"] = "gathered"

    def of_dense(batch: Batch) -> dict[str, Target]:
        targets: dict[str, Target] = {}

        def record(site: Site, x: jax.Array, weight: Any) -> jax.Array:
            site, kernel = site.convolving("auto"), site.layout.to_standard(weight)
            if site.path is not None and site.path in fitted:
                targets[site.path] = _target(site, x, kernel, cuts[site.path])
            return site.apply(x, kernel)

        intercept(apply_fn, record, **options)(params, *batch.inputs)
        return targets

    def of_compressed(batch: Batch, targets: dict[str, Target]) -> dict[str, Cut]:
        results: dict[str, Cut] = {}

        def fit(site: Site, x: jax.Array, weight: Any) -> jax.Array:
            site = site.convolving("auto")
            if site.path is not None and site.path in fitted:
                cut = results[site.path] = _fit(site, x, cuts[site.path], targets[site.path])
                return site.mix(site.apply(site.mix(x, cut.U), cut.core), cut.outputs.write.T)
            return weight._apply(site, x) if is_structured(weight) else site.apply(x, site.layout.to_standard(weight))

        intercept(apply_fn, fit, **options)(replace_leaves(params, settled), *batch.inputs)
        return results

    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *batches)
    return jax.vmap(lambda batch: of_compressed(batch, of_dense(batch)), out_axes=None, axis_name=_AXIS)(stacked)


@precise
def _target(site: Site, x: jax.Array, kernel: jax.Array, cut: Cut) -> Target:
    weights, _ = row_weights(x)
    x = weighted(x, weights)
    y = site.exact(x.dtype).apply(x, widen(kernel) @ cut.outputs.read)
    return weights, y.reshape(-1, y.shape[-1])


@precise
def _fit(site: Site, x: jax.Array, cut: Cut, target: Target) -> Cut:
    """Ridge regression towards the present core, which decides the directions that the data leave open.

    It is held back the more, the fewer rows there are for each direction that they spread over.
    """
    x = weighted(x, target[0])
    # The compressed layers before may overflow where the dense ones do not, or route an outlier here.
    sound = jnp.sum(jnp.square(x), -1, keepdims=True) < _STRAY
    rows = jnp.where(site.patches(~sound).any(-1, keepdims=True), 0, site.patches(jnp.where(sound, x, 0) @ cut.U))
    residuals = target[1] - rows @ cut.core.reshape(-1, cut.core.shape[-1])
    sums = rows.T @ rows, rows.T @ residuals, effective_count(rows)
    # On an Explicit mesh, jax 0.12 cannot lower a `psum` over an axis of `vmap`.
    gram, cross, count = (jax.lax.all_gather(each, _AXIS).sum(0) for each in sums)
    total = jnp.trace(gram)
    directions = 1 / jnp.sum(jnp.square(gram / total))
    ridge = jnp.where(total > 0, total / len(gram) * (_CORE_RIDGE + directions / count), 1)
    correction = jnp.linalg.solve(gram + ridge * jnp.eye(len(gram), dtype=gram.dtype), cross)
    return cut._replace(core=cut.core + correction.reshape(cut.core.shape))
