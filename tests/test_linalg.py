import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustlr import _linalg, linalg
from tests.helpers import KEY, assert_close, normal

refactorize = jax.jit(linalg.refactorize)


def assert_refactorized(before, after, tolerance=1e-5):
    (B, A), (new_B, new_A) = (map(np.asarray, pair) for pair in (before, after))
    assert_close(new_B @ new_A, B @ A, tolerance)
    assert_close(new_A @ new_A.T, np.eye(len(A)), tolerance)
    values = np.pad(np.linalg.svd(B @ A, compute_uv=False), (0, len(A)))[: len(A)]
    assert_close(new_B.T @ new_B, np.diag(values**2), tolerance)
    assert (new_A.max(1) >= -new_A.min(1)).all()


def test_the_worked_example():
    B, A = refactorize(np.array([[1, 2], [3, 4], [5, 6]]), np.array([[1, 0, 1], [0, 2, 1]]))
    assert_close(A, np.array([[0.281889, 0.715239, 0.639509], [0.689996, -0.614265, 0.382863]]), 1e-5)
    assert_close(B, np.array([[5.061372, -0.618478], [11.044142, -0.164096], [17.026912, 0.290285]]), 1e-5)


@given(st.integers(0, 1000), st.floats(-3, 3))
def test_it_is_the_svd_keeps_the_row_space_and_is_idempotent(seed, exponent):
    B, A = 10**exponent * np.asarray(normal(11, 4, seed=seed)), np.asarray(normal(4, 7, seed=seed))
    once = refactorize(B, A)
    assert_refactorized((B, A), once)
    assert_close(A @ once[1].T @ once[1], A)
    assert_close(refactorize(*once), once, 1e-3)


def test_float64_and_leading_axes():
    with jax.enable_x64():
        B, A = np.float64(normal(3, 11, 4)), np.float64(normal(3, 4, 7))
        for *pair, new_B, new_A in zip(B, A, *refactorize(B, A), strict=True):
            assert_refactorized(pair, (new_B, new_A), 1e-12)


B, A = np.asarray(normal(11, 4)), np.asarray(normal(4, 7))


@pytest.mark.parametrize(
    "pair", [(0 * B, A), (B[:, [0] * 4], A), (B, A[[0, 0, 1, 1]]), (B, 0 * A), (B[:, :1], A[:1]), (B[:2], A)]
)
def test_degenerate_factors_stay_exact(pair):
    assert_refactorized(pair, refactorize(*pair))


@pytest.mark.parametrize(("rows", "iterations"), [(11, 0), (2, 2)])
def test_the_randomized_variant_is_exact(rows, iterations):
    result = jax.jit(lambda B, A: linalg.randomized_refactorize(KEY, B, A, iterations=iterations))(B[:rows], A)
    assert_refactorized((B[:rows], A), result, 1e-4)


def test_transposed_factors_are_refused():
    with pytest.raises(ValueError, match=r"B must be \[d_out, r\]"):
        linalg.refactorize(B.T, A.T)


@given(
    st.integers(0, 10_000),
    st.sampled_from([(6, 6), (40, 12), (3000, 12)]),
    st.sampled_from([1, 0.5, 0.1, 0]),
    st.sampled_from(["plain", "dead rows", "zero columns", "constant", "scaled"]),
)
def test_the_basis_by_gram_matrices_is_a_qr_factor_at_any_rank(seed, shape, decay, kind):
    (n, c), rng = shape, np.random.default_rng(seed)
    columns = rng.normal(size=shape) * decay ** np.arange(c) @ rng.normal(size=(c, c))
    columns *= {"dead rows": np.arange(n)[:, None] < 3, "zero columns": np.arange(c) % 2}.get(kind, 1)
    columns = np.ones(shape) if kind == "constant" else columns
    scales = np.geomspace(1e-25, 1e25, c) if kind == "scaled" else 1
    q = np.float64(_linalg.orthonormal_basis(np.float32(columns * scales)))
    assert_close(q.T @ q, np.eye(c), 2e-5)
    assert np.all(
        np.linalg.norm(q @ np.triu(q.T @ columns) - columns, axis=0) <= 1e-4 * np.linalg.norm(columns, axis=0)
    )


def test_the_basis_by_gram_matrices_is_householders_at_full_rank_and_passes_nan_on():
    assert_close(_linalg.orthonormal_basis(A.T), _linalg.orthonormalize(A.T), 1e-5)
    assert np.isnan(_linalg.orthonormal_basis(normal(5, 2).at[0, 0].set(np.nan))).any()


def almost_orthogonal(seed, n=128):
    rng = np.random.default_rng(seed)
    return np.float32(np.linalg.qr(rng.normal(size=(n, n)))[0] + 1e-5 * rng.normal(size=(n, n)) / n**0.5)


def assert_decomposed(matrix, factors):
    left, values, right_t = map(np.asarray, factors)
    assert_close((left * values @ right_t, left.T @ left, right_t @ right_t.T), (matrix, *[np.eye(len(values))] * 2))


@pytest.mark.parametrize("seed", [130, 703, 1655, 1977])
def test_the_svd_of_almost_equal_values(seed):
    """On one processor LAPACK's default gives NaN or a zero vector for each of these."""
    assert_decomposed(matrix := almost_orthogonal(seed), jax.jit(_linalg.svd)(matrix))


def test_the_skew_of_a_gpus_singular_vectors_is_corrected(monkeypatch):
    left, values, right_t = np.linalg.svd(matrix := almost_orthogonal(0))
    skew = np.eye(128) + 1e-4 * normal(128, 128)
    monkeypatch.setattr(_linalg, "_thin_svd", lambda _: (left @ (skew + skew.T) / 2, values, 1.0003 * right_t))
    assert_decomposed(matrix, _linalg._corrected_svd(matrix))


@pytest.mark.cpu
@pytest.mark.parametrize("fault", [0, np.nan])
def test_a_faulty_svd_is_made_again(fault, monkeypatch):
    def faulty(matrix, algorithm, **options):
        left, values, right_t = sound(matrix, algorithm=algorithm, **options)
        return left if algorithm else left.at[:, 3].set(fault), values, right_t

    sound = jax.lax.linalg.svd
    monkeypatch.setattr(jax.lax.linalg, "svd", faulty)
    matrix = np.asarray(normal(150 + np.isnan(fault), 128))  # A shape of its own, as JAX keeps what it has traced.
    assert not np.allclose(np.linalg.norm(_linalg._thin_svd(matrix)[0], axis=0), 1)
    assert_decomposed(matrix, _linalg.svd(matrix))


def test_the_svd_can_be_mapped_and_differentiated_and_passes_nan_on():
    matrices = normal(2, 30, 40)
    gradient = jax.jit(jax.vmap(jax.grad(lambda matrix: _linalg.svd(matrix)[1].sum())))(matrices)
    left, _, right_t = np.linalg.svd(np.float64(matrices), full_matrices=False)
    assert_close(gradient, left @ right_t)
    assert np.isnan(jax.jit(_linalg.svd)(matrices[0].at[0, 0].set(np.nan))[1]).all()
