import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from robustlr import multiindex
from tests.helpers import KEY


@pytest.mark.parametrize(("link", "floor"), [("relu", 0.310), ("tanh", 0.361), ("he2", 0.959), ("he1", 0.832)])
def test_the_floors_at_radius_one(link, floor):
    assert multiindex.least_risk(link, eps=1) == pytest.approx(floor, abs=0.003)


def test_the_floor_is_what_a_direct_search_over_predictors_finds():
    z = np.arange(-45, 46) / 10
    weights, g = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum(), np.sin(2 * z)
    i, j = np.nonzero(np.abs(z[:, None] - z) < 0.41)
    picks, n = np.eye(len(z)), len(z)
    # The unknowns are the predictions h and the errors r, with r_i >= |h_j - g_i| within the radius.
    rows = np.vstack([np.hstack([side * picks[j], picks[i]]) for side in (1, -1)])
    within = optimize.LinearConstraint(rows, np.concatenate([g[i], -g[i]]))
    found = optimize.minimize(
        lambda v: (weights @ v[n:] ** 2, np.concatenate([0 * z, 2 * weights * v[n:]])),
        np.concatenate([0 * z, 1 + 0 * z]),
        jac=True,
        constraints=within,
        method="SLSQP",
    )
    assert multiindex.least_risk(lambda z: jnp.sin(2 * z), eps=0.4) == pytest.approx(found.fun, abs=0.005)


def test_the_floor_rises_from_zero_to_the_variance():
    floors = [multiindex.least_risk("tanh", eps=eps) for eps in (0, 0.2, 0.5, 1, 3)]
    assert floors == sorted(floors) and floors[0] == 0 and floors[-1] == pytest.approx(0.394, abs=0.001)


def test_a_small_radius_costs_its_square_times_the_mean_square_slope():
    assert multiindex.least_risk("he2", eps=0.01) == pytest.approx(2 * 0.01**2, rel=0.03)


def test_the_best_predictor_has_that_risk_under_an_exhaustive_attack():
    best, z = multiindex.best_predictor("relu", eps=0.5), jax.random.normal(KEY, (20_000,))
    moved = z[:, None] + jnp.linspace(-0.5, 0.5, 101)
    risk = jnp.mean(jnp.max((best(moved) - jax.nn.relu(z)[:, None]) ** 2, -1))
    assert risk == pytest.approx(float(best.risk_on(z)), abs=0.002) and abs(risk - best.risk) < 0.005


@pytest.mark.parametrize(
    ("link", "eps", "message"),
    [("relu", -1, "eps must be"), ("sigmoid", 1, "link must be"), (jnp.log, 1, "finite"), (jnp.sum, 1, "each entry")],
)
def test_mistakes_are_named(link, eps, message):
    with pytest.raises(ValueError, match=message):
        multiindex.least_risk(link, eps=eps)
