import dataclasses

import jax
import numpy as np
import optax
import pytest

import robustlr
from robustlr.federated import FeDLRT
from tests.federated.problems import RATE, WEIGHTS, X, Y, dense_params, loss, round_of
from tests.helpers import assert_close, low_rank

START = dense_params() | {"kernel": low_rank(np.diag([2, 1, 0.5]), 6, 9, capacity=6)}


def after_rounds(federation, rounds, **options):
    (params, message), run = federation.init(START), round_of(federation, **options)
    for _ in range(rounds):
        message, _ = run(params, message)
    return federation.model(params, message)["kernel"].dense()


def centralised(data_loss, calls, **options):
    """`optim.dlrt` on the kernel alone, with the paper's idle pass."""
    optimizer = robustlr.optim.dlrt(optax.sgd(RATE), coefficient_steps=2, idle_pass=True, **options)
    params = {"kernel": START["kernel"]}
    state = optimizer.init(params)

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(lambda p: data_loss(START | p))(params), state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(calls):
        params, state = step(params, state)
    return params["kernel"].dense()


def test_one_client_reproduces_robustdlrt():
    options = {"beta": 0.02, "tolerance": 0.3}
    expected = centralised(lambda params: loss(params, (X[0], Y[0])), 6, **options)
    assert_close(after_rounds(FeDLRT(**options), 2, weights=[1, 0]), expected)


def test_the_full_correction_makes_two_local_steps_centralised_ones():
    expected = centralised(
        lambda p: sum(w * loss(p, data) for w, *data in zip(WEIGHTS, X, Y, strict=True)), 3, beta=0, tolerance=0
    )
    errors = {
        name: np.abs(after_rounds(FeDLRT(tolerance=0, correction=name), 1) - expected).max()
        for name in ("none", "full")
    }
    assert errors["full"] < 1e-5 and errors["none"] > 1e-4


def test_the_simplified_correction_gives_all_clients_one_first_step_in_the_old_block():
    federation = FeDLRT(correction="simplified")
    assert federation.exchanges(1) == (1, 1)
    first, second = round_of(federation, steps=1)(*federation.init(START))[1]["kernel/S"]
    assert_close(first[:3, :3], second[:3, :3], 1e-6)
    assert np.abs(first - second).max() > 1e-3


def test_a_correction_needs_the_clients_last_update():
    federation = FeDLRT(correction="simplified")
    params, message = federation.init(START)
    with pytest.raises(ValueError, match="needs previous"):
        federation.client_step(None, params, dataclasses.replace(message, phase=1), loss, None, None, steps=1)
