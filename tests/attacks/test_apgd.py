import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustlr.attacks import apgd
from robustlr.attacks._apgd import APGD, window_ends
from robustlr.attacks._losses import dlr, targeted_dlr
from robustlr.attacks._search import run_keys
from robustlr.attacks._threat import Threat
from tests.attacks.linear import ORDER, assert_honest, digits, linear
from tests.helpers import KEY, assert_close, mlp, mlp_params, normal


def test_the_windows_are_the_published_ones():
    assert np.flatnonzero(window_ends(100)).tolist() == [22, 41, 57, 70, 80, 87, 93, 99]
    assert window_ends(3).tolist() == [0, 1, 1, 1]


@given(st.integers(0, 99), st.floats(0.01, 1000), st.floats(-5, 5))
def test_dlr_follows_its_formula_and_ignores_scale_and_shift(seed, scale, shift):
    z = np.asarray(normal(20, 6, seed=seed))
    y, target, top = z.argmax(-1), z.argmin(-1), -np.sort(-z)
    changed = scale * (z + shift)
    assert_close(dlr(changed, y), (top[:, 1] - top[:, 0]) / (top[:, 0] - top[:, 2]), 1e-3)
    assert_close(targeted_dlr(changed, y, target), (top[:, 5] - top[:, 0]) / (top[:, 0] - top[:, 2:4].mean(1)), 1e-3)
    assert -1 <= dlr(changed, y).min() <= dlr(changed, y).max() <= 0


def one_example_by_hand(loss_and_gradient, x, u, norm, eps, steps):
    """The algorithm with branches and a history, in NumPy."""

    def project(u):
        change = np.clip(u - x, -eps, eps) if norm == "linf" else (u - x) * min(1, eps / np.linalg.norm(u - x))
        return np.clip(x + change, 0, 1)

    loss, gradient = loss_and_gradient(u)
    size, previous, best, losses, checked, halved = 2 * eps, u, (loss, u, gradient), [0], loss, True
    for step, window in list(enumerate(window_ends(steps)))[1:]:
        ahead = project(u + size * (np.sign(gradient) if norm == "linf" else gradient / np.linalg.norm(gradient)))
        u, previous = ahead if step == 1 else project(u + 0.75 * (ahead - u) + 0.25 * (u - previous)), u
        loss, gradient = loss_and_gradient(u)
        losses.append(loss)
        best = (loss, u, gradient) if loss > best[0] else best
        if window:
            rises = np.sum(np.diff(losses[-window - 1 :]) > 0)
            halved, checked = rises <= 0.75 * window or (not halved and best[0] <= checked), best[0]
            if halved:
                size, (_, u, gradient) = size / 2, best
    return best[1]


@pytest.mark.parametrize("norm", ORDER)
def test_the_best_point_is_that_of_a_plain_transcription(norm):
    model = lambda params, x: mlp(params, jnp.sin(9 * x))
    with jax.enable_x64():
        params, x, y = mlp_params(), np.random.default_rng(0).random((6, 6)), np.arange(6) % 3
        attack = functools.partial(apgd, KEY, model, norm=norm, eps=0.3, steps=30, keep="best")
        ours = jax.jit(attack)(params, x, y).adversarial
        keys = run_keys(KEY, APGD(), np.arange(6), np.zeros(6, int))
        starts = np.asarray(jax.jit(lambda: Threat.around(jnp.asarray(x), norm, 0.3, (0, 1)).sample_sphere(keys))())
        both = jax.jit(jax.value_and_grad(lambda u, label: -jax.nn.log_softmax(model(params, u))[label]))
        for n in range(6):
            plain = lambda u, n=n: jax.device_get(both(u, y[n]))
            assert_close(ours[n], one_example_by_hand(plain, x[n], starts[n], norm, 0.3, 30), 1e-6)


@pytest.mark.parametrize(("options", "published"), [({"restarts": 5}, 0.59), ({"targets": 9}, 0.58)])
def test_alone_it_is_as_strong_as_the_reference_and_its_draws_ignore_the_batch(options, published):
    params, x, y = digits()
    attack = jax.jit(functools.partial(apgd, KEY, linear, norm="linf", eps=0.1, **options))
    result = attack(params, x, y)
    assert 0.58 <= result.robust.mean() <= published + 0.005
    assert_honest(result, linear, params, x, y, "linf", 0.1)
    other_company = attack(params, x[np.r_[:30, [0] * 170]], y[np.r_[:30, [0] * 170]])
    np.testing.assert_array_equal(other_company.adversarial[:30], result.adversarial[:30])
