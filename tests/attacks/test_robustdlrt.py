"""The paper's attacks, against its formulas on standardised images."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from robustlr.attacks import fgsm, jitter, max_normalized_fgsm, mixup, transfer
from tests.attacks.linear import assert_honest, digits, linear
from tests.helpers import KEY, assert_close, mlp, mlp_params, normal

MEAN, STD = np.float32([0.4, 0.5, 0.6] * 2), np.float32([0.2, 0.1, 0.3] * 2)
PARAMS, STANDARD = mlp_params(), np.asarray(normal(12, 6))
X, Y = MEAN + STD * STANDARD, np.arange(12) % 3
OPTIONS = {"std": STD, "bounds": None, "keep": "last"}


def model(params, x):
    return mlp(params, (x - MEAN) / STD)


def standardised(attack, **options):
    return (jax.jit(functools.partial(attack, KEY, model, **OPTIONS, **options))(PARAMS, X, Y).adversarial - MEAN) / STD


def cross_entropy(u):
    return -jax.nn.log_softmax(mlp(PARAMS, u))[np.arange(12), Y].sum()


def by_max(v):
    return v / abs(v).max(1, keepdims=True)


def test_max_normalised_fgsm():
    step = 0.3 * by_max(jax.jit(jax.grad(cross_entropy))(STANDARD))
    assert_close(standardised(max_normalized_fgsm, eps=0.3), STANDARD + step)
    levels = 255 * (MEAN + STD * standardised(max_normalized_fgsm, eps=0.3, quantize=True))
    assert_close(levels, np.round(255 * (X + STD * step)), 1e-5)


def test_jitter():
    def loss(u, divide):
        z = mlp(PARAMS, u)
        error = jnp.square(jax.nn.softmax(10 * by_max(z)) - np.eye(3)[Y]).mean(1)
        return jnp.sum(error / jnp.where(divide & (z.argmax(1) != Y), abs(u - STANDARD).max(1), 1))

    u, gradient = STANDARD, jax.jit(jax.grad(loss))
    for step in range(2):
        u = np.clip(u + 0.3 * by_max(gradient(u, step > 0)), STANDARD - 0.3, STANDARD + 0.3)
    assert_close(standardised(jitter, eps=0.3, steps=2, noise=0.0), u, 2e-3)
    assert np.abs(standardised(jitter, eps=0.3, steps=2) - u).max() > 0.05


def test_mixup():
    hidden = lambda params, u: jnp.tanh(u @ params["first"])
    aim = hidden(PARAMS, STANDARD[0])
    loss = lambda u: sum(1e-3 * cross_entropy(u / n) + (aim * hidden(PARAMS, u / n)).mean(1).sum() for n in (1, 2))
    u, momentum, gradient = STANDARD, 0, jax.jit(jax.grad(loss))
    for _ in range(5):
        momentum += gradient(u) / abs(gradient(u)).sum(1, keepdims=True)
        u = np.clip(u + by_max(momentum), STANDARD - 2, STANDARD + 2)
    features = lambda params, x: hidden(params, (x - MEAN) / STD)
    assert_close(standardised(mixup, eps=2.0, scales=2, features=features, virtual=X[0], mean=MEAN), u, 1e-3)


@pytest.mark.parametrize("attack", [max_normalized_fgsm, jitter, mixup])
def test_by_default_they_keep_the_convention_of_all_attacks(attack):
    params, x, y = digits()
    compiled = jax.jit(functools.partial(attack, KEY, linear, norm="linf"))
    for eps in (0.0, 0.2):
        assert_honest(compiled(params, x, y, eps=eps), linear, params, x, y, "linf", eps)
    with pytest.raises(ValueError, match="norm must be 'linf'"):
        attack(KEY, linear, params, x, y, norm="l2", eps=0.1)


def test_transfer_breaks_a_model_without_gradients():
    rounded = lambda params, x: linear(params, jnp.round(16 * x) / 16)
    params, x, y = digits()
    options = {"norm": "linf", "eps": 0.125}
    attack = functools.partial(transfer, KEY, rounded, source=(linear, params), **options)
    strong, weak = (jax.jit(functools.partial(attack, attack=inner))(params, x, y) for inner in (fgsm, None))
    np.testing.assert_array_equal(
        strong.robust, jax.jit(functools.partial(fgsm, KEY, linear, **options))(*digits()).robust
    )
    assert strong.robust.mean() < weak.robust.mean() < 0.9
    assert_honest(weak, rounded, params, x, y, **options)
