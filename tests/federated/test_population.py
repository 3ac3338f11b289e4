import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustlr import federated
from tests.helpers import KEY

LABELS = np.repeat(["a", "b", "rare"], [600, 397, 3])


@given(st.integers(0, 1000), st.sampled_from([1, 6, 300, 500]), st.sampled_from([0.001, 0.5, 100]))
def test_a_partition_is_disjoint_and_complete_even_when_classes_run_out(seed, clients, concentration):
    parts = federated.partition(jax.random.key(seed), LABELS, clients=clients, concentration=concentration, min_size=2)
    assert sorted(np.concatenate(parts)) == list(range(1000)) and len(parts) == clients and min(map(len, parts)) >= 2


def test_shares_are_followed_and_random_ones_have_dirichlets_variance():
    parts = federated.partition(KEY, LABELS, clients=2, shares=[[0.1, 0.9], [1, 0], [0, 1]])
    assert [np.unique(LABELS[part], return_counts=True)[1].tolist() for part in parts] == [[60, 397], [540, 3]]
    labels = np.arange(200_000) % 1000
    shares = np.bincount(labels[federated.partition(KEY, labels, clients=4)[0]], minlength=1000) / 200
    assert shares.var() == pytest.approx(0.25 * 0.75 / (4 * 0.5 + 1), rel=0.15)


def test_a_schedule_has_distinct_clients_and_is_balanced_unless_uniform():
    for balanced in (True, False):
        rounds = federated.schedule(KEY, clients=7, per_round=3, rounds=100, balanced=balanced)
        assert all(len(set(chosen)) == 3 for chosen in rounds) and len(set(map(tuple, rounds))) > 20
        assert (np.ptp(np.bincount(rounds.ravel())) <= 1) == balanced


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="fewer clients"):
        federated.partition(KEY, LABELS, clients=1001)
    with pytest.raises(ValueError, match="leave client 1"):
        federated.partition(KEY, LABELS, clients=2, shares=[[1, 0]] * 3)
    with pytest.raises(ValueError, match="at most the 2 clients"):
        federated.schedule(KEY, clients=2, per_round=3, rounds=1)
