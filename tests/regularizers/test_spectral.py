import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustlr.regularizers import spectral
from tests.helpers import assert_close, normal, orthonormal

value_and_grad = jax.jit(jax.value_and_grad(spectral))
seeds = st.integers(0, 10_000)


def from_singular_values(matrix):
    squares = np.linalg.svd(np.asarray(matrix, np.float64), compute_uv=False) ** 2
    return np.sqrt(len(squares) * squares.var())


@pytest.mark.parametrize(
    ("core", "value", "gradient"),
    [
        (np.diag([2.0, 1]), 2.121320, np.diag([2.828427, -1.414214])),
        (np.array([[1.0, 2], [3, 4]]), 21.02380, np.array([[2.18800, 2.28313], [3.90034, 5.89808]])),
        (np.diag([3.0, 2, 1]), 5.715476, np.diag([4.54905, -0.46657, -1.28307])),
        (np.diag([2.0, 1, 0, 0]), 3.278719, np.diag([3.35497, -0.15250, 0, 0])),
    ],
)
def test_worked_examples(core, value, gradient):
    assert_close(value_and_grad(core), (value, gradient), 1e-5)


@pytest.mark.parametrize("capacity", [2, 4, 7])
def test_capacity_and_inactive_entries_do_not_matter(capacity):
    core = normal(capacity, capacity).at[:2, :2].set(np.diag([2.0, 1]))
    expected = np.pad(np.diag([2.828427, -1.414214]), (0, capacity - 2))
    assert_close(value_and_grad(core, rank=2), (2.121320, expected), 1e-5)


@pytest.mark.parametrize("core", [np.eye(3), np.zeros((3, 3)), 2.5 * orthonormal(3, 3), np.array([[4.0]])])
def test_perfect_conditioning_has_zero_value_and_zero_gradient(core):
    value, gradient = value_and_grad(core)
    assert value == 0
    np.testing.assert_array_equal(gradient, 0)


@given(seeds, st.sampled_from([(4, 4), (3, 7), (7, 3)]))
def test_value_and_gradient_match_independent_routes(seed, shape):
    core = normal(*shape, seed=seed)

    def naive(a):
        a = a if shape[0] <= shape[1] else a.T
        return jnp.linalg.norm(a @ a.T - jnp.sum(a**2) / len(a) * jnp.eye(len(a)))

    assert_close(value_and_grad(core), (from_singular_values(core), jax.grad(naive)(core)))


@given(seeds, st.integers(1, 4), st.integers(1, 9))
def test_a_padded_tucker_core_counts_as_its_unfolded_active_block(seed, rank_in, rank_out):
    core = normal(2, 4, 9, seed=seed)
    block = core[:, :rank_in, :rank_out]
    value, gradient = value_and_grad(core, rank=jnp.array([rank_in, rank_out]))
    assert_close(value, from_singular_values(block.reshape(-1, rank_out)))
    assert_close(gradient, jnp.zeros_like(core).at[:, :rank_in, :rank_out].set(value_and_grad(block)[1]))


@given(seeds)
def test_invariances_and_both_bounds_on_the_condition_number(seed):
    core = normal(5, 5, seed=seed) + 4 * jnp.eye(5)
    value, gradient = value_and_grad(core)
    s = np.linalg.svd(np.asarray(core, np.float64), compute_uv=False)
    assert_close(spectral(orthonormal(5, 5, seed) @ core @ orthonormal(5, 5, seed + 1)), value)
    assert_close(spectral(3 * core), 9 * value)
    assert_close(jnp.vdot(gradient, core), 2 * value)
    assert np.log(s[0] / s[-1]) <= value / (2**0.5 * s[-1] ** 2)
    assert s[0] / s[-1] <= np.sqrt(1 + 2**0.5 * value / s[-1] ** 2)


@pytest.mark.parametrize(("values", "paper", "sharper"), [([2, 1], 4.481689, 2), ([3, 2, 1], 56.909, 3.01379)])
def test_worked_bounds(values, paper, sharper):
    value = spectral(np.diag(values))
    assert_close((np.exp(value / 2**0.5), np.sqrt(1 + 2**0.5 * value)), (paper, sharper))


def test_it_does_not_cancel_near_the_optimum_and_widens_bfloat16():
    core = jnp.diag(jnp.array([1.0005, 1, 1]))
    np.testing.assert_allclose(spectral(core), from_singular_values(core), rtol=1e-3)
    assert spectral(normal(3, 3).astype(jnp.bfloat16)).dtype == jnp.float32


def test_a_vector_is_refused():
    with pytest.raises(ValueError, match=r"core must be a matrix.*\(3,\)"):
        spectral(jnp.ones(3))
