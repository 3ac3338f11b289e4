"""The precision that products ask for. A CPU ignores it, so these tests read the traced programs."""

import functools
import re

import jax
import numpy as np
import pytest

from robustlr import attacks, multiindex, objectives, training
from tests.helpers import KEY

X, Y = np.full((2, 4, 4, 1), 0.5, np.float32), np.zeros(2, np.int32)
PARAMS = np.ones((3, 3, 1, 2), np.float32), np.ones((32, 3), np.float32)


@jax.jit
def model(params, x):
    maps = jax.lax.conv_general_dilated(x, params[0], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return maps.reshape(len(x), -1) @ params[1]


def precisions(fn, *args):
    text = str(jax.make_jaxpr(fn)(*args))
    named = re.findall(r"precision=\(Precision\.(\w+)", text)
    return set(named) | (
        {"unset"} if len(re.findall(r"(dot_general|conv_general_dilated)\[", text)) > len(named) else set()
    )


@pytest.fixture(autouse=True)
def _no_precision_set():
    with jax.default_matmul_precision(None):
        yield


NAMES = "fgsm", "apgd", "fab", "square", "max_normalized_fgsm", "jitter", "mixup", "diagnose"


@pytest.mark.parametrize(
    "attack",
    [
        *(getattr(attacks, name) for name in NAMES),
        functools.partial(attacks.autoattack, ensemble=["apgd-ce"]),
        functools.partial(attacks.transfer, source=(model, PARAMS)),
        attacks.carlini_wagner,
        objectives.checkup,
    ],
)
def test_every_product_of_an_attack_is_at_the_highest_precision(attack):
    norm = "l2" if attack is attacks.carlini_wagner else "linf"
    assert precisions(lambda params: attack(KEY, model, params, X, Y, norm=norm, eps=0.1), PARAMS) == {"HIGHEST"}


def test_so_is_every_product_of_the_regression_attack():
    network, x = multiindex.TwoLayer(np.ones((2, 3), np.float32), *np.ones((2, 2), np.float32)), np.ones((4, 3))
    for risk in (functools.partial(multiindex.adversarial_risk, KEY), multiindex.risk_bound):
        assert precisions(functools.partial(risk, eps=0.1), network, x, np.ones(4)) == {"HIGHEST"}


def test_a_precision_that_the_user_set_stays():
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(lambda p: attacks.pgd(KEY, model, p, X, Y, norm="linf", eps=0.1), PARAMS) == {"HIGH"}


def test_an_evaluation_calls_the_model_at_the_highest_precision():
    def stop(params, x):
        raise LookupError(jax.default_matmul_precision.value)

    with pytest.raises(LookupError, match="highest"):
        training.evaluate(KEY, stop, PARAMS, X, Y, norm="linf", eps=0.1)
