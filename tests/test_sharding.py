"""The core on meshes: results equal one device's, and every array stays where it belongs."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import robustlr
from robustlr import models, optim, training
from robustlr._sharding import axes_of
from robustlr.optim._basis import augment
from robustlr.weights import factors_in
from tests.helpers import KEY, assert_close, assert_orthonormal, normal

pytestmark = pytest.mark.cpu

SHAPES = {"table": (40, 16), "fused": (16, 3, 4, 4), "out": (4, 4, 16), "up": (2, 16, 32), "down": (2, 32, 16)}
SPECS = {
    "table": P("model", None),
    "fused": P(None, None, "model", None),
    "out": P("model", None, None),
    "up": P(None, "data", "model"),
    "down": P(None, "model", "data"),
}
DENSE = {name: np.asarray(normal(*shape, seed=len(name))) / 4 for name, shape in SHAPES.items()}
TOKENS = np.random.default_rng(0).integers(40, size=(64, 3))
ALL = {"rank": 3, "where": lambda layer: True}


def model(params, tokens):
    """Heads and hidden units are split over `model`, and the scanned kernels over `data` too."""
    rows = {"out_sharding": P("data")} if jax.typeof(tokens).sharding.mesh.explicit_axes else {}
    x = params["table"].at[tokens].get(**rows)
    q, k, v = jnp.einsum("btd,dphk->pbthk", x, params["fused"])
    x += jnp.einsum("bthk,hkd->btd", jnp.tanh(q * k) + v, params["out"], **rows)

    def block(x, kernels):
        return x + jnp.matmul(jnp.tanh(x @ kernels[0]), kernels[1], **rows), None

    x = jax.lax.scan(block, x, (params["up"], params["down"]))[0]
    return jnp.matmul(x, params["table"].T, **rows)


def loss(params, tokens):
    return jnp.mean(jnp.sin(robustlr.factored(model)(params, tokens)))


class Mesh:
    def __init__(self, kind):
        self.mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)
        self.dense = {name: self.put(DENSE[name], spec) for name, spec in SPECS.items()}
        self.tokens = self.put(TOKENS, P("data"))

    def put(self, x, spec):
        return jax.device_put(x, NamedSharding(self.mesh, spec))

    def both(self, fn):
        """`fn(params, tokens)` on the mesh, and on one device."""
        with jax.set_mesh(self.mesh):
            result = fn(self.dense, self.tokens)
        return result, fn(jax.tree.map(jnp.asarray, DENSE), jnp.asarray(TOKENS))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return Mesh(request.param)


def axes(x):
    return ["+".join(names) for names in axes_of(x.sharding, x.ndim)]


def rows(params):
    for weight in factors_in(params).values():
        assert weight.S.sharding.is_fully_replicated and not axes(weight.U)[1] + axes(weight.V)[1]
    return {path: (axes(w.U)[0], axes(w.V)[0]) for path, w in factors_in(params).items()}


FOLLOWING = {"table": ("model", ""), "fused": ("", "model"), "out": ("model", "")}
FOLLOWING |= {f"up/{n}": ("data", "model") for n in (0, 1)} | {f"down/{n}": ("model", "data") for n in (0, 1)}


def assert_same_model(split, whole, tolerance=1e-4):
    assert_close(jax.device_get(robustlr.densify(split)), robustlr.densify(whole), tolerance)


MAKERS = {
    "svd": lambda p, x: robustlr.factorize(model, p, x, **ALL),
    "calibrated": lambda p, x: robustlr.factorize(model, p, x, calibration=x, **ALL),
    "compressed": lambda p, x: robustlr.compress(KEY, model, p, [x], compression=0.5),
    "fresh": lambda p, x: robustlr.initialize(KEY, model, jax.tree.map(shape_of, p), x, **ALL),
}


def shape_of(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)


@pytest.mark.parametrize("how", MAKERS)
def test_the_bases_follow_the_kernels_sides(mesh, how):
    split, whole = mesh.both(MAKERS[how])
    assert rows(split) == {path: FOLLOWING[path] for path in factors_in(whole)}
    assert_same_model(split, whole, 1e-3)
    for name in ("table", "out", "up", "down"):
        assert axes(robustlr.densify(split)[name]) == axes(mesh.dense[name])


def test_leaves_that_stay_dense_are_drawn_into_their_shards(mesh):
    split, whole = mesh.both(
        lambda p, x: robustlr.initialize(KEY, model, jax.tree.map(shape_of, p), x, rank=3, where="out")
    )
    assert all(axes(split[name]) == axes(mesh.dense[name]) for name in ("table", "fused", "up"))
    assert_same_model(split, whole)


@pytest.mark.parametrize("fsdp", [False, True])
def test_training_keeps_the_shardings_and_gives_one_devices_model(mesh, fsdp):
    optimizer = optim.dlrt(optax.sgd(0.5, momentum=0.9), beta=0.01, coefficient_steps=2)

    def step(params, state, tokens):
        updates, state = optimizer.update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    def train(dense, tokens):
        start = MAKERS["svd"](dense, tokens)
        params = start = robustlr.split_bases(start) if fsdp else start
        state = optimizer.init(params)
        # On an Auto mesh the partitioner is free to split any result further, unless it is told.
        kept = jax.tree.map(lambda x: x.sharding, params) if jax.typeof(tokens).sharding.mesh.auto_axes else None
        compiled = jax.jit(step, out_shardings=(kept, None))
        for _ in range(5):
            params, state = jax.block_until_ready(compiled(params, state, tokens))
        return start, params, optim.resize(params, state, headroom=1.5)[0], optim.compact(params, state)

    split, whole = mesh.both(train)
    expected = FOLLOWING
    if fsdp:
        expected = {path: ("+".join(filter(None, s)), "+".join(filter(None, s[::-1]))) for path, s in expected.items()}
    for ours, theirs in zip(split, whole, strict=True):
        assert rows(ours) == expected
        assert_same_model(ours, theirs, 1e-3)
    assert np.abs(whole[1]["out"].dense() - whole[0]["out"].dense()).max() > 0.01


@pytest.mark.parametrize(
    "options", [{}, {"start": "pissa"}, {"start": "orthonormal", "dora": True}, {"calibration": True}], ids=str
)
def test_adapters_follow_their_bases(mesh, options):
    def adapt(dense, tokens):
        given = options | {"calibration": tokens} if "calibration" in options else options
        params = robustlr.adapt(KEY, model, dense, tokens, **ALL, **given)
        return params, jax.jit(jax.grad(loss))(params, tokens)

    (split, gradient), (whole, expected) = mesh.both(adapt)
    up = split["up"].layers[1]
    assert (axes(up.base), axes(up.A), axes(up.B)) == (["data", "model"], ["", "data"], ["model", ""])
    assert axes(robustlr.densify(split)["fused"]) == axes(mesh.dense["fused"])
    assert_same_model(split, DENSE)
    assert_close(*(np.asarray(g["out"].B) @ np.asarray(p["out"].A) for g, p in ((gradient, split), (expected, whole))))


def test_a_convolution_and_experts_run_on_split_kernels(mesh):
    def net(params, x):
        out = {"out_sharding": P("data")} if jax.typeof(x).sharding.mesh.explicit_axes else {}
        axes = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
        x = jax.lax.conv_general_dilated(x, params["conv"], (1, 1), "SAME", **axes, **out).mean((1, 2))
        return jnp.einsum("ebi,eio->beo", jnp.stack([x, -x]), params["experts"], **out)

    dense, x = {"conv": normal(3, 3, 8, 12), "experts": normal(2, 12, 10)}, normal(4, 5, 5, 8)
    whole = robustlr.factorize(net, dense, x, **ALL)
    with jax.set_mesh(mesh.mesh):
        specs = {"conv": P(None, None, None, "model"), "experts": P("model")}
        inputs = mesh.put(x, P("data"))
        split = robustlr.factorize(net, jax.tree.map(mesh.put, dense, specs), inputs, **ALL)
        y = jax.jit(robustlr.factored(net))(split, inputs)
    assert rows(split) == {"conv": ("", "model"), "experts/0": ("", ""), "experts/1": ("", "")}
    assert_close(y, robustlr.factored(net)(whole, x))


def test_a_checkpoint_takes_the_templates_shardings_on_another_mesh(mesh, tmp_path):
    split, whole = mesh.both(MAKERS["svd"])
    training.save(tmp_path / "saved", split)
    other = jax.make_mesh((1, 4), ("data", "model"), axis_types=mesh.mesh.axis_types)
    shapes = {n: jax.ShapeDtypeStruct(SHAPES[n], "float32", sharding=NamedSharding(other, SPECS[n])) for n in SPECS}
    with jax.set_mesh(other):
        like = robustlr.initialize(KEY, model, shapes, jnp.asarray(TOKENS), rank=1, where=ALL["where"])
        restored = training.restore(tmp_path / "saved", like)
    assert {shard.data.shape for shard in restored["table"].U.addressable_shards} == {(10, 6)}
    assert_same_model(restored, whole)


def test_linens_metadata_places_fresh_factors():
    net, x = nn.Dense(32, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model"))), np.ones((4, 16))
    with jax.set_mesh(Mesh(AxisType.Auto).mesh):
        params = robustlr.initialize(KEY, net.apply, jax.eval_shape(net.init, KEY, x), x, **ALL)
    assert rows(params) == {"params/kernel": ("", "model")}


@pytest.mark.parametrize("own", [False, True], ids=["current rules", "the box's rules"])
def test_logical_names_place_fresh_factors_of_layers_along_the_second_axis(own):
    mesh, rules, x = Mesh(AxisType.Auto).mesh, [("embed", "data"), ("mlp", "model")], np.ones((4, 16))

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            placing = {"mesh": mesh, "rules": rules} if own else {}
            init = nn.with_logical_partitioning(nn.initializers.ones, ("embed", "mlp"), **placing)
            return nn.Dense(16, kernel_init=init)(x), None

    scanning = {"variable_axes": {"params": 1}, "metadata_params": {nn.PARTITION_NAME: "layers"}}
    net = nn.scan(Layer, split_rngs={"params": True}, length=3, **scanning)()
    with jax.set_mesh(mesh), nn.logical_axis_rules([] if own else rules):
        params = robustlr.initialize(KEY, net.apply, jax.eval_shape(net.init, KEY, x, None), x, None, **ALL)
    assert list(rows(params).values()) == [("data", "model")] * 3


@pytest.mark.parametrize("scratch_key", [None, KEY], ids=["given", "fresh"])
def test_an_nnx_model_keeps_its_partitioning(mesh, scratch_key):
    with jax.set_mesh(mesh.mesh):
        x, init = jnp.ones((4, 16)), nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        net = models.Factored(nnx.Linear(16, 32, kernel_init=init, rngs=nnx.Rngs(0)), x, scratch_key=scratch_key, **ALL)
        assert list(rows(nnx.state(net)).values()) == [("", "model")]
        optimizer, before = nnx.Optimizer(net, optim.dlrt(optax.adam(0.1)), wrt=nnx.Param), net(x).sum()
        nnx.jit(lambda net, optimizer: optimizer.update(net, nnx.grad(lambda net: net(x).sum())(net)))(net, optimizer)
        assert net(x).sum() < before
        assert list(rows(nnx.state(net)).values()) == [("", "model")]


def largest_collective(compiled):
    """The most entries in one array that crosses between devices."""
    results = re.findall(r"= (.*?) (?:all-\w+(?:-all)?|reduce-scatter|collective-\w+)(?:-start)?\(", compiled.as_text())
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]*)\]", result)]
    return max(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)


@pytest.mark.parametrize("align", [False, True])
def test_a_basis_step_gathers_no_basis(mesh, align):
    optimizer = optim.dlrt(optax.chain(optax.clip_by_global_norm(1), optax.adam(0.01)), beta=0.01, align=align)
    shape = jax.ShapeDtypeStruct((512, 256), "float32", sharding=NamedSharding(mesh.mesh, P("data", "model")))
    with jax.set_mesh(mesh.mesh):
        kernel = robustlr.initialize(KEY, lambda w, x: x @ w, shape, jnp.ones((1, 512)), **ALL)
        kernel = robustlr.split_bases(kernel)
        compiled = jax.jit(optimizer.update).lower(kernel, optimizer.init(kernel), kernel).compile()
    assert largest_collective(compiled) == 6 * 6
    assert {shard.data.shape for shard in kernel.V.addressable_shards} == {(64, 6)}


def test_a_gradient_of_too_low_a_rank_extends_a_split_basis_as_it_does_a_whole_one(mesh):
    def extended(dense, tokens):
        weight = MAKERS["svd"](dense, tokens)["up"].layers[0]
        gradient = jax.tree.map(lambda a: jnp.ones_like(a) * (jnp.arange(6) < 2), weight)
        return jax.device_get(augment({"w": weight}, {"w": gradient}, {"w": jnp.array([3, 3])})[0]["w"])

    split, whole = mesh.both(extended)
    assert_orthonormal(split)
    assert_close(*(w.U[:, :4] @ w.U[:, :4].T for w in (split, whole)))
    assert_close(*(w.V @ w.V.T for w in (split, whole)), 0.05)
