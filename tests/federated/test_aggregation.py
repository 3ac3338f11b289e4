"""No client's update or weight can spoil the model."""

import jax
import numpy as np
import pytest

import robustlr
from robustlr.federated import Federation, FeDLRT, finite_clients
from tests.federated.problems import dense_params
from tests.helpers import KEY, assert_close, low_rank, normal

ADAPTED = dense_params() | {"kernel": robustlr.LoRA(normal(6, 9), normal(2, 6), normal(9, 2))}
FACTORISED = dense_params() | {"kernel": low_rank(np.diag([2, 1, 0.1]), 6, 9, capacity=6)}
ADAPTER = {"kernel/A": (2, 6), "kernel/B": (9, 2)}
BASES, CORE = {"kernel/U": (6, 6), "kernel/V": (9, 6)}, {"kernel/S": (6, 6)}


def update(shapes, seed=0):
    return {path: np.asarray(normal(*shape, seed=seed)) for path, shape in shapes.items()}


@pytest.mark.parametrize(
    ("federation", "start", "exchanges"),
    [
        (Federation("fedsvd", also="head"), ADAPTED, [{"kernel/B": (9, 2), "head": (9, 3)}]),
        (Federation("flora"), ADAPTED, [ADAPTER]),
        (FeDLRT(), FACTORISED, [BASES, CORE]),
    ],
    ids=["fedsvd", "flora", "fedlrt"],
)
def test_unusable_clients_are_left_out_and_with_none_left_the_model_stays(federation, start, exchanges):
    params, first = federation.init(start)
    sent = [[update(shapes, seed) for seed in (1, 2)] for shapes in exchanges]

    @jax.jit
    def after(weights, added):
        message = first
        for updates in sent:
            updates = [{path: array + added[i] for path, array in each.items()} for i, each in enumerate(updates)]
            message = federation.server_step(KEY, params, message, updates, weights)
        return robustlr.densify(federation.model(params, message))

    def run(weights, added=(0, 0)):
        return after(np.float32(weights), np.float32(added))

    alone = run([1, 0])
    assert np.abs(alone["kernel"] - start["kernel"].dense()).max() > 0.1
    for weight, added in [(0, np.nan), (3, np.nan), (3, np.inf), (3, 1e30), (-1, 0), (np.nan, 0), (np.inf, 0)]:
        assert_close(run([1, weight], [0, added]), alone)
    for case in [([0, 0],), ([-1, np.nan],), ([1, 1], [np.nan, np.inf])]:
        assert_close(run(*case), robustlr.densify(start))


def test_outside_jit_bad_weights_and_ranks_are_refused_and_a_lost_client_is_named():
    federation = Federation("fedavg")
    params, message = federation.init(ADAPTED)
    good, lower = update(ADAPTER), update({"kernel/A": (1, 6), "kernel/B": (9, 1)})
    broken = good | {"kernel/A": np.full((2, 6), np.nan, "float32")}

    def step(updates, weights=None):
        return federation.server_step(KEY, params, message, updates, weights)

    for weights in ([0, 0], [2, -1], [1, np.nan], [1, np.inf], [1]):
        with pytest.raises(ValueError, match="weights must be 2 finite numbers"):
            step([good, good], weights)
    for updates in ([good, lower], [lower], jax.tree.map(lambda array: array[None], lower), good):
        with pytest.raises(ValueError, match="rank of the common start"):
            step(updates)
    with pytest.warns(RuntimeWarning, match=r"Updates \[1\] are not finite"):
        assert_close(step([good, broken], [1, 3_000_000_000]).arrays, good)
    assert finite_clients([good, broken]).tolist() == [True, False]
