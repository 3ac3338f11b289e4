import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustlr import multiindex
from robustlr.multiindex import TwoLayer
from tests.helpers import KEY, assert_close, normal

C = (2 / np.pi) ** 0.5
X, Y = normal(64, 5), normal(64)
worst_case = jax.jit(multiindex.worst_case, static_argnames=("norm", "attack"))
risk = jax.jit(multiindex.adversarial_risk, static_argnames=("norm", "attack"))


def linear(w):
    return TwoLayer(jnp.stack([w, -w]), jnp.zeros(2), jnp.array([1.0, -1.0]))


def single_index(seed):
    u, slopes, b, a = (np.random.default_rng([seed, part]).normal(size=n) for part, n in enumerate((5, 12, 12, 12)))
    return TwoLayer(*(jnp.asarray(v, jnp.float32) for v in (np.outer(slopes, u / np.linalg.norm(u)), b, a / 3)))


def errors(network, eps, **options):
    points = worst_case(KEY, network, X, Y, eps=eps, **options)
    order = np.inf if options.get("norm") == "linf" else 2
    assert np.linalg.norm(points - X, order, axis=-1).max() <= eps + 1e-5
    return np.asarray((network(points) - Y) ** 2)


@pytest.mark.parametrize(("norm", "dual"), [("l2", 2), ("linf", 1)])
def test_the_worst_error_of_a_linear_predictor_is_reached(norm, dual):
    w = normal(5)
    expected = (np.abs(X @ w - Y) + 0.7 * np.linalg.norm(w, dual)) ** 2
    for attack in ("strong", "exact"):
        assert_close(errors(linear(w), 0.7, norm=norm, attack=attack), expected)
    assert_close(multiindex.adversarial_risk(KEY, lambda x: x @ w, X, Y, eps=0.7, norm=norm), expected.mean())


def test_the_sign_attack_falls_short_by_the_ratio_of_the_norms():
    w = normal(5)
    reached = errors(linear(w), 0.3, attack="sign") ** 0.5 - np.abs(X @ w - Y)
    assert np.median(reached) == pytest.approx(0.3 * np.linalg.norm(w, 1) / 5**0.5, rel=1e-3)


@pytest.mark.parametrize(("norm", "dual"), [("l2", 2), ("linf", 1)])
def test_the_risk_of_a_linear_predictor_on_noisy_anisotropic_data_has_its_closed_form(norm, dual):
    covariance, w = np.array([[2, 0.5, 0], [0.5, 1, 0.3], [0, 0.3, 0.5]]), jnp.array([0.4, -0.2, 0.1])
    teacher = multiindex.teacher(KEY, "he1", d=3, noise=0.5, covariance=covariance)
    miss = w - teacher.directions[0]
    s, t = (miss @ covariance @ miss + 0.25) ** 0.5, 0.6 * np.linalg.norm(w, dual)
    found = risk(KEY, linear(w), *teacher.sample(KEY, 50_000), eps=0.6, norm=norm, attack="exact")
    assert found == pytest.approx(float(s**2 + 2 * C * s * t + t**2), rel=0.02)


@given(st.integers(0, 1000), st.floats(0.05, 2))
def test_pgd_is_at_most_the_exact_maximum_which_is_at_most_the_bound(seed, eps):
    network = single_index(seed)
    exact, u = errors(network, eps, attack="exact"), network.W[0] / jnp.linalg.norm(network.W[0])
    searched = np.max((network(X[:, None] + np.linspace(-eps, eps, 2001)[:, None] * u) - Y[:, None]) ** 2, -1)
    assert_close(exact, searched, 5e-3)
    for attack in ("strong", "sign"):
        assert np.all(errors(network, eps, attack=attack) <= exact * (1 + 1e-4) + 1e-5)
    assert 0.99 * exact.mean() <= errors(network, eps).mean()
    assert exact.mean() <= multiindex.risk_bound(network, X, Y, eps=eps) * (1 + 1e-5)


@pytest.mark.parametrize("d", [2, 40])
def test_the_strong_attack_matches_a_search_of_the_plane_in_any_dimension(d):
    flat = TwoLayer(normal(12, 2), normal(12), normal(12, seed=1) / 3)
    lengths, angles = np.meshgrid(np.linspace(0, 1, 41), np.linspace(0, 2 * np.pi, 360))
    disc = np.stack([lengths * np.cos(angles), lengths * np.sin(angles)], -1).reshape(-1, 2)
    searched = np.max((flat(X[:, None, :2] + disc) - Y[:, None]) ** 2, -1).mean()
    plane = np.linalg.qr(normal(d, 2))[0].T
    found = risk(KEY, dataclasses.replace(flat, W=flat.W @ plane), X[:, :2] @ plane, Y, eps=1.0)
    assert found == pytest.approx(float(searched), rel=0.01)


def test_the_risk_starts_at_the_mean_squared_error_and_grows_with_the_radius():
    network = TwoLayer(normal(12, 5), normal(12), normal(12, seed=1) / 3)
    risks = jax.vmap(lambda eps: risk(KEY, network, X, Y, eps=eps))(jnp.array([0, 0.1, 0.5, 1, 2]))
    assert risks[0] == pytest.approx(float(jnp.mean((network(X) - Y) ** 2))) and np.all(np.diff(risks) > 0)


@given(st.integers(0, 1000))
def test_the_exact_objective_is_convex_in_the_last_layer(seed):
    one, other = single_index(seed), single_index(seed + 1).a
    left, middle, right = (
        risk(KEY, dataclasses.replace(one, a=a), X, Y, eps=0.5, attack="exact")
        for a in (one.a, (one.a + other) / 2, other)
    )
    assert middle <= (left + right) / 2 + 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eps": -0.1}, "eps must be"),
        ({"x": normal(64, 6)}, "equally wide, got 6 and 5"),
        ({"y": Y[:, None]}, r"y must hold one number for each row of x, in the shape \(64,\)"),
        ({"y": Y.at[3].set(jnp.nan)}, "y must be finite"),
        ({"attack": "exact"}, "all parallel"),
        ({"attack": "sign", "norm": "linf"}, "for norm='l2'"),
        ({"predictor": lambda x: x[:, :1]}, "predictor must map"),
    ],
)
def test_mistakes_are_named(changes, message):
    arguments = {"predictor": multiindex.two_layer(KEY, d=5, neurons=12), "x": X, "y": Y, "eps": 0.5}
    with pytest.raises(ValueError, match=message):
        multiindex.worst_case(KEY, **arguments | changes)


def test_a_predictor_that_is_flat_at_every_example_is_still_attacked():
    x, y = np.zeros((4, 2), np.int64), np.zeros(4)
    dead_zone = lambda x: jax.nn.relu(jnp.abs(x) - 0.5).max(-1)
    assert multiindex.adversarial_risk(KEY, dead_zone, x, y, eps=1.0) == pytest.approx(0.25, rel=0.02)
    with pytest.raises(TypeError, match="must be a TwoLayer"):
        multiindex.risk_bound(dead_zone, x, y, eps=1.0)


def test_long_integers_do_not_wrap_around():
    x = np.array([[2**40]])
    assert multiindex.adversarial_risk(KEY, lambda x: x[:, 0] / 2.0**40, x, [0], eps=0.0) == 1
