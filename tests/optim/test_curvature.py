import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import robustlr
from robustlr import ode, optim
from robustlr.objectives import Objective
from robustlr.optim._layer_matrices import find_blocks
from tests.helpers import KEY, assert_close, convolve, normal

X, Y = normal(8, 5), jnp.arange(8) % 3
PARAMS = {"hidden": {"kernel": normal(5, 4), "bias": normal(4)}, "head": normal(4, 3), "norm": {"scale": normal(3)}}

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def model(params, x, nudge=0):
    hidden = x @ params["hidden"]["kernel"] + params["hidden"]["bias"] + nudge
    return jnp.tanh(hidden) @ params["head"] * params["norm"]["scale"]


def loss(params, x=X, y=Y, nudge=0):
    return cross_entropy(model(params, x, nudge), y).mean()


def collect(fn, params, *args, batch_size=8):
    return jax.jit(optim.grad_and_curvature(fn, batch_size=batch_size))(params, *args)


def moments(z, e, examples):
    return z.T @ z / len(z), examples * e.T @ e


def of(curvature, path):
    return curvature.inputs[path], curvature.outputs[path]


def with_ones(z):
    return np.pad(z, [(0, 0), (0, 1)], constant_values=1)


def test_a_dense_layer_s_factors_come_with_the_gradient():
    grads, curvature, aux = optim.grad_and_curvature(lambda p: (loss(p), 7), batch_size=8, has_aux=True)(PARAMS)
    e = jax.grad(lambda nudge: loss(PARAMS, nudge=nudge))(jnp.zeros((8, 4)))
    assert_close((grads, aux), (jax.grad(loss)(PARAMS), 7))
    assert_close(of(curvature, "hidden/kernel"), moments(with_ones(X), e, 8), 1e-6)
    assert set(curvature.rows) == {"hidden/kernel", "head"} and not curvature.inputs["head"][-1].any()


@pytest.mark.parametrize(("stride", "padding"), [(1, "SAME"), (2, "VALID"), (2, ((1, 2), (0, 1)))])
def test_a_convolution_s_rows_are_its_patches(stride, padding):
    layer, x = linen.Conv(4, (3, 2), stride, padding), normal(2, 6, 5, 3)
    params = layer.init(KEY, x)["params"]
    y = layer.apply({"params": params}, x)
    _, curvature = collect(lambda p: jnp.sin(layer.apply({"params": p}, x)).sum(), params, batch_size=2)

    numbers = "NHWC", "HWIO", "NHWC"
    z = jax.lax.conv_general_dilated_patches(x, (3, 2), (stride,) * 2, padding, dimension_numbers=numbers)
    z = z.reshape(-1, 3, 6).transpose(0, 2, 1).reshape(-1, 18)
    assert_close(z @ params["kernel"].reshape(18, 4), y.reshape(-1, 4), 1e-5)
    assert_close(of(curvature, "kernel"), moments(with_ones(z), jnp.cos(y).reshape(-1, 4), 2), 1e-5)


def test_rows_are_summed_over_a_solver_s_evaluations():
    x, kernel = normal(2, 3, 3, 2), normal(3, 3, 2, 2) / 4

    def by_hand(nudges):
        states = [x]
        for nudge in nudges:
            states.append(states[-1] + jnp.tanh(convolve(states[-1], kernel) + nudge) / 3)
        return jnp.square(states[-1]).mean(), jnp.concatenate(states[:-1])

    def solved(params):
        end = ode.solve(lambda t, x: jnp.tanh(convolve(x, params["kernel"])), x, solver="euler", steps=3)
        return jnp.square(end).mean()

    e, states = jax.jit(jax.grad(by_hand, has_aux=True))(jnp.zeros((3, *x.shape)))
    z, e = convolve(states, jnp.eye(18).reshape(3, 3, 2, 18)).reshape(-1, 18), e.reshape(-1, 2)
    grads, curvature = collect(solved, {"kernel": kernel}, batch_size=2)
    assert_close(grads["kernel"].reshape(18, 2), z.T @ e, 1e-6)
    assert_close(of(curvature, "kernel"), moments(np.pad(z, [(0, 0), (0, 1)]), e, 3 * 2), 1e-6)


def factors(**options):
    fn = lambda p: jnp.square(ode.solve(lambda t, x: jnp.tanh(x @ p["kernel"] + t), X, **options)).mean()
    grads, curvature = collect(fn, {"kernel": normal(5, 5) / 3})
    return grads["kernel"], curvature.inputs["kernel"], np.trace(curvature.outputs["kernel"])


def test_the_factors_hardly_depend_on_the_grid():
    _, A, trace = factors(steps=32)
    for options in ({"steps": 2}, {"solver": "euler", "steps": 100}):
        _, other, other_trace = factors(**options)
        assert np.linalg.norm(other - A) < 0.1 * np.linalg.norm(A)
        # RK4's uneven weights give their squares a sum 10/9 times that of even ones.
        assert other_trace * (10 / 9 if "solver" in options else 1) == pytest.approx(trace, rel=0.1)


@pytest.mark.slow
def test_an_adaptive_solver_has_them_too():
    (gradient, A, trace), adaptive = factors(steps=32), factors(solver="dopri5", tolerance=1e-5)
    assert_close(adaptive[0], gradient, 1e-3)
    assert np.linalg.norm(adaptive[1] - A) < 0.3 * np.linalg.norm(A) and trace < adaptive[2] < 10 * trace


def test_a_core_s_rows_are_in_its_bases():
    params = robustlr.factorize(model, PARAMS, X, rank=1, where=lambda layer: "hidden" in layer.path)
    grads, curvature = collect(robustlr.factored(loss), params)
    weight = params["hidden"]["kernel"]
    e = jax.grad(lambda nudge: loss(robustlr.densify(params), nudge=nudge))(jnp.zeros((8, 4)))
    assert_close(grads, jax.grad(robustlr.factored(loss))(params))
    assert_close(of(curvature, "hidden/kernel"), moments(np.pad(X @ weight.U, [(0, 0), (0, 1)]), e @ weight.V, 8))


def test_a_transposed_kernel_swaps_its_sides_and_a_wide_side_is_a_diagonal():
    x, params = normal(8, 2100), {"weight": normal(3, 2100) / 50, "table": normal(4, 3)}
    _, curvature = collect(lambda p: jnp.sin(x @ p["weight"].T + p["table"][Y]).sum(), params)
    e = jnp.cos(x @ params["weight"].T + params["table"][Y])
    assert_close(of(curvature, "weight"), (np.pad(e.T @ e / 8, (0, 1)), 8 * np.square(x).sum(0)))
    assert curvature.rows == {"weight": 8, "table": 0}


def test_attention_s_kernels_pair_with_their_biases():
    layer, x = linen.MultiHeadDotProductAttention(2, qkv_features=6), normal(2, 3, 5)
    params = layer.init(KEY, x)["params"]
    blocks = {path: (block.n_in, block.n_out) for path, block in find_blocks(params).items()}
    assert blocks == {f"{name}/kernel": (5, 6) for name in ("query", "key", "value")} | {"out/kernel": (6, 5)}
    _, curvature = collect(lambda p: jnp.sin(layer.apply({"params": p}, x)).sum(), params, batch_size=2)
    assert curvature.rows == dict.fromkeys(blocks, 6)


@pytest.mark.parametrize(("method", "passes"), [("trades", 2), ("free", 1), ("n-fgsm", 1)])
def test_an_objective_s_loss_adds_rows_and_its_attack_none(method, passes):
    objective = Objective(method, eps=0.1, bounds=None, penalty="elle" if method == "n-fgsm" else None)
    step = jax.jit(
        functools.partial(objective.grad, KEY, model, PARAMS, objective.init(X), X, Y), static_argnames="curvature"
    )
    (grads, state, info), plain = step(curvature=True), step()
    assert_close((grads, state), plain[:2])
    seen = with_ones(np.concatenate([info.adversarial, X][:passes]))
    assert_close(info.curvature.inputs["hidden/kernel"], seen.T @ seen / len(seen))
    assert plain[2].curvature is None and info.curvature.batch_size == 8


@pytest.mark.cpu
@pytest.mark.parametrize("transform", ["pmap", "shard_map", "objective", "Auto", "Explicit"])
def test_devices_share_the_whole_batch_s_curvature(transform):
    expected, objective = collect(loss, PARAMS), Objective("clean", eps=0.0, bounds=None)
    each = optim.grad_and_curvature(loss, batch_size=2, axis_name="d")
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit if transform == "Explicit" else AxisType.Auto,))
    whole, rows = PartitionSpec(), PartitionSpec("d")

    def by_objective(params, x, y):
        grads, _, info = objective.grad(KEY, model, params, objective.init(x), x, y, axis_name="d", curvature=True)
        return grads, info.curvature

    if transform == "pmap":
        found = jax.pmap(each, "d", in_axes=(None, 0, 0), out_axes=None)(PARAMS, X.reshape(4, 2, 5), Y.reshape(4, 2))
    elif transform in ("shard_map", "objective"):
        fn = each if transform == "shard_map" else by_objective
        found = jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=(whole, rows, rows), out_specs=whole))(PARAMS, X, Y)
    else:
        with jax.set_mesh(mesh):
            found = collect(loss, PARAMS, *jax.device_put((X, Y), NamedSharding(mesh, rows)))
    assert_close(found, expected)
