"""A linear score plus Gaussian noise is right with the probability Phi(score), so its worst case is known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.stats import norm

from robustlr import attacks, training
from robustlr.attacks._random_models import as_mask
from robustlr.evaluation import _evaluate
from robustlr.evaluation._batches import Batches
from tests.helpers import KEY, assert_close

W, EPS = np.float32([1, -1, 1, 1]), 0.15
X = np.random.default_rng(0).uniform(0.3, 0.7, (48, 4)).astype(np.float32)
Y = np.ones(48, np.int32)


def noisy(w, x, key):
    """One draw serves the whole batch that it is given."""
    score = x @ w + jax.random.normal(key)
    return jnp.stack([0 * score, score], 1)


def expected(x, lost=0.0):
    return norm.cdf(np.asarray(x) @ W - lost).mean()


def evaluate(**change):
    options = {"norm": "linf", "eps": EPS, "ensemble": ["apgd-ce"], "stochastic": True, "batch_size": 16}
    return training.evaluate(KEY, noisy, W, X, Y, progress=False, **options | change)


@pytest.fixture(scope="module")
def whole():
    return evaluate()


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("attack", "options"),
    [
        (attacks.pgd, {"steps": 5}),
        (attacks.square, {"queries": 60}),
        slow(attacks.apgd, {"steps": 10, "keep": "best"}),
        slow(attacks.fab, {"steps": 5}),
        slow(attacks.carlini_wagner, {"norm": "l2", "eps": 2 * EPS, "steps": 100, "rounds": 2, "first_weight": 1}),
        slow(attacks.jitter, {"noise": 0.0, "scale": 0.01, "steps": 1}),
        slow(attacks.max_normalized_fgsm, {}),
        slow(attacks.transfer, {"source": (lambda w, x: noisy(w, x, KEY), W)}),
    ],
)
def test_an_attack_finds_the_worst_case_and_reports_what_its_points_give(attack, options):
    attack = functools.partial(attack, KEY, noisy, stochastic=True, **{"norm": "linf", "eps": EPS} | options)
    result = jax.jit(attack)(W, X, Y)
    assert result.share.mean() == pytest.approx(expected(result.adversarial), abs=0.025)
    assert result.robust.dtype == bool and abs(result.robust.sum() - result.share.sum()) < 1
    if attack.func is not attacks.jitter:  # With two classes its loss is flat.
        assert expected(result.adversarial) == pytest.approx(expected(X, 4 * EPS), abs=0.02)


def test_an_evaluation_gives_the_expected_accuracy_and_loses_nothing_to_luck_at_radius_0(whole):
    assert whole.accuracy == pytest.approx(expected(X, 4 * EPS), abs=0.025)
    assert whole.accuracies["clean"] == pytest.approx(expected(X), abs=0.025)
    assert evaluate(eps=0).accuracy == whole.accuracies["clean"]
    assert [name is None for name in whole.broken_by] == whole.robust.tolist()


def test_an_interrupted_evaluation_resumes_and_one_of_single_draws_starts_again(whole, tmp_path, monkeypatch):
    def stop(self, search, index, *rest, attempt=Batches.attempt):
        if index[0] > 20:
            raise KeyboardInterrupt
        return attempt(self, search, index, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_evaluate, "SAVE_SECONDS", 0)
        patch.setattr(Batches, "attempt", stop)
        evaluate(folder=tmp_path)
    assert_close(evaluate(folder=tmp_path), whole, 0)
    saved = dict(np.load(tmp_path / "progress.npz"))
    np.savez(tmp_path / "progress.npz", **{name: saved[name] for name in saved.keys() - {"lowest", "shares"}})
    assert_close(evaluate(folder=tmp_path), whole, 0)


@pytest.mark.slow
def test_the_draws_follow_the_example_and_not_its_batch(whole):
    options = {"norm": "linf", "eps": EPS, "ensemble": ["apgd-ce"], "stochastic": True}
    assert_close(jax.jit(functools.partial(attacks.autoattack, KEY, noisy, **options))(W, X, Y), whole, 1e-6)


@pytest.mark.parametrize("how", ["explicit", "shard_map"])
def test_a_sharded_batch_traces(how):
    options = {"norm": "l2", "eps": EPS, "ensemble": ["apgd-ce", "fab-t", "square"], "stochastic": True}
    attack = lambda x, y: attacks.autoattack(jax.random.PRNGKey(0), noisy, W, x, y, **options).robust
    mesh = jax.make_mesh((jax.device_count(),), ("d",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        fn = jax.shard_map(attack, out_specs=P("d")) if how == "shard_map" else attack
        assert jax.eval_shape(fn, *jax.device_put((X, Y), NamedSharding(mesh, P("d")))).sharding.spec == P("d")


def test_the_mask_marks_each_example_as_often_as_its_share():
    shares = np.float32([0, 1, 0.25, 0.75, 0.125, 1, 0])
    masks = np.asarray(jax.jit(jax.vmap(as_mask, (0, None)))(jax.random.split(KEY, 2000), shares))
    np.testing.assert_allclose(masks.mean(0), shares, atol=0.03)
    assert masks[:, shares == 1].all() and not masks[:, shares == 0].any() and set(masks.sum(1)) == {3, 4}
