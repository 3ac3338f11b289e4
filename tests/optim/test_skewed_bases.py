import jax
import numpy as np
import optax
import pytest

import robustlr
from robustlr import optim
from tests.helpers import normal


@pytest.mark.parametrize("align", [False, True])
def test_bases_skewed_by_scaled_updates_are_truncated_as_their_kernel(align):
    params = robustlr.factorize(
        lambda p, x: x @ p["w"], {"w": normal(32, 32)}, normal(1, 32), rank=3, where=lambda _: True
    )
    state = optim.dlrt(optax.sgd(0.1), align=align, min_rank=3).init(params)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda factor: factor + 0.2 * rng.normal(size=factor.shape).astype("float32"), params)
    left, values, right = np.linalg.svd(np.asarray(robustlr.densify(params)["w"], float))
    for result in optim.compact(params, state), optim.resize(params, state)[0]:
        np.testing.assert_allclose(robustlr.densify(result)["w"], left[:, :3] * values[:3] @ right[:3], atol=1e-3)
        for basis in result["w"].U, result["w"].V:
            np.testing.assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-5)
