import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from robustlr.attacks import carlini_wagner, fab
from robustlr.attacks._fab import step_to_plane
from robustlr.attacks._threat import Threat
from tests.attacks.linear import ORDER, assert_honest, digits, exact_radii, linear
from tests.helpers import KEY, assert_close


@functools.partial(jax.jit, static_argnums=0)
def project(norm, point, normal, gap):
    return step_to_plane(Threat.around(point[None], norm, 1.0, (0, 1)), point[None], normal[None], gap[None])[0]


def least_norm(norm, point, normal, gap):
    """By a linear or a quadratic program."""
    n, box = len(point), list(zip(-point, 1 - point, strict=True))
    if norm == "l2":
        plane = optimize.LinearConstraint(normal, -gap, -gap)
        return optimize.minimize(lambda d: d @ d, 0 * point, bounds=box, constraints=plane, tol=1e-12).fun ** 0.5
    within = np.c_[np.r_[np.eye(n), -np.eye(n)], -np.ones(2 * n)]
    return optimize.linprog(np.eye(n + 1)[n], within, np.zeros(2 * n), [[*normal, 0]], [-gap], [*box, (0, None)]).fun


@pytest.mark.parametrize("norm", ORDER)
@given(st.integers(0, 999), st.sampled_from([1e-25, 1.0, 1e10]))
def test_the_projection_solves_its_program_or_ends_in_the_nearest_corner(norm, seed, scale):
    rng = np.random.default_rng(seed)
    point, normal = np.clip(rng.normal(0.5, 0.4, 9), 0, 1), rng.normal(size=9) * (rng.random(9) < 0.8)
    gap = rng.normal(0, 2)
    step = np.float64(project(norm, *(np.float32(v) for v in (point, scale * normal, scale * gap))))
    corner = np.where(normal == 0, point, normal * gap < 0)
    if (gap + normal @ (corner - point)) * gap > 0:
        assert_close(point + step, corner, 1e-6)
    else:
        assert_close(normal @ step, -gap, 1e-5)
        assert_close(np.linalg.norm(step, ORDER[norm]), least_norm(norm, point, normal, gap))
    assert not project(norm, np.float32(point), np.zeros(9, np.float32), np.float32(gap)).any()


@pytest.mark.parametrize("norm", ORDER)
def test_fab_s_first_point_overshoots_a_linear_boundary_by_a_twentieth(norm):
    params, x, y = digits(2)
    result = jax.jit(functools.partial(fab, KEY, linear, norm=norm, eps=0.0, steps=1, bounds=None))(params, x, y)
    assert_close(result.distance, 1.05 * exact_radii(params, x, y, norm, boxed=False), 1e-5)


@pytest.mark.parametrize(("norm", "eps", "options"), [("linf", 0.1, {}), ("l2", 0.5, {"targets": None, "restarts": 2})])
def test_fab_finds_every_radius_from_above(norm, eps, options):
    params, x, y = digits()
    attack = jax.jit(functools.partial(fab, KEY, linear, norm=norm, eps=eps, **options))
    for offset in (-1e5, -1e9 * (np.arange(10) == 0)):  # On every logit, or to mask a class.
        moved = params | {"b": np.float32(params["b"] + offset)}
        assert attack(moved, x, y).robust.mean() <= np.mean(exact_radii(moved, x, y, norm) > eps) + 0.02
    result, exact = attack(params, x, y), exact_radii(params, x, y, norm)
    assert np.all(result.distance >= exact) and np.quantile(result.distance[exact > 0] / exact[exact > 0], 0.9) < 1.02
    assert_honest(result, linear, params, x, y, norm, eps)


@pytest.mark.parametrize("bounds", [None, (0.0, 1.0)])
def test_carlini_wagner_tends_to_the_radius_from_above(bounds):
    params, x, y = digits(2)
    x = 0.1 + 0.8 * x[:20]  # At the box's edge, tanh barely moves.
    attack = functools.partial(carlini_wagner, KEY, linear, eps=1.1, steps=1000, rounds=10, bounds=bounds)
    result, exact = jax.jit(attack)(params, x, y[:20]), exact_radii(params, x, y[:20], "l2", bounds is not None)
    assert np.all(result.distance >= exact) and np.all(result.distance <= 1.02 * exact) and 0 < result.robust.sum() < 20
    assert_honest(result, linear, params, x, y[:20], "l2", 1.1, bounds)


def test_carlini_wagner_reaches_a_target_with_the_lead_asked_for_or_says_that_it_failed():
    params, x, y = digits()
    x, y = x[:8], linear(params, x[:8]).argmax(-1)
    options = {"eps": 7.0, "steps": 300, "target": (y + 3) % 10, "optimizer": optax.adam(0.1)}
    attack = jax.jit(functools.partial(carlini_wagner, KEY, linear, **options))
    logits = np.asarray(linear(params, attack(params, x, y, confidence=2.0).adversarial))
    assert np.array_equal(logits.argmax(-1), (y + 3) % 10) and np.diff(np.sort(logits))[:, -1].min() > 1.99
    hopeless = attack(params, x, y, confidence=1e4)
    assert jnp.isinf(hopeless.distance).all() and hopeless.robust.all() and np.array_equal(hopeless.adversarial, x)
    with pytest.raises(ValueError, match="use pgd"):
        carlini_wagner(KEY, linear, params, x, y, norm="linf", eps=0.1)
