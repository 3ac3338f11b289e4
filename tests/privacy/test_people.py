"""`privacy.gradient` with a person as its unit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from robustlr import privacy
from tests.helpers import KEY, assert_close, normal

W, ROWS, WHOLE = normal(5), 24, {"sample_rate": 1.0, "noise_multiplier": 0}
SEEDS = st.integers(0, 2**32 - 1)


def loss(w, example, key):
    x, y = example
    return (x @ w[: len(x)] - y) ** 2 / 2


def problem(seed):
    """Right-padded rows of a few people with odd numbers, of which a client holds some, in any order."""
    rng = np.random.default_rng(seed)
    lengths, names = rng.integers(0, 6, ROWS), rng.integers(-(2**31), 2**31, rng.integers(1, 12))
    x, y = rng.normal(size=(ROWS, 5)) * (np.arange(5) < lengths[:, None]), rng.normal(size=ROWS)
    rows = np.where(rng.random(ROWS) < 0.8, rng.permutation(ROWS), -1)
    return x, y, rng.choice(names, ROWS), rows, lengths


def by_hand(x, y, people, clip):
    """Each person's mean loss, mean gradient's norm and clipped mean gradient."""
    errors, members = x @ np.float64(W) - y, np.unique(people)[:, None] == people
    means = members / members.sum(1, keepdims=True)
    norms = np.linalg.norm(grads := means @ np.nan_to_num(errors[:, None] * x), axis=1)
    return means @ np.nan_to_num(errors**2 / 2), norms, grads * (clip / np.maximum(norms, clip))[:, None]


@functools.partial(jax.jit, static_argnames=("clip", "microbatch"))
def gradient(x, y, people, rows, lengths, clip, microbatch):
    cut = {"microbatch": microbatch} if microbatch else {"microbatch": {2: 4, 3: 2, 8: 3}, "lengths": lengths}
    return privacy.gradient(KEY, loss, W, (x, y), people=people, rows=rows, clip=clip, **cut, **WHOLE)


@pytest.mark.parametrize(("clip", "microbatch"), [(1.0, 1), (1.0, 32), (1.0, None), (None, None)])
@given(SEEDS)
def test_it_is_the_mean_over_people_of_their_clipped_mean_gradients(clip, microbatch, seed):
    x, y, people, rows, lengths = problem(seed)
    held = rows[rows >= 0]
    if clip:
        y[held[:2]] = np.nan
    y[np.setdiff1d(range(ROWS), held)] = np.nan
    losses, norms, grads = by_hand(x[held], y[held], people[held], clip or 1e9)

    found, info = gradient(x, y, people, rows, lengths, clip, microbatch)

    assert_close((found, info.loss), (grads.mean(0), losses.sum()))
    assert (info.examples, info.clipped, info.nonfinite) == (len(grads), sum(norms > (clip or 1e9)), 2 * bool(clip))


@jax.jit
def total(key, x, y, people, rows):
    terms = {"sample_rate": 0.5, "clip": 1.0, "noise_multiplier": 0, "declared_rows": 2}
    return privacy.gradient(key, loss, W, (x, y), people=people, rows=rows, microbatch=16, **terms)[0]


@pytest.mark.parametrize("size", [1, 1e9, np.inf])
def test_a_person_with_a_thousand_rows_moves_the_sum_by_one_clip_norm_or_not_at_all(size):
    rng = np.random.default_rng(0)
    people = rng.permutation(np.r_[np.arange(60) % 20, [20] * 1000])
    x, y = rng.normal(size=(1060, 5)), np.where(people == 20, 50 * size, 0)
    x[people == 20] += 1
    with_them, without = np.arange(1060), np.where(people == 20, -1, np.arange(1060))
    keys = jax.random.split(KEY, 12)
    moves = [np.linalg.norm(total(key, x, y, people, with_them) - total(key, x, y, people, without)) for key in keys]
    assert set(np.round(moves, 4)) == {0, int(np.isfinite(size))}


def test_people_join_whole_and_independently_whatever_their_number_of_rows():
    people = np.random.default_rng(0).permutation(np.repeat(np.arange(10), 1 + np.arange(10) ** 2 // 4))
    step = functools.partial(privacy.gradient, loss_fn=lambda w, row, key: w[row], params=jnp.zeros(len(people)))
    terms = {"sample_rate": 0.2, "clip": 1.0, "noise_multiplier": 0, "microbatch": 8}
    step = functools.partial(step, data=jnp.arange(len(people)), people=people, **terms)
    grads, info = jax.device_get(jax.jit(lambda keys: jax.lax.map(step, keys))(jax.random.split(KEY, 2000)))
    rows = 0.2 * 10 * grads * np.bincount(people)[people]
    members = np.rint(rows[:, np.unique(people, return_index=True)[1]])
    assert_close(rows, members[:, people])
    assert set(members.ravel()) == {0, 1} and (members.sum(1) == info.examples).all()
    expected = 2000 * np.append(stats.binom.pmf(range(5), 10, 0.2), stats.binom.sf(4, 10, 0.2))
    assert stats.chisquare(np.bincount(np.minimum(info.examples, 5)), expected).pvalue > 0.01
    assert np.abs(members.mean(0) - 0.2).max() < 0.03


@pytest.mark.parametrize("people", [None, np.arange(9) % 4])
def test_a_client_among_others_draws_as_it_would_alone(people):
    def noisy(data, people, **options):
        terms = {"sample_rate": 0.7, "clip": 1.0, "noise_multiplier": 0, "people": people} | options
        dropped = lambda w, row, key: w[row] * jax.random.uniform(key)
        return jax.jit(lambda: privacy.gradient(KEY, dropped, jnp.zeros(9), data, **terms)[0])()

    own = np.array([1, 4, 5, 6, 8])
    alone = noisy(own, None if people is None else 100 - people[own])
    assert_close(noisy(np.arange(9), people, rows=np.r_[own, -1, -1]), alone, 1e-6)
    assert np.count_nonzero(alone) > 1


@pytest.mark.cpu
def test_a_person_s_rows_may_lie_on_several_devices_and_each_device_may_be_a_client():
    x, y, people, _, _ = problem(3)
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    step = functools.partial(privacy.gradient, KEY, loss, W, clip=1.0, microbatch=4, **WHOLE)
    divided = jax.NamedSharding(mesh, jax.P("d"))
    together = jax.jit(lambda *data: step(data, people=people, sharding=divided)[0])(x, y)
    assert_close(together, by_hand(x, y, people, 1)[2].mean(0))

    client = lambda x, y, people: step((x, y), people=people)[0][None]
    apart = jax.jit(jax.shard_map(client, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")))(x, y, people)
    quarters = zip(*(np.split(array, 4) for array in (x, y, people)), strict=True)
    assert_close(apart, np.array([by_hand(*quarter, 1)[2].mean(0) for quarter in quarters]))


@pytest.mark.parametrize(
    ("people", "message"),
    [([0, 1], "each of the 3 rows"), (["a", "b", "a"], "whole number"), ([0.0, 1, 2], "float"), ([0, 2**32, 1], "32")],
)
def test_mistakes_are_named(people, message):
    with pytest.raises(ValueError, match=f"people must .*{message}.* numbers them"):
        privacy.gradient(KEY, loss, W, (normal(3, 5), normal(3)), people=people, clip=1.0, **WHOLE)
