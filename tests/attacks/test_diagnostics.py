import functools

import jax
import jax.numpy as jnp
import pytest

from robustlr.attacks import diagnose
from tests.attacks.linear import digits, linear
from tests.helpers import KEY


def batch_norm(x):
    return (x - x.mean()) / (x.std() + 1e-5)


@pytest.mark.parametrize(
    ("apply_fn", "examples", "expected"),
    [
        (linear, 200, {}),
        (lambda p, x: jax.nn.log_softmax(linear(p, x)).astype(jnp.bfloat16), 200, {}),
        (lambda p, x: 1000 * linear(p, x), 200, {"saturated": "logits of 17"}),
        (lambda p, x: linear(p, jnp.round(16 * x) / 16), 200, {"zero_gradient": "180 of 200"}),
        (lambda p, x: jax.nn.softmax(linear(p, x)), 200, {"probabilities": "Remove the softmax"}),
        (lambda p, x: jax.nn.softmax(linear(p, x).astype(jnp.bfloat16)), 200, {"probabilities": "softmax"}),
        (lambda p, x: linear(p, batch_norm(x)), 200, {"batch_dependent": "BatchNorm left in training mode"}),
        (lambda p, x: linear(p, batch_norm(x)).at[:, 0].set(-1e9), 200, {"batch_dependent": "BatchNorm"}),
        (lambda p, x: linear(p, batch_norm(x)), 1, {"batch_dependent": "inference mode"}),
        (lambda p, x: linear(p, x) * jnp.nan, 200, {"nonfinite_logits": "200 of 200"}),
    ],
)
def test_each_slip_gets_the_warning_that_names_it(apply_fn, examples, expected):
    params, x, y = digits()
    diagnostics = jax.jit(functools.partial(diagnose, KEY, apply_fn, norm="linf", eps=0.1))(
        params, x[:examples], y[:examples]
    )
    assert [finding.name for finding in diagnostics.warnings] == list(expected)
    assert all(expected[finding.name] in finding.message for finding in diagnostics.warnings)
