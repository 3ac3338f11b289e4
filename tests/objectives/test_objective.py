import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import robustlr
from robustlr import regularizers
from robustlr.objectives import FGSM, PGD, HalfBatch, Objective
from robustlr.objectives._objective import METHODS
from tests.helpers import KEY, assert_close, normal
from tests.objectives.problems import (
    EPS,
    PARAMS,
    X,
    Y,
    cross_entropy,
    first_step,
    input_gradient,
    model,
    plain_gradient,
)

PENALTIES = ["elle", "gradalign", "llr", "cure"]
LONE_LOGIT = {"apply_fn": lambda params, x: model(params, x)[:, :1], "loss": lambda z, y: (z[:, 0] - y) ** 2}


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.first, self.middle, self.head = (nnx.Linear(*n, rngs=rngs) for n in [(5, 16), (16, 16), (16, 3)])
        self.norm, self.dropout = nnx.BatchNorm(16, momentum=0.9, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.middle(self.dropout(jnp.tanh(self.norm(self.first(x)))))))


GRAPH, WEIGHTS, REST = nnx.split(Stateful(nnx.Rngs(0)), nnx.Param, ...)


def forward(params, rest, x, dropout=True):
    module = nnx.merge(GRAPH, params, rest, copy=True)
    module.dropout.deterministic = not dropout
    return module(x), nnx.state(module, nnx.Not(nnx.Param))


def stateful_grad(objective, params, state, x=X, y=Y, **options):
    steady = robustlr.factored(functools.partial(forward, dropout=False))
    return objective.grad(
        KEY, robustlr.factored(forward), params, state, x, y, model_state=REST, penalty_fn=steady, **options
    )


def statistics(rest):
    return rest["norm"]["mean"][...], rest["norm"]["var"][...], rest["dropout"]["rngs"]["count"][...]


@pytest.mark.parametrize(
    ("method", "penalty"), [("n-fgsm", "elle"), ("free", "gradalign"), ("trades", "llr"), ("clean", "cure")]
)
def test_statistics_move_once_a_step_on_factors_and_a_penalty_adds_to_the_gradient(method, penalty):
    params = robustlr.factorize(forward, WEIGHTS, REST, X, rank=2)

    @jax.jit
    def step(weight):
        objective = Objective(method, eps=EPS, penalty=penalty, weight=weight)
        grads, _, info = stateful_grad(objective, params, objective.init(X))
        return grads, info, robustlr.factored(forward)(params, REST, info.adversarial)

    grads, info, (logits, once) = step(0.0)
    assert_close((info.logits, statistics(info.model_state)), (logits, statistics(once)))
    assert statistics(once)[2] == 1
    added = optax.tree.norm(optax.tree.sub(step(1e3)[0], grads))
    assert added > 1e-4


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_every_penalty_and_a_batch_of_one(method):
    for penalty in PENALTIES:
        objective = Objective(method, eps=EPS, penalty=f"{penalty}-a")
        step = functools.partial(objective.grad, KEY, model)
        grads, state, _ = jax.eval_shape(step, PARAMS, objective.init(X[:1]), X[:1], Y[:1])
        assert jax.tree.map(jnp.shape, (grads, state)) == jax.tree.map(jnp.shape, (PARAMS, objective.init(X[:1])))


def test_a_batch_of_one_has_its_gradient():
    grads, info = first_step("n-fgsm", X[:1], Y[:1], penalty="elle-a")
    assert_close(grads, plain_gradient(info.adversarial, Y[:1]))


def test_batch_norm_and_dropout_are_no_curvature():
    objective = Objective("n-fgsm", eps=0.0, penalty="elle")
    grads, _, info = jax.jit(functools.partial(stateful_grad, objective))(WEIGHTS, objective.init(X))
    assert info.penalty == 0 and np.isfinite(optax.tree.norm(grads))
    with pytest.raises(ValueError, match="Pass penalty_fn"):
        objective.grad(KEY, forward, WEIGHTS, objective.init(X), X, Y, model_state=REST)


def test_the_gradient_is_the_method_s_plus_the_weighted_penalty_s():
    def penalty(key, loss_fn, x, y, *, eps):
        return regularizers.elle(KEY, loss_fn, x, y, eps=eps)

    error = lambda params: penalty(None, lambda x, y: cross_entropy(model(params, x), y), X, Y, eps=EPS)
    (plain, _), (grads, info) = first_step("n-fgsm"), first_step("n-fgsm", penalty=penalty, weight=500)
    value, slope = jax.jit(jax.value_and_grad(error))(PARAMS)
    assert_close((info.penalty, info.weight), (value, 500), 1e-7)
    assert_close(grads, optax.tree.add_scale(plain, 500, slope))
    assert_close(first_step("n-fgsm", penalty="elle", weight=0)[0], plain, 1e-6)


def test_a_stride_measures_the_penalty_on_every_third_example_and_its_own_attack():
    _, info = first_step("fgsm", penalty="cure", weight=1.0, stride=3)
    change = (input_gradient(info.adversarial) - input_gradient(X))[::3]
    assert_close(info.penalty, jnp.square(change).sum(1).mean())


def test_the_attack_may_see_another_mode_and_the_radius_may_rise():
    objective = Objective("fgsm", eps=optax.linear_schedule(0, EPS, 2), bounds=None)
    state = objective.init(X)
    for eps in (0, EPS / 2, EPS):
        _, state, info = objective.grad(KEY, model, PARAMS, state, X, Y, attack_fn=lambda _, x: x[:, :3])
        assert_close(info.adversarial - X, eps * np.pad(1 - 2 * np.eye(3)[Y], [(0, 0), (0, 2)]))


def test_the_noise_may_be_traced():
    points = jax.jit(
        lambda noise: Objective(FGSM(noise=noise, step=1.25), eps=EPS).grad(KEY, model, PARAMS, state, X, Y)
    )
    state = Objective("fgsm", eps=EPS).init(X)
    assert_close(points(1.0)[2].adversarial, first_step("rs-fgsm")[1].adversarial)


def test_a_loss_of_one_s_own_may_be_a_regression():
    w, y = normal(5), normal(8)
    options = {"apply_fn": lambda w, x: x @ w, "params": w, "loss": optax.squared_error, "bounds": None}
    _, info = first_step("fgsm", y=y, norm="l2", penalty="elle", **options)
    assert_close(info.loss, np.mean((abs(X @ w - y) + EPS * np.linalg.norm(w)) ** 2))


@pytest.mark.cpu
@pytest.mark.parametrize("transform", ["pmap", "shard_map"])
def test_devices_share_one_gradient_and_one_controller(transform):
    def penalty(key, loss_fn, x, y, *, eps):
        return regularizers.cure(key, loss_fn, x, y, eps=eps)

    objective = Objective("fgsm", eps=EPS, penalty=penalty)

    def step(params, x, y, axis_name="d"):
        return objective.grad(KEY, model, params, objective.init(x), x, y, axis_name=axis_name)[:2]

    if transform == "pmap":
        shared = jax.pmap(step, "d", in_axes=(None, 0, 0))(PARAMS, X.reshape(4, 2, 5), Y.reshape(4, 2))
        shared = jax.tree.map(lambda leaf: leaf[3], shared)
    else:
        mesh, whole, rows = jax.make_mesh((4,), ("d",), (AxisType.Auto,)), PartitionSpec(), PartitionSpec("d")
        shared = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(whole, rows, rows), out_specs=whole))(PARAMS, X, Y)
    assert_close(shared, jax.jit(functools.partial(step, axis_name=None))(PARAMS, X, Y))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("method", "axes", "stride"), [("n-fgsm", "Auto", 2), ("nuat", "Explicit", 1), ("half-batch", "Explicit", 2)]
)
def test_a_sharded_batch_gives_the_same_step(method, axes, stride):
    objective = Objective(method, eps=EPS, penalty="elle", stride=stride)
    mesh = jax.make_mesh((4,), ("d",), (AxisType[axes],))
    step = jax.jit(lambda x, y: objective.grad(KEY, model, PARAMS, objective.init(x), x, y)[0])
    expected = step(X, Y)
    with jax.set_mesh(mesh):
        batch = jax.device_put((X, Y), NamedSharding(mesh, PartitionSpec("d")))
        program = step.lower(*batch).compile()
        assert_close(program(*batch), expected, 1e-3)
    assert method == "nuat" or not any(word in program.as_text() for word in ("all-to-all", "all-gather", "permute"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Objective("fgsm", eps=-0.1), "eps must be at least 0"),
        (lambda: Objective("nfgsm", eps=EPS), "method must be one of fgsm, rs-fgsm, n-fgsm.*'nfgsm'"),
        (lambda: Objective("fgsm", eps=EPS, penalty="ELLE"), "penalty must be one of elle, elle-a"),
        (lambda: Objective("fgsm", eps=EPS, weight=3), "weight is that of a penalty"),
        (lambda: Objective("fgsm", eps=EPS, stride=2), "stride is that of a penalty"),
        (lambda: Objective("fgsm", eps=EPS, penalty="elle", stride=0), "stride must be"),
        (lambda: first_step("fgsm", loss=lambda z, y: cross_entropy(z, y).mean()), "one value for each example"),
        (lambda: first_step("fgsm", y=jax.nn.one_hot(Y, 3)), "one-hot"),
        (lambda: first_step("advmixup", y=jax.nn.one_hot(Y, 3)), "one-hot"),
        (lambda: first_step("fgsm", 255 * X), "divide them by 255"),
        (lambda: first_step("fgsm", penalty=lambda key, fn, x, y, eps: fn(x, y)), "must return a scalar"),
        (lambda: Objective("fgsm", eps=EPS).grad(KEY, model, PARAMS, None, X, Y), "this objective's init"),
        (lambda: first_step("gat", **LONE_LOGIT), "classes >= 2"),
        (lambda: first_step("advmixup", **LONE_LOGIT), "classes >= 2"),
        (lambda: Objective(PGD, eps=EPS), r"Write PGD\(\)"),
        (lambda: HalfBatch(std=[1, -1]), "std must be above 0"),
        (lambda: PGD(steps=0), "steps must be at least 1"),
        (lambda: FGSM(noise=-1), "noise must be at least 0"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
