import types

import jax.numpy as jnp
import numpy as np
import pytest
import scipy

from robustlr.data import PADDING, UNLABELLED, Split
from robustlr.tasks import Classification, Features, NextToken
from robustlr.training import compressing

RNG = np.random.default_rng(0)
X = RNG.normal(size=(21, 4)).astype("f4")


def measured(task, dense, own, x):
    """In batches of 8, of which the last is short."""
    fields = types.SimpleNamespace
    plan = fields(
        task=task,
        config=fields(batch_size=8),
        dataset=fields(has_labels=False),
        network=fields(params=None, state=None),
        source=fields(outputs=lambda params, state, x: dense(x)),
    )
    y = x if task.generates else np.full(len(x), UNLABELLED, "i4")
    return compressing.Likeness(plan, Split(x, y)).of(own)[0]


def divergences(own, dense):
    return scipy.stats.entropy(*(scipy.special.softmax(logits, -1) for logits in (dense, own)), axis=-1)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_features_have_their_cosine_and_their_error_over_the_variance_however_far_from_zero(offset):
    found = measured(Features(), lambda x: x + offset, lambda x: jnp.tanh(x) + offset, X)
    cosines = 1 - np.diag(scipy.spatial.distance.cdist(X + offset, np.tanh(X) + offset, "cosine"))
    assert found["cosine"] == pytest.approx(cosines.mean(), abs=1e-5) and found["agreement"] is None
    assert found["divergence"] == pytest.approx(np.mean((X - np.tanh(X)) ** 2) / X.var(0).mean(), rel=1e-2)


def test_a_classifier_has_its_divergence_and_agreement():
    found = measured(Classification(tuple("abcd")), lambda x: x, jnp.abs, X)
    assert found["divergence"] == pytest.approx(divergences(abs(X), X).mean(), rel=1e-5)
    assert found["agreement"] == pytest.approx(np.mean(abs(X).argmax(-1) == X.argmax(-1))) and found["cosine"] is None


def test_a_language_model_counts_each_real_token_once():
    x = np.where(np.arange(6) < RNG.integers(2, 7, (11, 1)), RNG.integers(4, size=(11, 6)), PADDING).astype("i4")
    found = measured(NextToken(), lambda x: jnp.asarray(X)[x], lambda x: jnp.abs(X)[x], x)
    assert found["divergence"] == pytest.approx(divergences(abs(X), X)[x[x != PADDING]].mean(), rel=1e-5)


def test_the_dense_model_is_like_itself():
    found = measured(Classification(tuple("abcd")), jnp.tanh, None, X)
    assert found["divergence"] == pytest.approx(0, abs=1e-6) and found["agreement"] == 1
