import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from robustlr.objectives import Checkup, checkup
from tests.helpers import KEY, normal

X = normal(64, 4)
Y = (X[:, 0] > 0).astype(int)


def examine(score, eps=0.3):
    apply_fn = lambda _, x: jnp.stack([0 * x[:, 0], score(x)], 1)
    return jax.jit(functools.partial(checkup, KEY, apply_fn, None, norm="linf", eps=eps, bounds=None))(X, Y)


def test_a_linear_model_is_healthy_and_its_accuracy_is_exact():
    result = examine(lambda x: x[:, 0])
    assert (result.clean, result.fgsm, result.pgd) == (1, *[np.mean(abs(X[:, 0]) > 0.3)] * 2)
    assert result.alignment > 0.9999 and result.verdict() == "healthy" and result.verdict(best=1.0) == "overfitted"


def test_a_model_that_only_withstands_the_single_step_has_overfitted():
    def score(x):  # Right at each example and a whole radius from it, and wrong in between.
        nearest = jnp.abs(x[:, None] - 100 * X).sum(-1).argmin(1)
        return 3 * (2 * Y[nearest] - 1) * jnp.cos(2 * np.pi * (x - 100 * X[nearest])[:, 0] / 0.3 + 0.1)

    apply_fn = lambda _, x: jnp.stack([0 * x[:, 0], score(x)], 1)
    result = jax.jit(functools.partial(checkup, KEY, apply_fn, None, norm="linf", eps=0.3, bounds=None))(100 * X, Y)
    assert (result.fgsm, result.verdict()) == (1, "overfitted") and result.pgd < 0.05 and result.linearity_error > 0.1


def test_a_constant_model_has_collapsed_although_it_has_no_linearity_error():
    result = examine(lambda x: 1 + 0 * x[:, 0])
    assert (result.linearity_error, result.pgd, result.verdict(best=0.9)) == (0, Y.mean(), "collapsed")


@pytest.mark.parametrize(("clean", "verdict"), [(1.0, "healthy"), (0.985, "collapsed")])
def test_a_rare_class_is_no_collapse_if_it_is_found(clean, verdict):
    shares = np.array([0.985, 0.015])
    assert Checkup(clean, 0.9, 0.9, 0.0, 1.0, shares, shares).verdict() == verdict
