import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from robustlr import ode, privacy
from tests.helpers import KEY, assert_close, normal

PARAMS = {"w": normal(5), "b": jnp.ones(())}
X, Y = np.asarray(normal(23, 5)), np.asarray(normal(23))
WHOLE = {"sample_rate": 1.0, "noise_multiplier": 0}


def loss(params, example, key):
    x, y = example
    return (x @ params["w"][: len(x)] + params["b"] - y) ** 2 / 2


def by_hand(x, y, clip):
    """The sum of the clipped gradients, as b and then w."""
    grads = (x @ np.float64(PARAMS["w"]) + 1 - y)[:, None] * np.c_[np.ones(len(x)), x]
    return np.minimum(1, clip / np.linalg.norm(grads, axis=1)) @ grads


def flat(grads):
    return np.concatenate([np.reshape(grads["b"], (*np.shape(grads["b"]), 1)), grads["w"]], -1)


def gradient(data, **options):
    return jax.jit(functools.partial(privacy.gradient, KEY, loss, PARAMS, **WHOLE | options))(data)


@pytest.mark.parametrize(("microbatch", "clip"), [(1, 2.0), (8, 2.0), (40, 1e9), (8, None)])
def test_without_noise_it_is_the_mean_clipped_gradient_whatever_the_microbatch(microbatch, clip):
    grads, info = gradient((X, Y), clip=clip, microbatch=microbatch)
    assert_close(flat(grads), by_hand(X, Y, clip or 1e9) / 23)
    assert_close(info.loss, np.sum((X @ PARAMS["w"] + 1 - Y) ** 2) / 2)
    assert info.examples == 23 and (0 < info.clipped < 23 if clip == 2 else info.clipped == 0)


def test_padding_of_rows_and_of_sequences_changes_nothing():
    lengths = np.arange(23) % 6
    x, rows = X * (np.arange(5) < lengths[:, None]), np.array([*range(3, 20), -1, -1])
    x[[0, -1]] = np.nan
    grads, info = gradient((x, Y), clip=2.0, rows=rows, lengths=lengths, microbatch={2: 4, 3: 2, 8: 3})
    assert_close(flat(grads), by_hand(x[3:20], Y[3:20], 2) / 17)
    assert (info.examples, info.nonfinite) == (17, 0)


@jax.jit
def total(x, y):
    return jax.tree.map(lambda g: 24 * g, privacy.gradient(KEY, loss, PARAMS, (x, y), clip=2.0, **WHOLE)[0])


@given(st.floats(width=32) | st.sampled_from([np.nan, np.inf, 1e18, 1e9]))
def test_one_more_example_moves_the_sum_by_the_clip_norm_at_most(value):
    moved = flat(total(np.r_[X, np.full((1, 5), value, np.float32)], np.r_[Y, 0])) - by_hand(X, Y, 2)
    assert np.linalg.norm(moved) <= 2 + 1e-4


def test_batches_are_poisson_and_the_divisor_is_their_expected_size():
    traces = []

    def membership(params, row, key):
        traces.append(row)
        return params[row]

    step = functools.partial(privacy.gradient, loss_fn=membership, params=jnp.zeros(30), data=jnp.arange(30))
    step = functools.partial(step, sample_rate=0.1, clip=1.0, noise_multiplier=0, microbatch=2)
    grads, info = jax.device_get(jax.jit(lambda keys: jax.lax.map(step, keys))(jax.random.split(KEY, 4000)))
    members = np.rint(3 * grads)
    assert_close(3 * grads, members)
    assert set(members.ravel()) == {0, 1} and (members.sum(1) == info.examples).all() and len(traces) == 1
    expected = 4000 * np.append(stats.binom.pmf(range(8), 30, 0.1), stats.binom.sf(7, 30, 0.1))
    assert stats.chisquare(np.bincount(np.minimum(info.examples, 8)), expected).pvalue > 0.01
    assert np.abs(members.mean(0) - 0.1).max() < 0.02


@pytest.mark.parametrize("rate", [1e-9, 0.5])
def test_noise_is_added_once_and_independently_even_to_an_empty_batch(rate):
    step = functools.partial(privacy.gradient, loss_fn=lambda *args: 0 * loss(*args), params=PARAMS, data=(X, Y))
    step = functools.partial(step, sample_rate=rate, clip=2.0, noise_multiplier=1.5, microbatch=3)
    grads, info = jax.jit(lambda keys: jax.lax.map(step, keys))(jax.random.split(KEY, 4000))
    draws = flat(grads) / (1.5 * 2 / (rate * 23))
    assert_close(np.cov(np.c_[draws[1:], draws[:-1]].T), np.eye(12), 0.08)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01 and (rate == 0.5 or not info.examples.any())


def test_every_example_has_its_own_key():
    noisy = lambda params, row, key: params[row] * jax.random.uniform(key)
    grads, _ = privacy.gradient(KEY, noisy, jnp.zeros(9), jnp.arange(9), clip=1.0, microbatch=4, **WHOLE)
    assert len(set(grads.tolist())) == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip": None, "noise_multiplier": 1.0}, "without clipping"),
        ({"sample_rate": 32}, "sample_rate must be"),
        ({"rows": np.array([1, 1])}, "distinct"),
        ({"rows": np.array([-1])}, "at least one"),
        ({"data": (X, Y[:3])}, "one number of rows"),
        ({"lengths": np.ones(23), "microbatch": {3: 4}}, "holds the data's 5"),
        ({"loss_fn": lambda params, example, key: params["w"]}, "one number for one example"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        privacy.gradient(KEY, **{"loss_fn": loss, "params": PARAMS, "data": (X, Y), "clip": 1.0} | WHOLE | options)


@jax.jit
def uses(rows):
    """How often each of 6 rows is in the sum, since its clipped gradient is its own unit vector."""
    options = {"clip": 1.0, "rows": rows, "declared_rows": 1, "microbatch": 4} | WHOLE
    return privacy.gradient(KEY, lambda params, row, key: params[row], jnp.zeros(6), jnp.arange(6), **options)[0]


@given(st.lists(st.integers(-3, 8), min_size=9, max_size=9))
def test_under_jit_a_row_counts_once_however_it_is_listed(rows):
    assert uses(np.array(rows)).tolist() == [row in rows for row in range(6)]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_row_that_exhausts_a_solver_counts_as_zero_without_a_word():
    def end(rate, scale, key):
        return rate * ode.solve(lambda t, x: -scale * rate * x, jnp.ones(1), solver="dopri5", max_steps=16)[0]

    grads, info = privacy.gradient(KEY, end, jnp.float32(1), jnp.array([0.5, 1e4]), clip=1.0, microbatch=2, **WHOLE)
    assert info.nonfinite == 1 and 2 * grads == pytest.approx(0.5 * np.exp(-0.5), rel=0.01)


@pytest.mark.parametrize(("fill", "widths"), [(False, [5, 2, 2, 2]), (True, [5, 5, 5, 2])])
def test_a_rows_own_length_decides_its_width_unless_microbatches_are_filled(fill, widths):
    def loss(w, example, key):
        return w[example[0]] * example[1].shape[-1]

    terms = {"sample_rate": 1.0, "clip": 9.0, "noise_multiplier": 0.0, "microbatch": {2: 2, 5: 3}, "fill": fill}
    data, lengths = (np.arange(4), np.ones((4, 5))), np.array([4, 2, 2, 1])
    grads, info = privacy.gradient(KEY, loss, np.zeros(4, "f"), data, lengths=lengths, **terms)
    assert (4 * grads).tolist() == widths and info.examples == 4
