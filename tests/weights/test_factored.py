"""`factored` gives the dense model's outputs and gradients, and never forms a dense kernel."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import robustlr
from robustlr.weights._lowrank import factors_in
from tests.helpers import KEY, assert_close, convnet, convnet_params, equations, everything, low_rank, normal


def check(apply_fn, params, *inputs, kernels, tolerance=1e-4):
    factors = robustlr.factorize(apply_fn, params, *inputs, rank=lambda _: 2, capacity=2, where=everything)
    assert len(factors_in(factors)) == kernels

    def loss_of(model):
        return jax.value_and_grad(lambda p: jnp.sin(jax.tree.leaves(model(p, *inputs))[0].astype("float32")).sum())

    ours = loss_of(robustlr.factored(apply_fn))
    dense = loss_of(lambda p, *xs: apply_fn(robustlr.densify(p), *xs))
    assert_close(jax.jit(ours)(factors), jax.jit(dense)(factors), tolerance)
    sizes = {var.aval.size for eqn in equations(jax.make_jaxpr(ours)(factors).jaxpr) for var in eqn.outvars}
    assert not sizes & {math.prod(w.shape) for w in factors_in(factors).values()}


PLAIN = {
    "matmul": ((13, 11), (5, 13), lambda w, x: x @ w),
    "kernel on the left": ((11, 13), (13, 5), lambda w, x: w @ x),
    "one vector": ((11, 13), (13,), lambda w, x: w @ x),
    "transposed": ((11, 13), (3, 5, 13), lambda w, x: x @ w.T),
    "tied": ((13, 11), (5, 13), lambda w, x: jnp.tanh(x @ w) @ w.T),
    "heads out": ((13, 3, 7), (5, 13), lambda w, x: jnp.einsum("bi,ihd->bhd", x, w)),
    "heads in, crossed": ((3, 7, 13), (5, 7, 3), lambda w, x: jnp.einsum("bdh,hdo->bo", x, w)),
    "input in the middle": ((3, 13, 7), (5, 13), lambda w, x: jnp.einsum("bi,hid->hbd", x, w)),
    "reshaped": ((13, 21), (5, 13), lambda w, x: jnp.einsum("bi,idh->bdh", x, w.reshape(13, 3, 7).swapaxes(1, 2))),
    "shuffled": ((3, 13, 7), (5, 13), lambda w, x: x @ w.transpose(1, 2, 0).reshape(13, 21)),
    "expanded": ((13, 11), (5, 13), lambda w, x: x @ w[None].squeeze(0)),
    "stopped": ((13, 11), (5, 13), lambda w, x: x @ lax.stop_gradient(w) * (x @ w)),
    "jit": ((13, 11), (5, 13), jax.jit(lambda w, x: x @ jax.jit(jnp.transpose)(w.T))),
    "remat": ((13, 11), (5, 13), jax.checkpoint(lambda w, x: jnp.tanh(x @ w))),
    "out of remat": ((13, 11), (5, 13), lambda w, x: x @ jax.checkpoint(jnp.transpose)(w).T),
    "vmap": ((13, 11), (5, 13), jax.vmap(lambda w, x: x @ w, (None, 0))),
    "custom_jvp": ((13, 11), (5, 13), lambda w, x: jax.nn.relu(x @ w)),
    "fori_loop": ((13, 13), (5, 13), lambda w, x: lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ w), x)),
    "scan": ((13, 13), (3, 13), lambda w, x: lax.scan(lambda h, u: (h @ w + u, h), x[0], x, reverse=True)[1]),
    "input gradient": ((13, 11), (5, 13), lambda w, x: jax.grad(lambda x: jnp.sin(x @ w).sum())(x)),
}


@pytest.mark.parametrize("name", PLAIN)
def test_plain_jax(name):
    shape, x_shape, fn = PLAIN[name]
    check(lambda p, x: fn(p["w"], x), {"w": normal(*shape) / 4}, normal(*x_shape), kernels=1)


class Mixed(nn.Module):
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(11, (3, 3), strides=2, use_bias=False, dtype=self.dtype)(x)
        x = nn.Dropout(0.2, deterministic=False)(nn.BatchNorm(use_running_average=False, dtype=self.dtype)(x))
        x = nn.ConvTranspose(13, (2, 2), strides=(2, 2), dtype=self.dtype)(x).reshape(len(x), -1, 13)
        x = x + nn.MultiHeadDotProductAttention(num_heads=3, qkv_features=15, dtype=self.dtype)(x)
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        return nn.remat(nn.Dense)(7, kernel_init=boxed, dtype=self.dtype)(x)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_linen_with_attention_batch_norm_dropout_and_remat(dtype, tolerance):
    model, x = Mixed(dtype), normal(2, 4, 4, 5)
    variables = jax.jit(model.init)(KEY, x)

    def apply_fn(params, x):
        return model.apply({**variables, "params": params}, x, mutable="batch_stats", rngs={"dropout": KEY})

    check(apply_fn, variables["params"], x, kernels=7, tolerance=tolerance)


def test_linen_rnn():
    model, x = nn.RNN(nn.GRUCell(7)), normal(2, 3, 5)
    check(model.apply, jax.jit(model.init)(KEY, x), x, kernels=6)


class Sequence(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(3, 13, 15, decode=False, rngs=rngs)
        self.einsum = nnx.Einsum("bti,io->bto", (13, 11), rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(11, 7, rngs=rngs))

    def __call__(self, x):
        return self.rnn(nnx.remat(lambda layer, x: layer(x))(self.einsum, self.attention(x)))


def test_nnx_with_attention_remat_and_rnn():
    graphdef, params, rest = nnx.split(Sequence(nnx.Rngs(0)), nnx.Param, ...)
    check(lambda p, rest, x: nnx.merge(graphdef, p, rest, copy=True)(x), params, rest, normal(2, 4, 13), kernels=7)


axis = st.tuples(*(st.integers(*limits) for limits in [(1, 3), (1, 3), (-1, 3), (0, 2), (1, 2), (1, 2)]))


@given(st.lists(axis, min_size=1, max_size=3), st.booleans(), st.sampled_from(["auto", "native"]))
def test_convolutions_of_any_geometry_equal_the_dense_one(axes, channels_first, convolutions):
    window, strides, low, high, input_dilation, dilation = zip(*axes, strict=True)
    space = "XYZ"[: len(axes)]
    numbers = (
        (f"NC{space}", f"OI{space}", f"NC{space}") if channels_first else (f"N{space}C", f"{space}IO", f"N{space}C")
    )
    lengths = (7, 6, 6)[: len(axes)]
    x = normal(2, 5, *lengths) if channels_first else normal(2, *lengths, 5)
    kernel = normal(7, 5, *window) if channels_first else normal(*window, 5, 7)
    padding = list(zip(low, high, strict=True))

    def layer(w, x):
        return lax.conv_general_dilated(x, w, strides, padding, input_dilation, dilation, numbers)

    def outputs(fn, w):
        return jax.jit(jax.value_and_grad(lambda w, x: jnp.sin(fn(w, x) / 9).sum(), (0, 1)))(w, x)

    weight = robustlr.initialize(KEY, layer, kernel, x, rank=lambda _: (3, 2), capacity=3, where=everything)
    ours = robustlr.factored(layer, convolutions=convolutions)
    assert_close(outputs(ours, weight), outputs(lambda w, x: layer(w.dense(), x), weight))
    assert_close(jax.jit(ours)(kernel, x), layer(kernel, x))


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((4, 4), (2, 2), [(1, 1), (1, 1)]),
        ((3, 2), (3, 2), [(0, 0), (-1, 2)]),
        ((3, 6), (1, 3), [(2, 0), (0, 1)]),
        ((4,), (2,), [(3, 0)]),
    ],
)
def test_windows_made_of_whole_strides_equal_the_native_convolution(window, strides, padding):
    space = "XY"[: len(window)]

    def loss(w, x, padding=padding):
        numbers = f"N{space}C", f"{space}IO", f"N{space}C"
        return jnp.sin(lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=numbers) / 9).sum()

    def padded_first(w, x):  # XLA's own CPU convolution gets some negative paddings wrong.
        return loss(w, lax.pad(x, 0.0, [(*ends, 0) for ends in [(0, 0), *padding, (0, 0)]]), "VALID")

    w, x = normal(*window, 3, 5), normal(2, *(11, 8)[: len(window)], 3)
    ours, native = (jax.jit(jax.value_and_grad(fn, (0, 1)))(w, x) for fn in (robustlr.factored(loss), padded_first))
    assert_close(ours, native)


def test_a_zero_input_returns_the_bias_once():
    model, x = nn.Conv(8, (3, 3), bias_init=nn.initializers.ones), jnp.zeros((1, 4, 4, 6))
    params = robustlr.factorize(model.apply, model.init(KEY, x), x, rank=2, where="kernel")
    np.testing.assert_array_equal(robustlr.factored(model.apply)(params, x), np.ones((1, 4, 4, 8)))


def test_factors_built_by_hand_are_u_s_v_transposed():
    w, x = low_rank(normal(3, 3), 9, 7), normal(4, 9)
    assert_close(robustlr.factored(lambda w, x: x @ w)(w, x), x @ w.U @ w.S @ w.V.T)
    tucker = robustlr.Tucker(w.U, normal(2, 4, 3, 3), w.V)
    assert_close(robustlr.densify(tucker), np.einsum("ip,hwpq,oq->hwio", w.U, tucker.S, w.V))


def test_other_arguments_and_results_pass_through():
    def fn(params, x, mode, *, scale):
        return {"y": params["gain"] * scale * x @ params["w"] if mode == "on" else x, "params": params["w"], "n": 3}

    w, x = low_rank(normal(3, 3), 9, 7), normal(4, 9)
    out = robustlr.factored(fn)({"w": w, "gain": 2.0, "none": None}, x, "on", scale=3)
    assert_close(out, {"y": 6 * x @ w.dense(), "params": w, "n": 3})


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda w, x: x @ (jnp.tri(9, 7) * w), "`mul`"),
        (lambda w, x: w[jnp.array([1, 2]), jnp.array([0, 3])], "`gather`"),
        (lambda w, x: x[:, :7] @ w.reshape(7, 9), "`reshape`"),
        (lambda w, x: x[:, :3] @ w.reshape(3, 21), "other axes"),
        (lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w, lambda: -x @ w), "`cond`"),
        (lambda w, x: w.T, "another shape"),
    ],
)
def test_any_other_use_names_the_path_and_the_remedy(fn, cause):
    params = {"block": [low_rank(normal(3, 3), 9, 7)]}
    with pytest.raises(ValueError, match=f"'block/0'.*{cause}.*densify"):
        robustlr.factored(lambda p, x: fn(p["block"][0], x))(params, normal(4, 9))


@pytest.fixture(scope="module")
def net():
    x = normal(8, 6, 6, 2)
    return robustlr.factorize(convnet, convnet_params(), x, rank=3), x


def count_convolutions(fn, *args, platform):
    return jax.export.export(jax.jit(fn), platforms=[platform])(*args).mlir_module().count("stablehlo.convolution")


def test_only_the_cpu_takes_patches_and_an_outer_rewrite_undoes_the_choice(net):
    auto = robustlr.factored(convnet)
    native = robustlr.factored(auto, convolutions="native")
    assert count_convolutions(jax.grad(lambda p, x: auto(p, x).sum()), *net, platform="cpu") == 0
    assert count_convolutions(native, *net, platform="cpu") == 2
    for platform in ("tpu", "cuda"):
        assert count_convolutions(auto, *net, platform=platform) == 2
        assert count_convolutions(robustlr.factored(convnet, convolutions="patches"), *net, platform=platform) == 2
    assert_close(jax.jit(native)(*net), convnet(robustlr.densify(net[0]), net[1]))


def test_a_symbolic_batch_exports(net):
    params, x = net
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 6, 2"), x.dtype)
    exported = jax.export.export(jax.jit(lambda x: robustlr.factored(convnet)(params, x)))(batch)
    assert_close(exported.call(x[:3]), convnet(robustlr.densify(params), x[:3]))


def test_forward_mode_and_per_example_gradients(net):
    params, x = net

    def derivatives(model):
        per_example = jax.vmap(jax.grad(lambda p, x: model(p, x[None]).sum()), (None, 0))(params, x)
        return per_example, jax.jvp(model, (params, x), (params, x))

    dense = lambda p, x: convnet(robustlr.densify(p), x)
    assert_close(*(jax.jit(lambda m=m: derivatives(m))() for m in (robustlr.factored(convnet), dense)))


@pytest.mark.cpu
@pytest.mark.parametrize("how", ["explicit mesh", "shard_map"])
def test_gradients_on_a_mesh(net, how):
    params, x = net
    gradient = jax.grad(lambda p, x: jnp.sum(robustlr.factored(convnet)(p, x) ** 2))
    expected = jax.jit(gradient)(params, x)
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Explicit,))
    if how == "shard_map":
        gradient = jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    with jax.set_mesh(mesh):
        actual = jax.jit(gradient)(*jax.device_put(net, (NamedSharding(mesh, P()), NamedSharding(mesh, P("data")))))
    assert_close(actual, expected)


def test_compute_dtype_narrows_every_product_but_not_the_result(net):
    mixed = robustlr.factored(convnet, compute_dtype=jnp.bfloat16)
    products = [e for e in equations(jax.make_jaxpr(mixed)(*net).jaxpr) if e.primitive.name == "dot_general"]
    assert {var.aval.dtype.name for eqn in products for var in eqn.invars} == {"bfloat16"}
    assert jax.jit(mixed)(*net).dtype == jnp.float32
    assert_close(jax.jit(mixed)(*net), convnet(robustlr.densify(net[0]), net[1]), 0.02)


def test_bfloat16_parameters_get_float32_factors_and_keep_their_outputs_type():
    params, x = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (convnet_params(), normal(2, 6, 6, 2)))
    factors = robustlr.factorize(convnet, params, x, rank=3)
    assert factors["conv"].U.dtype == jnp.float32
    assert jax.jit(robustlr.factored(convnet))(factors, x).dtype == jnp.bfloat16


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="convolutions must be one of auto, native, patches; got 'fast'"):
        robustlr.factored(convnet, convolutions="fast")
    with pytest.raises(ValueError, match="compute_dtype must be a floating type"):
        robustlr.factored(convnet, compute_dtype=jnp.int8)
    with pytest.raises(TypeError, match="got the Flax module Linear"):
        robustlr.factored(lambda model, x: model(x))(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.ones(2))


@pytest.mark.parametrize(("shape", "padding"), [((16, 4, 8), "SAME"), ((15, 7, 9), "VALID")])
def test_wide_convolutions_take_fewer_products_and_agree_with_xlas(shape, padding):
    def model(kernel, x):
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jnp.sin(y).sum(), y

    problem = normal(3, 3, 128, 130) / 30, normal(*shape, 128)
    ours, native = (jax.jit(jax.grad(fn, (0, 1), has_aux=True)) for fn in (robustlr.factored(model), model))
    assert_close(ours(*problem), native(*problem))
    assert "f32[16,128,130]" in str(ours.trace(*problem).jaxpr)
