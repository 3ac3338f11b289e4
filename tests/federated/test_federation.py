import functools
import re

import jax
import numpy as np
import optax
import pytest

import robustlr
from robustlr.federated import Federation, Rule
from robustlr.federated._rules import RULES
from tests.federated.problems import RATE, WEIGHTS, X, Y, dense_params, loss, model, round_of
from tests.helpers import KEY, assert_close, normal


@functools.cache
def adapted(dtype="float32"):
    adapt = functools.partial(robustlr.adapt, KEY, model, rank=2, alpha=4, where="kernel")
    return jax.device_get(jax.jit(adapt)(jax.tree.map(lambda w: w.astype(dtype), dense_params()), X[0]))


def merged(adapter):
    return np.asarray(adapter.base) + 2 * (np.asarray(adapter.B) @ np.asarray(adapter.A)).T


def adapters(federation, rounds, dtype="float32"):
    (params, message), run = federation.init(adapted(dtype)), round_of(federation)
    for _ in range(rounds):
        message, _ = run(params, message)
        yield jax.device_get(jax.jit(federation.model)(params, message)["kernel"])


def drift(first, last):
    return np.abs(last.A - last.A @ np.linalg.pinv(first.A) @ first.A).max()


@pytest.mark.parametrize("name", RULES)
def test_every_rule_but_fedavg_yields_the_weighted_mean_of_the_clients_kernels(name):
    federation = Federation(name, also="head")
    params, message = federation.init(adapted())
    assert_close(merged(params["kernel"]), dense_params()["kernel"])
    server, receive = jax.jit(federation.server_step), jax.jit(federation.model)
    for number in range(2):
        before = receive(params, message)
        asked = robustlr.trainable(before, parts=RULES[name].trains[message.phase], also="head")
        updates = [{path: normal(*a.shape, seed=2 * number + k) for path, a in asked.items()} for k in range(2)]
        message = server(KEY, params, message, updates, 4 * WEIGHTS)
        kernels, after = [merged(robustlr.combine(before, u)["kernel"]) for u in updates], receive(params, message)
        error = np.abs(merged(after["kernel"]) - np.average(kernels, 0, WEIGHTS)).max()
        assert error > 0.1 if name == "fedavg" else error < 1e-4
        assert_close(after["head"], np.average([update["head"] for update in updates], 0, WEIGHTS))
        A, B = np.asarray(after["kernel"].A), np.asarray(after["kernel"].B)
        if name in ("fedsvd", "fedsvd-randomized", "fixed-orthonormal", "merge-redraw", "alternation"):
            assert_close(B.T @ B if message.phase else A @ A.T, np.eye(2))
        if name == "fedsvd-balanced":
            assert_close(B.T @ B, A @ A.T)
        if name in ("flora", "merge-redraw"):
            assert not B.any()


@pytest.mark.parametrize(("period", "warmup"), [(1, 0), (2, 2)])
def test_under_sgd_fedsvd_equals_orthonormalising_once_and_never_moves_the_row_space(period, warmup):
    with jax.enable_x64():
        runs = [
            adapters(Federation(name, period=period, warmup=warmup), 7, "float64")
            for name in ("fedsvd", "orthonormalize-once")
        ]
        for number, (ours, once) in enumerate(zip(*runs, strict=True), 1):
            assert_close(merged(ours), merged(once), 1e-10)
            assert np.allclose(ours.A @ ours.A.T, np.eye(2)) == (number >= period + warmup)
        assert drift(adapted("float64")["kernel"], ours) < 1e-10 and np.abs(ours.A - once.A).max() > 1e-3


@pytest.mark.parametrize("name", [name for name, rule in RULES.items() if rule.allows_momentum])
def test_with_momentum_the_kernel_moves_by_the_mean_step_and_a_share_of_its_last(name):
    federation, bad = Federation(name, also="head", momentum=0.5), np.nan
    params, message = federation.init(adapted())
    server, last = jax.jit(federation.server_step), {}
    for number, scale in enumerate((1, 1, bad, 1, 1)):
        before, asked = federation.model(params, message), federation.requested(params, message)
        step = {path: np.asarray(normal(*x.shape, seed=number)) for path, x in asked.items()}
        updates = [{path: x + share * scale * step[path] for path, x in asked.items()} for share in (-2, 2)]
        after = federation.model(params, message := server(KEY, params, message, updates, WEIGHTS))
        if RULES[name].finish:  # It changes the factors, so compare what they add to the kernel.
            A = np.asarray(before["kernel"].A)
            step["kernel"], moved = 2 * (step.pop("kernel/B") @ A).T, {"head": after["head"] - before["head"]}
            moved["kernel"] = merged(after["kernel"]) - merged(before["kernel"])
            last["kernel"] = np.linalg.pinv(A) @ A @ last.get("kernel", 0 * step["kernel"])
        else:
            moved = {path: robustlr.trainable(after, also="head")[path] - x for path, x in asked.items()}
        if scale is bad:
            assert all(np.abs(x).max() < 1e-4 for x in moved.values())
        else:
            last |= {path: x + 0.5 * last.get(path, 0) for path, x in step.items()}
            assert_close(moved, {path: last[path] for path in moved}, 1e-3)


def test_alternation_moves_the_row_space():
    assert drift(adapted()["kernel"], list(adapters(Federation("alternation"), 3))[-1]) > 0.01


def test_a_client_rebuilds_a_from_r_by_r_coordinates_whatever_rounds_it_missed():
    federation = Federation("fedsvd")
    (params, message), run = federation.init(adapted()), round_of(federation)
    A = params["kernel"].A
    for _ in range(3):
        message, updates = run(params, message)
        _, A = robustlr.linalg.refactorize(np.average(updates["kernel/B"], 0, WEIGHTS), A)
    assert {path: array.shape for path, array in message.arrays.items()} == {"kernel/B": (9, 2), "kernel/O": (2, 2)}
    assert_close(Federation("fedsvd").model(adapted(), message)["kernel"].A, A)


def test_one_client_is_centralised_training():
    federation = Federation("fedavg", also="head")
    (params, message), run = federation.init(adapted()), round_of(federation, weights=[1, 0])
    trained = robustlr.trainable(params, also="head")
    grad = jax.jit(jax.grad(lambda trained: loss(robustlr.combine(params, trained), (X[0], Y[0]))))
    for _ in range(4):
        trained = jax.tree.map(lambda p, g: p - RATE * g, trained, grad(trained))
    assert_close(run(params, run(params, message)[0])[0].arrays, trained)


def test_the_balanced_variant_keeps_its_directions_while_b_is_zero():
    federation = Federation("fedsvd-balanced")
    params, message = federation.init(adapted())
    after = jax.jit(federation.server_step)(KEY, params, message, [{"kernel/B": np.zeros((9, 2), "float32")}])
    assert_close(after.arrays, message.arrays)


def test_mistakes_are_named():
    federation = Federation()
    params, message = federation.init(adapted())
    update = {"kernel/B": message.arrays["kernel/B"]}
    for call, text in [
        (lambda: Federation("svd"), "rule must be one of fedsvd"),
        (lambda: Federation("flora", momentum=0.5), "momentum needs a rule"),
        (lambda: Federation(momentum=1), "momentum must be"),
        (lambda: Federation(momentum=0.5).server_step(KEY, params, message, [update]), "with its velocity"),
        (lambda: Rule(trains="AB"), "trains must be a tuple"),
        (lambda: federation.init(dense_params()), "no adapters"),
        (lambda: federation.server_step(KEY, params, message, [(update, ())]), "what client_step returned first"),
        (lambda: federation.server_step(KEY, params, message, [update], [0]), "not all 0"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()


@pytest.mark.cpu
def test_private_clients_stay_apart_under_shard_map_and_a_round_lowers_for_accelerators():
    federation, keys = Federation("fedsvd", also="head"), jax.random.split(KEY)
    params, message = federation.init(adapted())

    def client(key, data):
        gradient = functools.partial(
            robustlr.privacy.gradient, data=data, sample_rate=0.5, clip=0.1, noise_multiplier=1.0, microbatch=2
        )
        return federation.client_step(key, params, message, loss, gradient, optax.sgd(RATE, 0.9), steps=2)[0]

    mesh = jax.sharding.Mesh(jax.devices()[:2], "clients")
    spec = jax.sharding.PartitionSpec("clients")
    spread = jax.shard_map(jax.vmap(client), mesh=mesh, in_specs=spec, out_specs=spec)
    assert_close(jax.tree.map(lambda x: x[1], jax.jit(spread)(keys, (X, Y))), jax.jit(client)(keys[1], (X[1], Y[1])))
    whole = jax.jit(lambda key, data: federation.server_step(key, params, message, [client(key, data)]).arrays)
    assert "HIGHEST" in jax.export.export(whole, platforms=["tpu", "cuda"])(KEY, (X[0], Y[0])).mlir_module()


def test_no_decomposition_is_batched_on_a_cpu_where_several_at_once_would_deadlock():
    federation = Federation("fedsvd")
    params, message = federation.init([adapted(), adapted()])

    def one_round(params, message):
        update = robustlr.trainable(federation.model(params, message), parts="B")
        return federation.server_step(KEY, params, message, [update])

    module = jax.jit(one_round).trace(params, message).lower(lowering_platforms=("cpu",)).as_text()
    assert set(re.findall(r'num_batch_dims = "(\d+)"', module)) == {"0"}
