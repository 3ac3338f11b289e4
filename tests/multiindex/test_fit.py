import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from robustlr import multiindex
from robustlr.multiindex import TwoLayer
from tests.helpers import KEY, assert_close, normal, orthonormal

C = (2 / np.pi) ** 0.5
TEACHER = multiindex.teacher(KEY, "relu", d=6)
X, Y = TEACHER.sample(jax.random.key(1), 2000)
ROWS = multiindex.spread_features(KEY, TEACHER.directions, neurons=40)
START = multiindex.two_layer(KEY, d=6, neurons=8)


@jax.jit
def exact_fit(x, y, rows, eps):
    return multiindex.two_phase(KEY, x, y, eps=eps, features=rows, attack="exact", steps=300)


def test_the_best_linear_predictor_shrinks_as_derived():
    teacher = dataclasses.replace(TEACHER, link="he1")
    (u,), optimizer = teacher.directions, optax.adam(optax.cosine_decay_schedule(0.03, 600))
    start = TwoLayer(jnp.stack([u, -u]), jnp.zeros(2), jnp.array([0.3, -0.3]))

    @jax.vmap
    def fitted(eps):
        result = multiindex.fit(KEY, start, teacher.sample, eps=eps, optimizer=optimizer, steps=600, attack="exact")
        return (result.network.a[0] - result.network.a[1]) / 2, result.losses[-200:].mean()

    slopes, risks = jax.jit(fitted)(jnp.array([0.5, 0.9, 1.0, 1.6]))
    assert_close(slopes, np.array([1, (1 - 0.9 * C) / (1 - 1.8 * C + 0.81), 0.5, 0]), 0.03)
    assert risks[2] == pytest.approx(0.8989, abs=0.02)


@pytest.mark.parametrize("link", ["relu", "tanh", "he2"])
def test_the_fit_comes_near_the_floor_and_never_below(link):
    teacher = dataclasses.replace(TEACHER, link=link)
    x, y = teacher.sample(jax.random.key(2), 20_000)
    for eps in (0.5, 1.0):
        network = exact_fit(X, teacher(X), ROWS, eps).network
        risk = multiindex.adversarial_risk(KEY, network, x, y, eps=eps, attack="exact")
        floor = multiindex.best_predictor(link, eps=eps).risk_on(x @ teacher.directions[0])
        assert 0.99 * floor <= risk <= (floor + 0.1 * (y.var() - floor) if eps == 0.5 else 1.04 * floor)


def test_features_in_the_subspace_make_the_other_directions_and_the_dimension_irrelevant():
    (u,), wide = TEACHER.directions, orthonormal(50, 1)[:, 0]
    z, noise = X @ u, 10 * normal(2000, 50)
    x = jnp.outer(z, wide) + noise - jnp.outer(noise @ wide, wide)
    small, large = exact_fit(X, Y, ROWS, 0.5), exact_fit(x, Y, jnp.outer(ROWS @ u, wide), 0.5)
    assert_close([large.losses, large.network(x)], [small.losses, small.network(X)], 2e-3)
    assert_close(large.network(jnp.outer(z, wide)), large.network(x))


def test_the_units_of_the_data_do_not_matter():
    plain, scaled = exact_fit(X, Y, ROWS, 0.5), exact_fit(100 * X + 30, Y / 50 - 4, 7 * ROWS, 50.0)
    assert_close(50 * (scaled.network(100 * X + 30) + 4), plain.network(X), 0.02)
    assert_close(2500 * scaled.losses, plain.losses, 0.02)


@pytest.mark.parametrize("longer", [[1, 1 + 1e-6], [1 + 1e-6, 1]])
def test_rounding_does_not_choose_among_equally_bad_points(longer):
    constant = TwoLayer(jnp.array([[1.0], [-1.0]]) * jnp.array(longer)[:, None], jnp.full(2, 9.0), jnp.zeros(2))
    assert multiindex.worst_case(KEY, constant, jnp.zeros((1, 1)), jnp.ones(1), eps=0.5, attack="exact").item() == -0.5


@pytest.mark.parametrize(("train", "moved"), [("output", "a"), ("biases", "ab"), ("all", "Wab")])
def test_frozen_parts_stay_bit_for_bit_and_the_last_layer_in_its_ball(train, moved):
    options = {"optimizer": optax.sgd(0.5), "steps": 10, "batch_size": 32, "train": train, "bound": 0.2}
    network = multiindex.fit(KEY, START, (X, Y), eps=0.3, **options).network
    assert "".join(n for n in "Wab" if not np.array_equal(getattr(network, n), getattr(START, n))) == moved
    assert jnp.linalg.norm(network.a) == pytest.approx(0.2 / 8**0.5, rel=1e-5)


def test_a_line_search_solves_least_squares_at_radius_zero():
    result = multiindex.fit(KEY, START, (X, Y), eps=0.0, optimizer=optax.lbfgs(), steps=60, batch_size=2000)
    hidden = np.maximum(X @ START.W.T + START.b, 0)
    assert_close(result.network(X), hidden @ np.linalg.lstsq(hidden, Y, rcond=None)[0], 5e-3)


def test_a_step_that_is_not_finite_is_skipped_and_counted():
    optimizer = optax.sgd(lambda count: jnp.where(count < 3, 0.01, jnp.nan))
    result = multiindex.fit(KEY, START, (X, Y), eps=0.0, optimizer=optimizer, steps=5)
    assert result.skipped == 2 and np.isfinite(result.network.a).all()


def test_the_default_does_not_fit_noise():
    x, y = dataclasses.replace(TEACHER, noise=0.7).sample(KEY, 120)
    rows = normal(100, 6)

    def error(optimizer):
        fitted = multiindex.two_phase(KEY, x, y, eps=0.0, features=rows, optimizer=optimizer)
        return jnp.mean((fitted.network(X) - Y) ** 2)

    assert error(None) < 0.6 * min(Y.var(), error(optax.adam(0.01)))


def test_the_bound_and_the_kinks_are_in_the_units_of_the_data():
    x, options = 100 * X + 30, {"features": ROWS, "steps": 50, "bound": 1e-4, "bias_range": 70.0}
    network = multiindex.two_phase(KEY, x, Y / 50, eps=0.0, **options).network
    assert jnp.linalg.norm(network.a) == pytest.approx(1e-4 / 40**0.5, rel=1e-3)
    assert 55 < jnp.abs(network.W @ x.mean(0) + network.b).max() <= 70.01


def test_a_fit_that_is_mostly_skipped_is_an_error():
    with pytest.raises(FloatingPointError, match="5 of 5 steps"):
        multiindex.two_phase(KEY, X, Y, eps=0.0, features=ROWS, optimizer=optax.sgd(jnp.nan), steps=5)


def test_learned_features_close_most_of_the_gap():
    learner = functools.partial(multiindex.sgd_features, neurons=40, steps=500)
    network = jax.jit(lambda: multiindex.two_phase(KEY, X, Y, eps=0.5, features=learner, steps=200).network)()
    x, y = TEACHER.sample(jax.random.key(2), 2000)
    floor = multiindex.best_predictor("relu", eps=0.5).risk_on(x @ TEACHER.directions[0])
    assert multiindex.adversarial_risk(KEY, network, x, y, eps=0.5) < floor + 0.1 * (y.var() - floor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": -1}, "eps must be"),
        ({"features": normal(4, 7)}, "features and x must be equally wide, got 7 and 6"),
        ({"features": multiindex.spectral_features, "feature_share": 1e-5}, "Each phase needs examples"),
        ({"attack": "exact", "train": "all"}, "moves them"),
        ({"attack": "exact", "features": normal(4, 6)}, "all parallel"),
        ({"train": "head", "features": lambda *_: pytest.fail("phase 1 began")}, "train must be"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        multiindex.two_phase(KEY, X, Y, **{"eps": 0.5, "features": ROWS} | options)
