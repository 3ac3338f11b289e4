"""Augmentation, truncation and moment transport, each alone."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robustlr
from robustlr import optim
from robustlr.optim._basis import Rotation, allocate, augment
from robustlr.optim._moments import RULES, transport
from robustlr.optim._spectra import _by_gram_matrices, _by_svd
from robustlr.weights._layout import Layout
from tests.helpers import assert_close, assert_orthonormal, low_rank, normal, orthonormal

seeds = st.integers(0, 10_000)


def truncated(weight, **options):
    return optim.compact(weight, optim.dlrt(optax.sgd(0.1), **options).init(weight))


@pytest.mark.parametrize(("tolerance", "rank"), [(0.0, 4), (0.05, 4), (0.1, 3), (0.12, 2), (0.5, 1)])
def test_the_worked_truncation(tolerance, rank):
    values = np.array([4, 2, 0.4, 0.3])
    weight = low_rank(orthonormal(4, 4) @ np.diag(values) @ orthonormal(4, 4, seed=5), 13, 9, capacity=6)
    kept = truncated(weight, tolerance=tolerance, min_rank=1)
    assert_close(np.linalg.svd(kept.S, compute_uv=False), values[:rank])
    assert_close(np.linalg.norm(kept.dense() - weight.dense()), np.linalg.norm(values[rank:]))
    assert_orthonormal(kept)


@pytest.mark.parametrize("route", [_by_svd, _by_gram_matrices])
@given(seeds, st.sampled_from([1, 0.6, 0.1, 0]), st.sampled_from([1e-25, 1, 1e25]))
def test_each_devices_spectra_are_numpys_and_say_what_a_cut_discards(route, seed, decay, scale):
    matrix = orthonormal(6, 6, seed) * decay ** np.arange(6) @ orthonormal(6, 6, seed + 1)
    tensor = normal(3, 5, 8, seed=seed) * decay ** np.arange(8) @ orthonormal(8, 8, seed)
    weights = [low_rank(scale * matrix, 13, 9, 8), robustlr.Tucker(orthonormal(9, 5), scale * tensor, np.eye(8))]
    for weight, (left, right, values) in zip(
        weights, jax.jit(route)(dict(zip("ab", weights, strict=True))).values(), strict=True
    ):
        core, values = np.float64(weight.S) / scale, np.float64(values) / scale
        turned = np.einsum("ip,...io,oq->...pq", left, core, right)
        for vectors, found, axis in zip((left, right), values, (-2, -1), strict=True):
            assert_close(vectors.T @ vectors, np.eye(size := len(vectors)))
            rows = np.moveaxis(turned, axis, 0).reshape(size, -1)
            assert_close(found[:size], np.linalg.svd(rows, compute_uv=False), 1e-3)
        for rank in range(1, 5):
            lost = np.linalg.norm(turned - optim.mask(turned, jnp.array([rank, rank])))
            assert lost <= np.linalg.norm(values[: core.ndim - 1, rank:]) + 1e-5


def test_the_limits_bound_the_rank_and_a_zero_core_gets_the_least():
    weight = low_rank(np.diag([4, 2, 0.4, 0.3]), 13, 9)
    assert truncated(weight, tolerance=0.9).S.shape == (2, 2)
    assert truncated(weight, tolerance=0.0, max_rank=3).S.shape == (3, 3)
    assert truncated(weight, tolerance=0.5, min_rank=3, max_rank=3).S.shape == (3, 3)
    assert truncated(low_rank(np.zeros((8, 8)), 13, 9), tolerance=0.1).S.shape == (2, 2)


@given(seeds, st.floats(0.01, 0.75))
def test_truncation_drops_the_longest_tail_below_the_tolerance(seed, tolerance):
    weight = low_rank(normal(6, 6, seed=seed), 13, 9, capacity=8, seed=seed)
    values = np.linalg.svd(weight.dense(), compute_uv=False)
    kept = truncated(weight, tolerance=tolerance, min_rank=1)
    rank, limit = len(kept.S), tolerance * np.linalg.norm(values)
    assert_close(np.linalg.norm(kept.dense() - weight.dense()), np.linalg.norm(values[rank:]))
    assert np.linalg.norm(values[rank:]) < limit <= np.linalg.norm(values[rank - 1 :])


@given(seeds, st.sampled_from([0.05, 0.2, 0.4]))
def test_tucker_sides_are_truncated_apart_within_root_two_of_the_tolerance(seed, tolerance):
    core = normal(3, 5, 7, seed=seed) * 0.4 ** np.arange(5)[:, None] * 0.7 ** np.arange(7)
    weight = robustlr.Tucker(orthonormal(11, 5), core, orthonormal(9, 7))
    kept, norm = truncated(weight, tolerance=tolerance, min_rank=1), np.linalg.norm(core)
    for axis in (1, 2):
        values = np.linalg.svd(np.moveaxis(core, axis, 0).reshape(core.shape[axis], -1), compute_uv=False)
        assert kept.S.shape[axis] == sum(np.linalg.norm(values[j:]) >= tolerance * norm for j in range(len(values)))
    assert np.linalg.norm(kept.dense() - weight.dense()) <= 2**0.5 * tolerance * norm
    assert_orthonormal(kept)


@pytest.mark.parametrize("capacity", [3, 5, 6, 8])
@pytest.mark.parametrize("kind", ["random", "zero", "rank one", "inside the span", "tiny"])
def test_augmentation_keeps_the_kernel_its_moments_and_orthonormality(kind, capacity):
    weight = low_rank(normal(3, 3), 13, 9, capacity)

    def direction(basis):
        random = normal(len(basis), 3, seed=3)
        forms = {"random": random, "zero": 0 * random, "tiny": 1e-20 * random, "rank one": random[:, :1] * np.ones(3)}
        return jnp.pad(forms.get(kind, basis[:, :3] @ normal(3, 3)), ((0, 0), (0, capacity - 3)))

    gradient = dataclasses.replace(weight, U=direction(weight.U), V=direction(weight.V))
    augmented, ranks = (
        each["w"] for each in jax.jit(augment)({"w": weight}, {"w": gradient}, {"w": jnp.array([3, 3])})
    )

    assert ranks.tolist() == [min(6, capacity)] * 2
    assert_orthonormal(augmented)
    assert_close(augmented.dense(), weight.dense(), 1e-5)
    moment = low_rank(normal(3, 3, seed=9), 13, 9, capacity).S
    assert_close(augmented.U @ moment @ augmented.V.T, weight.U @ moment @ weight.V.T, 1e-5)
    if capacity >= 6:
        for basis, wanted in ((augmented.U[:, :6], gradient.U), (augmented.V[:, :6], gradient.V)):
            wanted = wanted / (np.abs(wanted).max() or 1)
            assert_close(basis @ basis.T @ wanted, wanted, 1e-5)


@pytest.mark.parametrize(("rule", "expected"), [("transport", [[1, 1], [1, 1]]), ("transport-roots", [[4, 0], [0, 0]])])
def test_the_worked_second_moments(rule, expected):
    turn = jnp.array([[1, 1], [1, -1]]) / 2**0.5
    state = optax.ScaleByAdamState(jnp.array(7), {"w": jnp.ones((2, 2))}, {"w": jnp.ones((2, 2))})
    moved = transport(state, {"w": Rotation(turn, turn, jnp.array([2, 2]))}, jnp.array(RULES.index(rule)))
    assert_close(moved, optax.ScaleByAdamState(7, {"w": np.diag([2, 0])}, {"w": np.array(expected)}), 1e-6)


def test_a_first_moment_stays_the_same_dense_matrix_on_the_kept_subspace():
    weight, optimizer = low_rank(normal(5, 5), 13, 9), optim.dlrt(optax.sgd(0.0, 0.9), beta=0, tolerance=0.4)
    gradient = jax.tree.map(lambda a: normal(*a.shape, seed=4), weight)
    _, state = optimizer.update(gradient, optimizer.init(weight), weight, basis_gradients=False)
    kept, state = optim.resize(weight, state, headroom=1)
    assert len(kept.S) < 5
    before, after = weight.U @ gradient.S @ weight.V.T, kept.U @ optax.tree.get(state, "trace") @ kept.V.T
    assert_close(after, kept.U @ kept.U.T @ before @ kept.V @ kept.V.T)


@given(st.integers(0, 99), st.integers(500, 2500))
def test_no_other_ranks_of_the_allocated_size_lose_less_of_the_cores_energy(seed, budget):
    shapes, rng = [(10, 12), (30, 20), (150, 200)], np.random.default_rng(seed)
    values = -np.sort(-(rng.random((3, 8)) ** rng.uniform(0, 3, (3, 1)))) * 10 ** rng.uniform(-3, 3, (3, 1))
    limits = jnp.ones((3, 2), int), jnp.full((3, 2), 8)
    both_sides = jnp.asarray(np.stack([values, values], 1), jnp.float32)
    found = np.asarray(_allocate(tuple(map(Layout.standard, shapes)), both_sides, *limits, budget))

    ranks = np.array([found[:, 0], *itertools.product(range(1, 9), repeat=3)])
    sizes = (ranks * (np.sum(shapes, 1) + ranks)).sum(1)
    held = (np.cumsum(values**2, 1) / np.sum(values**2, 1, keepdims=True))[range(3), ranks - 1].sum(1)
    assert found[:, 0].tolist() == found[:, 1].tolist() and budget - 365 < sizes[0] <= budget
    assert held[0] >= held[sizes <= sizes[0]].max() - 1e-6


def test_a_wide_convolution_with_a_flat_spectrum_does_not_crowd_out_a_narrow_one():
    layouts = Layout.standard((3, 3, 32, 64)), Layout.standard((3, 3, 256, 256))
    values = jnp.stack([jnp.where(jnp.arange(128) < 16, 0.85 ** jnp.arange(128), 0), jnp.ones(128)])
    highest = jnp.array([[16, 16], [128, 128]])
    narrow, wide = _allocate(layouts, jnp.stack([values, values], 1), jnp.full((2, 2), 3), highest, 100_000).tolist()
    assert min(narrow) >= 16 and 77 <= min(wide) <= max(wide) <= 80


_allocate = jax.jit(allocate, static_argnums=0)
