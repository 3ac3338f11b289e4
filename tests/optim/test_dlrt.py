import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import robustlr
from robustlr import optim
from robustlr.regularizers import spectral
from tests.helpers import assert_close, assert_orthonormal, convnet, convnet_params, low_rank, mlp, mlp_params, normal

X, TARGET = normal(32, 6), normal(13, 5) @ normal(5, 11) / 3
DENSE_SIZE = sum(leaf.size for leaf in mlp_params().values())


def distance(w):
    return jnp.sum((w.dense() - TARGET) ** 2) / 2


def regression(params):
    return jnp.mean((robustlr.factored(mlp)(params, X) - jnp.sin(X[:, :3])) ** 2)


@functools.cache
def factors(rank=6):
    return robustlr.factorize(mlp, mlp_params(), X, rank=rank)


def stepper(optimizer, loss, **extra):
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


def train(optimizer, loss, params, steps, state=None):
    step, state = stepper(optimizer, loss), state or optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def size(params):
    return sum(leaf.size for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize("start", [2, 9])
def test_the_rank_finds_the_target_s_from_below_and_above_under_one_compilation(start):
    weight, traces = low_rank(np.eye(start), 13, 11, capacity=11), []
    optimizer = optim.dlrt(optax.sgd(0.5), beta=0, tolerance=1e-3, max_rank=9, coefficient_steps=4)
    weight, state = train(optimizer, lambda w: traces.append(1) or distance(w), weight, 60)
    assert optim.ranks(state)[""].tolist() == [5, 5]
    assert distance(weight) < 1e-6
    assert len(traces) == 1


@pytest.mark.parametrize("idle_pass", [False, True])
def test_cycles_match_a_dense_numpy_transcription_of_the_method(idle_pass):
    rate, beta, tolerance = 0.2, 0.05, 0.2
    weight = low_rank(np.diag([2.0, 1.0]), 13, 11, capacity=11)
    U, S, V, target = (np.asarray(a, np.float64) for a in (weight.U[:, :2], weight.S[:2, :2], weight.V[:, :2], TARGET))

    def descend(U, S, V):
        deviation = S.T @ S - np.sum(S**2) / len(S) * np.eye(len(S))
        return S - rate * (U.T @ (U @ S @ V.T - target) @ V + beta * 2 * S @ deviation / np.linalg.norm(deviation))

    for _ in range(2):
        G = U @ S @ V.T - target
        wide_U, wide_V = np.linalg.qr(np.hstack([U, G @ V @ S.T]))[0], np.linalg.qr(np.hstack([V, G.T @ U @ S]))[0]
        S = wide_U.T @ U @ (S if idle_pass else descend(U, S, V)) @ V.T @ wide_V
        for _ in range(3):
            S = descend(wide_U, S, wide_V)
        P, d, Qt = np.linalg.svd(S)
        rank = max(2, sum(np.linalg.norm(d[j:]) >= tolerance * np.linalg.norm(d) for j in range(len(d))))
        U, S, V = wide_U @ P[:, :rank], np.diag(d[:rank]), wide_V @ Qt[:rank].T

    options = {"beta": beta, "tolerance": tolerance, "coefficient_steps": 3, "max_rank": 11, "idle_pass": idle_pass}
    weight, state = train(optim.dlrt(optax.sgd(rate), **options), distance, weight, 8)
    assert optim.ranks(state)[""].tolist() == [rank, rank]
    assert_close(weight.dense(), U @ S @ V.T)


def test_bases_stay_orthonormal_and_cores_and_moments_exactly_zero_outside_the_ranks():
    x = normal(8, 6, 6, 2)
    params = robustlr.factorize(convnet, convnet_params(), x, rank=4)
    optimizer = optim.dlrt(optax.adamw(0.02, weight_decay=0.5), tolerance=0.3, coefficient_steps=2)
    step = stepper(optimizer, lambda p: jnp.mean((robustlr.factored(convnet)(p, x) - 1) ** 2))
    state, seen = optimizer.init(params), set()
    for index in range(30):
        before, (params, state) = params, step(params, state)
        for path, (rows, columns) in optim.ranks(state).items():
            seen.add(int(rows))
            assert_orthonormal(params[path])
            for core in (params[path].S, optax.tree.get(state, "mu")[path], optax.tree.get(state, "nu")[path]):
                assert not core[..., rows:, :].any() and not core[..., columns:].any()
            if index % 3 == 1:  # Neither the optimizer nor its decay touches a basis.
                np.testing.assert_array_equal(params[path].U, before[path].U)
    assert seen >= {4, 8}
    assert optax.tree.get(state, "count") == 30


def test_spare_capacity_changes_nothing():
    def result(capacity):
        params = robustlr.factorize(mlp, mlp_params(), X, rank=3, capacity=capacity)
        return robustlr.densify(train(optim.dlrt(optax.sgd(0.1, 0.9), coefficient_steps=2), regression, params, 7)[0])

    assert_close(result(6), result(11))


def test_the_regulariser_lowers_the_condition_number():
    start = factors() | {"middle": low_rank(np.diag([4, 3, 2, 1, 0.5, 0.25]), 24, 30, capacity=12)}

    def condition(beta):
        optimizer = optim.dlrt(optax.adam(0.03), beta=beta, tolerance=0.0)
        params, state = train(optimizer, regression, start, 100)
        return np.linalg.cond(optim.compact(params, state)["middle"].S)

    assert condition(0.075) < 0.6 * condition(0.0)  # Rounding alone moves the ratio between 0.42 and 0.52.


def test_inner_sees_cores_with_the_penalty_added_and_gets_the_extra_arguments():
    seen = {}

    def update(grads, state, params, *, marker):
        seen.update(grads=grads, params=params, marker=marker)
        return grads, state

    params, inner = factors(), optax.GradientTransformationExtraArgs(lambda _: (), update)
    optimizer = optim.dlrt(inner, beta=0.5, also_regularize=["last"])
    optimizer.update(jax.tree.map(jnp.zeros_like, params), optimizer.init(params), params, marker="here")
    assert seen["marker"] == "here"
    assert_close(seen["params"], params | {name: params[name].S for name in ("middle", "late")})
    assert_close(seen["grads"]["late"][:6, :6], 0.5 * jax.grad(spectral)(params["late"].S[:6, :6]))
    assert_close(seen["grads"]["last"], 0.5 * jax.grad(spectral)(params["last"]))
    assert not seen["grads"]["first"].any()


def test_the_fast_path_matches_the_plain_one_and_a_due_augmentation_waits():
    optimizer = optim.dlrt(optax.adam(0.01), coefficient_steps=2)
    full = stepper(optimizer, regression)
    fast = stepper(optimizer, lambda p: regression(robustlr.freeze_bases(p)), basis_gradients=False)
    plain = quick = (factors(), optimizer.init(factors()))
    for index in range(6):
        plain, quick = full(*plain), (fast if index % 3 else full)(*quick)
    assert_close(robustlr.densify(quick[0]), robustlr.densify(plain[0]))

    waiting = fast(*fast(*fast(*fast(*quick))))
    np.testing.assert_array_equal(waiting[0]["late"].U, quick[0]["late"].U)
    assert optim.ranks(full(*waiting)[1])["late"][0] == 2 * optim.ranks(quick[1])["late"][0]


WRAPPERS = {
    "chain": (lambda o: optax.chain(optax.identity(), o), 1),
    "apply_if_finite": (lambda o: optax.apply_if_finite(o, 3), 1),
    "MultiSteps": (lambda o: optax.MultiSteps(o, 2), 2),
    "partition": (lambda o: optax.partition({"a": o}, dict.fromkeys(mlp_params(), "a")), 1),
    "inject_hyperparams": (
        lambda _: optax.inject_hyperparams(optim.dlrt)(
            optax.adam(0.01), beta=0.075, tolerance=0.5, coefficient_steps=2
        ),
        1,
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_change_nothing_and_resize_reaches_inside_them(name):
    assert_close(train_resize_and_train(*WRAPPERS[name]), train_resize_and_train(None, 1), 1e-3)


@functools.cache
def train_resize_and_train(wrap, calls):
    optimizer = optim.dlrt(optax.adam(0.01), beta=0.075, tolerance=0.5, coefficient_steps=2)
    optimizer = wrap(optimizer) if wrap else optimizer
    params, state = optim.resize(*train(optimizer, regression, factors(), 5 * calls))
    assert size(params) < size(factors())
    return robustlr.densify(optim.compact(*train(optimizer, regression, params, 2 * calls, state)))


def test_resizing_keeps_the_course_of_training_and_can_grow_again():
    optimizer = optim.dlrt(optax.sgd(0.1, 0.9), tolerance=0.5, coefficient_steps=2)
    params, state = train(optimizer, regression, factors(), 6)
    tight, tight_state = optim.resize(params, state, headroom=1)
    roomy, roomy_state = optim.resize(tight, tight_state)
    assert len(roomy["late"].S) == 2 * len(tight["late"].S) < len(params["late"].S)
    assert_orthonormal(roomy["late"])
    assert_close(robustlr.densify(tight), robustlr.densify(params))
    resized, unresized = (train(optimizer, regression, p, 2, s)[0] for p, s in ((roomy, roomy_state), (params, state)))
    assert_close(robustlr.densify(resized), robustlr.densify(unresized))


def test_compact_truncates_mid_cycle_but_never_twice():
    optimizer = optim.dlrt(optax.adam(0.01), tolerance=0.4, coefficient_steps=2)
    params, state = train(optimizer, regression, factors(), 2)
    assert optim.ranks(state)["late"][0] == 12 and len(optim.compact(params, state)["late"].S) <= 6
    params, state = train(optimizer, regression, params, 1, state)
    compacted = optim.compact(params, state)
    assert compacted["late"].S.shape == tuple(optim.ranks(state)["late"].tolist())
    assert_close(robustlr.densify(compacted), robustlr.densify(params))


@pytest.mark.parametrize("rate", [0.45, 0.6])
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_compression_is_met_to_within_one_rank(rate, scheduled):
    optimizer = optim.dlrt(optax.adam(0.01), compression=optax.linear_schedule(0.2, rate, 12) if scheduled else rate)
    compacted = optim.compact(*train(optimizer, regression, factors(8), 25))
    assert 0 <= (1 - rate) * DENSE_SIZE - size(compacted) < 24 + 30 + 17


@pytest.mark.parametrize(
    "inner",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.01, 99))),
        optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9),
        optax.partition({0: optax.lion(0.003), 1: optax.rmsprop(0.003)}, lambda p: {k: int(k == "late") for k in p}),
        optax.adagrad(0.1),
        optax.contrib.muon(0.03),
    ],
)
def test_listed_optimizers_train(inner):
    params, _ = train(optim.dlrt(inner, beta=0.01), regression, factors(), 50)
    assert regression(params) < 0.5 * regression(factors())


def test_other_optimizers_are_refused_unless_their_statistics_are_reset():
    inner = optax.adafactor(0.02, min_dim_size_to_factor=4)
    with pytest.raises(ValueError, match=r"v_row.*moments='reset'.*ScaleByAdamState"):
        optim.dlrt(inner).init(factors())
    optimizer = optim.dlrt(inner, moments="reset", tolerance=0.5)
    params, state = train(optimizer, regression, factors(), 20)
    rows = optax.tree.get(state, "v_row")
    assert not rows["late"].any() and rows["first"].all() and optax.tree.get(state, "count") == 20
    with pytest.raises(ValueError, match="resize needs the optimizer"):
        optim.resize(params, state)
    params, state = optim.resize(params, state, transform=optimizer)
    assert regression(train(optimizer, regression, params, 5, state)[0]) < regression(factors())


def test_the_fast_path_augments_under_multi_steps_when_it_counts_updates():
    optimizer = optax.MultiSteps(optim.dlrt(optax.adam(0.01)), 2)
    params, state = factors(3), optimizer.init(factors(3))
    steps = [stepper(optimizer, regression, basis_gradients=flag) for flag in (False, True)]
    for batch in range(4):
        params, state = steps[batch // 2 % 10 == 0](params, state)
    assert optim.ranks(state)["middle"].tolist() == [6, 6]


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_update_lowers_for_accelerators_at_the_highest_precision(platform):
    params = robustlr.factorize(convnet, convnet_params(), normal(1, 6, 6, 2), rank=3)
    optimizer = optim.dlrt(optax.adam(0.01))

    def update(params, state):
        return jax.tree.leaves(optimizer.update(params, state, params))

    leaves, treedef = jax.tree.flatten((params, optimizer.init(params)))
    exported = jax.export.export(jax.jit(lambda xs: update(*treedef.unflatten(xs))), platforms=[platform])(leaves)
    products = [line for line in exported.mlir_module().splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": -1}, "beta must be at least 0"),
        ({"beta": float("nan")}, "beta must be at least 0 and finite"),
        ({"tolerance": 1}, "tolerance must be at least 0 and below 1, got 1"),
        ({"compression": 90}, "compression must be at least 0 and below 1"),
        ({"compression": 0.99}, "compression is out of reach"),
        ({"compression": optax.linear_schedule(0.1, 0.99, 100)}, "compression is out of reach"),
        ({"compression": 0.5, "tolerance": 0.1}, "not both"),
        ({"coefficient_steps": 0}, "coefficient_steps must be at least 1"),
        ({"min_rank": 5, "max_rank": 4}, "min_rank must be at most max_rank"),
        ({"moments": "keep"}, "moments must be one of"),
        ({"also_regularize": ["middle"]}, r"dense kernels, from \['first', 'last'\]"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        optim.dlrt(optax.adam(0.01), **options).init(factors())


def test_misuse_is_refused():
    optimizer = optim.dlrt(optax.adam(0.01))
    params, state = factors(), optimizer.init(factors())
    with pytest.raises(ValueError, match="no LowRank or Tucker"):
        optimizer.init(mlp_params())
    with pytest.raises(ValueError, match="Linen variables dict"):
        optimizer.init({"params": params, "batch_stats": {"mean": X}})
    with pytest.raises(TypeError, match="float32 or wider"):
        optimizer.init(jax.tree.map(lambda a: a.astype(jnp.bfloat16), params))
    with pytest.raises(ValueError, match="must have orthonormal columns"):
        optimizer.init(robustlr.LowRank(normal(9, 2), jnp.eye(2), normal(8, 2)))
    with pytest.raises(TypeError, match="through robustlr.factored"):
        mlp(params, X)
    with pytest.raises(ValueError, match="needs the parameters"):
        optimizer.update(params, state)
    with pytest.raises(TypeError, match="must be True or False"):
        optimizer.update(params, state, params, basis_gradients=0)
    with pytest.raises(ValueError, match="compact is for inference"):
        optimizer.update(*(lambda small: (small, state, small))(optim.compact(params, state)))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(optim.compact)(params, state)
    with pytest.raises(TypeError, match="the state of robustlr.optim.dlrt"):
        optim.compact(params, optax.adam(0.01).init(params))
    with pytest.raises(ValueError, match="leading device axis"):
        optim.compact(*jax.tree.map(lambda a: a[None], (params, state)))
