import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import robustlr
from robustlr import optim, regularizers
from tests.helpers import assert_close, assert_orthonormal, low_rank, normal, orthonormal


def steps(optimizer, params, gradient, count=1):
    def step(carry, _):
        updates, state = optimizer.update(gradient(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=count)[0][0]


def towards(target):
    return jax.grad(lambda w: jnp.sum((robustlr.densify(w) - target) ** 2) / 2)


def q_factor(matrix):
    q, r = np.linalg.qr(matrix)
    return q * np.sign(np.diag(r))


@pytest.mark.parametrize(("band", "values"), [(0.5, [2.4, 2, 1.6]), (0, [(14 / 3) ** 0.5] * 3)])
def test_condlr_steps_the_bases_at_right_angles_and_clamps_the_core(band, values):
    params = {"w": low_rank(np.diag([3, 2, 1]), 7, 6), "b": normal(2)}
    grads = {"w": robustlr.LowRank(normal(7, 3), jnp.zeros((3, 3)), normal(6, 3)), "b": jnp.ones(2)}
    after = steps(optim.condlr(0.1, band=band), params, lambda _: grads)
    U, G = params["w"].U, grads["w"].U
    expected = q_factor(U - 0.1 * (1 / 9 if band else 3 / 14) * (G - U @ U.T @ G))
    assert_close([after["w"].S, after["w"].U, after["b"]], [np.diag(values), expected, params["b"] - 0.1])


def test_condlr_finds_a_convolution_of_its_rank_and_keeps_its_band():
    core = orthonormal(12, 3).reshape(2, 2, 3, 3)
    target = robustlr.Tucker(orthonormal(5, 3), core, orthonormal(6, 3)).dense()
    start = robustlr.Tucker(orthonormal(5, 3, 1), normal(2, 2, 3, 3) / 3, orthonormal(6, 3, 1))
    found = steps(optim.condlr(0.3, band=0.1), start, towards(target), 300)
    assert_orthonormal(found)
    assert_close(found.dense(), target, 1e-3)
    assert np.linalg.cond(steps(optim.condlr(0.3, band=0.1), start, towards(target)).S.reshape(-1, 3)) < 1.1001
    with pytest.raises(ValueError, match="capacity=rank"):
        optim.condlr(0.1).init(low_rank(np.eye(2), 7, 6, capacity=4))


@pytest.mark.parametrize("values", [[3] * 20 + [2] * 20, [5, 1, 1e-2, 0]], ids=["repeated", "singular"])
def test_condlr_clamps_repeated_and_vanishing_values(values):
    n, mean = len(values), np.mean(values)
    core = orthonormal(n, n) * np.float32(values) @ orthonormal(n, n, 1).T
    after = steps(optim.condlr(0.0, band=0.1), low_rank(core, n + 2, n + 1), lambda weight: weight)
    expected = np.clip(values, mean * 2 / 2.1, mean * 2.2 / 2.1)
    assert_close(np.linalg.svd(np.float64(after.S), compute_uv=False), expected, 1e-4)


def test_a_cayley_step_is_the_cayley_transform():
    X, G = orthonormal(6, 3), normal(6, 3)
    H = -G @ X.T + X @ X.T @ G @ X.T / 2
    half = 0.01 * (H - H.T)
    expected = np.linalg.solve(np.eye(6) - half, X + half @ X)
    assert_close(steps(optim.stiefel(0.02), X, lambda _: G), expected, 1e-5)


@pytest.mark.parametrize(("retraction", "shape"), [("cayley", (2, 3, 4)), ("qr", (3, 5))])
def test_stiefel_finds_the_nearest_orthonormal_matrix(retraction, shape):
    target = normal(*shape)
    left, _, right = np.linalg.svd(target.reshape(-1, shape[-1]), full_matrices=False)
    optimizer = optim.stiefel(0.05, momentum=0.5, retraction=retraction, mask=[True, False])
    kernel, free = steps(optimizer, [normal(*shape, seed=1)] * 2, lambda ws: list(map(towards(target), ws)), 402)
    assert_close([kernel, free], [(left @ right).reshape(shape), target], 1e-3)


def test_the_penalty_of_svd_prune():
    weight = low_rank(np.diag([4, 3]), 7, 6)
    assert regularizers.svd_prune(weight, sparsity=1.0) == pytest.approx(7 / 5)
    U = jnp.stack([weight.U[:, 0], 0.6 * weight.U[:, 0] + 0.8 * weight.U[:, 1]], 1)
    skewed = robustlr.LowRank(U, weight.S, 2 * weight.V)
    assert regularizers.svd_prune(skewed, sparsity=0.0) == pytest.approx((2 * 0.6**2 + 2 * 3**2) / 2, rel=1e-5)
