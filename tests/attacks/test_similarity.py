import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial.distance

import robustlr
from robustlr import attacks
from tests.helpers import assert_close, mlp, mlp_params, normal

X, MOVED = normal(5, 6), normal(5, 6) + normal(5, 6, seed=1) / 2


@pytest.mark.parametrize("rank", [None, 4])
def test_it_is_the_mean_cosine_at_the_last_kernel_with_neighbours_as_the_control(rank):
    params = robustlr.factorize(mlp, mlp_params(), X, rank=rank) if rank else mlp_params()
    bare = robustlr.densify(params) | {"last": jnp.eye(20), "bias": 0}
    cosines = 1 - scipy.spatial.distance.cdist(mlp(bare, X), np.concatenate([mlp(bare, MOVED), mlp(bare, X)]), "cosine")
    found = jax.jit(attacks.feature_similarity, static_argnums=0)(robustlr.factored(mlp), params, X, MOVED)
    assert_close(found.attacked, np.trace(cosines) / 5)
    assert_close(found.unrelated, np.trace(np.roll(cosines[:, 5:], 1, axis=1)) / 5)


def test_zero_features_score_zero_and_mistakes_are_named():
    assert attacks.feature_similarity(lambda w, x: x @ w, normal(6, 2), 0 * X, X).attacked == 0
    with pytest.raises(ValueError, match="batches of one shape"):
        attacks.feature_similarity(mlp, mlp_params(), X, X[:2])
    with pytest.raises(ValueError, match="must end in a kernel"):
        attacks.feature_similarity(lambda w, x: x * w, 2.0, X, X)
