import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustlr import multiindex
from tests.helpers import KEY, assert_close, normal, orthonormal

alignment = jax.jit(multiindex.alignment)
BASIS = orthonormal(20, 20)


def learned(learner, link, k, count):
    teacher = multiindex.teacher(KEY, link, d=20, k=k)
    x, y = teacher.sample(jax.random.key(1), count)
    rows = jax.jit(functools.partial(learner, neurons=64))(jax.random.key(2), 5 + 3 * x, 7 * y - 1)
    assert_close(jnp.linalg.norm(rows, axis=-1), np.ones(64))
    return alignment(rows, teacher.directions)


@pytest.mark.parametrize("link", ["he1", "he2", "he3"])
def test_hermite_targets_have_unit_variance_at_any_k(link):
    teacher = multiindex.teacher(KEY, link, d=4, k=3, noise=0.5)
    x, y = teacher.sample(KEY, 200_000)
    assert_close(teacher.directions @ teacher.directions.T, np.eye(3))
    assert teacher(x).var() == pytest.approx(1, abs=0.05) and (y - teacher(x)).std() == pytest.approx(0.5, abs=0.01)


def test_variances_keep_the_directions_independent_of_the_rest():
    teacher = multiindex.teacher(KEY, lambda z: z[..., 0] * z[..., 1], d=4, k=2, variances=[4, 1, 9, 0])
    (x, y), U = teacher.sample(KEY, 200_000), teacher.directions
    assert_close(U, multiindex.teacher(KEY, "relu", d=4, k=2).directions)
    assert_close(np.cov(x.T) @ U.T, U.T * np.array([4, 1]), 0.02)
    assert_close(np.linalg.eigvalsh(np.cov(x.T)), np.array([0, 1, 4, 9]), 0.02)
    assert_close(y, (x @ U[0]) * (x @ U[1]))


def test_alignment_is_one_inside_the_subspace_zero_outside_and_k_over_d_at_random():
    inside, outside = normal(2000, 3) @ BASIS[:3], normal(2000, 17) @ BASIS[3:]
    found = [alignment(rows, BASIS[:3]) for rows in (inside, outside, normal(2000, 20), 0 * inside)]
    assert_close([each.mean for each in found], [1, 0, 3 / 20, 0], 0.01)
    assert_close([each.share for each in found], [1, 0, 0, 0])
    assert_close([found[0].overlap, found[1].overlap, found[3].overlap], [1, 0, 0])
    assert found[0].spread > 0.9 and 0.03 < found[0].coverage < 0.05  # A cap of height 0.1 is 5% of the sphere.


def test_rows_that_miss_a_direction_have_no_spread_or_coverage():
    found = alignment(normal(2000, 2) @ BASIS[:2], BASIS[:3])
    assert_close([found.mean, found.spread, found.coverage, found.overlap], [1, 0, 0, 2 / 3])
    assert alignment(jnp.stack([BASIS[0], BASIS[0], BASIS[0], -BASIS[0]]), BASIS[:1]).coverage == 0.25


@given(st.integers(0, 1000))
def test_alignment_ignores_a_joint_rotation_and_the_lengths_of_rows(seed):
    rows, turn = normal(2000, 20, seed=seed) + 5 * normal(2000, 3, seed=seed) @ BASIS[:3], orthonormal(20, 20, seed + 1)
    before = alignment(rows, BASIS[:3])
    after = alignment(jnp.exp(3 * normal(2000, 1)) * rows @ turn, BASIS[:3] @ turn)
    assert_close([after.rows, after.overlap], [before.rows, before.overlap])


@pytest.mark.parametrize(("link", "k"), [("tanh", 1), ("he2", 2)])
def test_sgd_finds_every_direction(link, k):
    found = learned(functools.partial(multiindex.sgd_features, steps=1000), link, k, 20_000)
    assert found.mean > 0.9 and found.spread > 0.5 and found.overlap > 0.98


def test_one_step_and_the_spectrum_find_two_quadratic_directions_and_are_blind_to_a_cubic():
    assert learned(multiindex.one_step_features, "he2", 2, 20_000).mean > 0.85
    assert learned(functools.partial(multiindex.spectral_features, k=2), "he2", 2, 20_000).overlap > 0.99
    assert learned(multiindex.one_step_features, "he3", 1, 20_000).mean < 0.6


@pytest.mark.parametrize("link", ["he2", "he3"])
def test_reusing_batches_aligns_the_rows_whose_signs_suit_the_link(link):
    assert np.mean(learned(multiindex.batch_reuse_features, link, 1, 32_000).rows > 0.81) > 0.35


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: multiindex.teacher(KEY, "relu", d=3, k=4), "at most the inputs' dimension d = 3; got 4"),
        (lambda: multiindex.spectral_features(KEY, normal(9, 3), normal(9), k=4), "d = 3; got 4"),
        (lambda: multiindex.teacher(KEY, "relu", d=2, variances=[1, -1]), "at least 0"),
        (lambda: multiindex.teacher(KEY, "relu", d=2, covariance=[[1, 2], [2, 1]]), "eigenvalues must be"),
        (lambda: multiindex.teacher(KEY, "relu", d=2, covariance=[[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: multiindex.alignment(normal(4, 19), BASIS[:2]), "equally wide, got 19 and 20"),
        (lambda: multiindex.alignment(normal(4, 20), BASIS[np.array([0, 0])]), "linearly independent"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
