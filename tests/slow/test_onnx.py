import collections
import json
import logging
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from PIL import Image

import robustlr
from robustlr import data, deploy, training
from robustlr.cli import main
from tests.helpers import ROOT, assert_close, convolve, low_rank, normal
from tests.pictures import CLASSES, drawn, write_folder
from tests.text import checkpoint
from tests.text_runs import TEXTS, text_run

pytestmark = pytest.mark.slow

MODELS = "tests.training.user_models"
PROGRAMS = re.findall(r"```py\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.S)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(path):
    """The file's function and the count of each operator. It must be valid, with standard operators only."""
    import onnx
    import onnxruntime

    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert [opset.domain for opset in model.opset_import] == [""]
    session, names = onnxruntime.InferenceSession(path), [each.name for each in model.graph.input]
    counts = collections.Counter(node.op_type for node in model.graph.node)
    return lambda *xs: session.run(None, dict(zip(names, map(np.asarray, xs), strict=True))), counts


def exported(model, params, *inputs, out="out", **options):
    return opened(training.export(model, out, params=params, inputs=inputs, formats="onnx", **options)["onnx"])


@pytest.mark.parametrize("model", ["cnn", "smooth-cnn", "vit-16-1-2-32-8", f"{MODELS}:pooled", f"{MODELS}:dropping"])
def test_the_manual_s_onnx_program_agrees_with_predict_on_a_raw_photo(tmp_path, capfd, model):
    options = {"model": model, "image_size": 16, "rank": 3, "epochs": 1, "batch_size": 8, "attack_examples": 0}
    photos = write_folder(tmp_path / "photos")
    if model == "cnn":  # Pictures of mixed proportions are padded.
        write_folder(photos, range(9), height=20, width=9)
    training.train(training.Config(data=photos, **options), "runs/photos", progress=False)
    training.export("runs/photos", formats="onnx")
    assert jnp.cumsum.__module__.startswith("jax.")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(drawn(1, 300, 200)).save("photo.jpg", exif=exif)

    exec(PROGRAMS[0], found := {})
    expected = training.predict("runs/photos", "photo.jpg").logits
    assert_close(found["logits"], expected)
    assert_close(found["session"].run(None, {"x": found["x"].repeat(5, 0)})[0], np.repeat(expected, 5, 0))
    assert "Removing initializer" not in capfd.readouterr().err
    assert found["recipe"]["fit"] == ("pad" if model == "cnn" else "stretch")
    assert found["facts"]["classes"] == list(CLASSES)
    assert found["facts"] == json.loads((tmp_path / "runs/photos/export/model.json").read_text())["data"]


def test_an_adaptive_ode_is_exported_on_a_fixed_grid(tmp_path):
    import onnxruntime

    options = {"model": "ode-mlp", "width": 0.25, "solver": "bosh3", "method": "dense", "batch_size": 1024}
    training.train(training.Config(epochs=1, attack_examples=0, **options), tmp_path, progress=False)
    with pytest.raises(ValueError, match=r"adaptive solver bosh3 .* --rk4-steps"):
        training.export(tmp_path)
    paths, x = training.export(tmp_path, rk4_steps=4), data.load("digits").test.inputs()[:5]
    (logits,) = onnxruntime.InferenceSession(paths["onnx"]).run(None, {"x": x})
    assert_close([logits, training.load(paths["safetensors"])(x)], 2 * [training.load(tmp_path, rk4_steps=4)(x)])
    with pytest.raises(ValueError, match="with another solver"):
        training.export(tmp_path, formats="safetensors")


def test_convolutions_and_pooling_of_any_rank_and_layout_agree_with_jax():
    def convolved(x, kernel, layout, strides, padding, **options):
        kernel = np.random.default_rng(kernel).normal(size=kernel).astype(np.float32) / 4
        return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout, **options)

    def model(_, volume):  # [batch, 5, 6, 7, 4]
        line, image, first = volume[:, :, 0, 0], volume[:, 0], volume.transpose(0, 4, 1, 2, 3)
        in_1d, in_3d = ("NWC", "WIO", "NWC"), ("NDHWC", "DHWIO", "NDHWC")
        results = [
            convolved(line, (3, 4, 2), in_1d, (2,), "SAME"),
            convolved(line, (3, 4, 2), in_1d, (1,), [(2, 3)], lhs_dilation=(2,)),
            convolved(line, (2, 4, 3), ("NWC", "OIW", "NCW"), (2,), [(-1, 2)], lhs_dilation=(3,)),
            convolved(image, (2, 3, 5, 4), ("NHWC", "HWOI", "NHWC"), (2, 1), [(1, 0), (0, 1)], lhs_dilation=(1, 2)),
            convolved(volume, (3, 2, 3, 2, 6), in_3d, (2, 1, 2), "SAME", rhs_dilation=(2, 1, 1), feature_group_count=2),
            convolved(volume, (3, 4, 2, 4, 3), in_3d, (1, 1, 1), [(2, 1), (2, 2), (1, 1)], lhs_dilation=(2, 2, 3)),
            convolved(first, (3, 4, 2, 3, 1), ("NCDHW", "OIDHW", "NCDHW"), (1, 2, 1), "VALID"),
            nnx.max_pool(volume, (2, 3, 2), (2, 2, 1), "SAME"),
            nnx.avg_pool(volume, (2, 2, 2), (2, 2, 2)),
            nnx.max_pool(line, (2,), (2,), "SAME"),
        ]
        return jnp.concatenate([each.reshape(each.shape[0], -1) for each in results], 1)

    run, _ = exported(model, {}, normal(3, 5, 6, 7, 4))
    np.testing.assert_allclose(run(x := normal(1, 5, 6, 7, 4))[0], model({}, x), atol=1e-4)
    assert logging.getLogger("onnx_ir.serde").level == logging.NOTSET


def test_indexing_and_products_agree_with_jax_at_other_sizes():
    def model(w, x, ids):  # [batch, length, 6] and [batch, length]
        batch, length = ids.shape
        return [
            *(w[ids], w[:, ids % 6], w[ids - 7], jnp.take(w, ids + 3, axis=0, mode="clip")),
            *(x[:, 0], x[:, -1], x[:, 1:], x[:, ::2], x[..., 1:5:3], x[:, : length // 2], *jnp.split(x, [2], -1)),
            jnp.take_along_axis(x, ids[:, :1, None] % 2, 1),
            jnp.einsum("blc,kc->kbl", x, w),
            jnp.einsum("kc,blc->blk", w, x),
            jnp.einsum("blc,bmc->bml", x, x[:, 1:]),
            jnp.einsum("blc,blc->b", x, x),
            x @ w[0],
            x.reshape(batch * length, 2, 3).transpose(1, 0, 2).reshape(2 * length, 3 * batch),
            jnp.pad(x, [(0, 0), (2, 1), (0, 0)], constant_values=3).mean(1) / length,
            jnp.where(jnp.tri(length, dtype=bool) & (ids[:, None] != 2), x.max(-1)[..., None] ** 5, -1),
            jnp.broadcast_to(w[1], (batch, length, 6)),
            ids.cumsum(1) // 2,
            jnp.argmax(x, -1),
        ]

    def inputs(batch, length):
        return normal(batch, length, 6), np.random.default_rng(0).integers(7, size=(batch, length), dtype=np.int32)

    run, _ = exported(model, w := normal(7, 6), *inputs(2, 4), axes={"x": {1: "length"}, "ids": {1: "length"}})
    assert_close(run(*inputs(3, 7)), jax.jit(model)(w, *inputs(3, 7)))


def test_layers_become_single_operators_and_near_misses_do_not():
    layers = [nnx.LayerNorm(8, use_fast_variance=fast, rngs=nnx.Rngs(0)) for fast in (True, False)]
    layers += [nnx.RMSNorm(8, rngs=nnx.Rngs(0)), nnx.LayerNorm(8, reduction_axes=1, rngs=nnx.Rngs(0))]
    graphdef, params = nnx.split(nnx.List(layers))

    def model(params, x):
        outputs = [layer(x + index) for index, layer in enumerate(nnx.merge(graphdef, params))]
        outputs += [jax.nn.gelu(x), jax.nn.gelu(x, approximate=False), 0.5 * x * (1 + lax.erf(x / 1.5))]
        return [*outputs, jax.nn.softmax(x), jax.nn.softmax(x, 1), jax.nn.softmax(jnp.where(x > 1, x, -1e35))]

    params = jax.tree.map(lambda leaf: normal(*leaf.shape), params)
    run, counts = exported(model, params, normal(2, 8, 8))
    assert_close(run(x := normal(3, 8, 8)), model(params, x))
    assert [counts[op] for op in ("LayerNormalization", "ReduceMean", "Gelu", "Softmax")] == [2, 1, 2, 2]


def test_a_factorised_convolution_takes_in_its_batch_norm_and_keeps_one_order_of_axes():
    def model(params, x):
        x = convolve((x - 0.5) / normal(3), params["first"])
        return (x + jax.nn.relu((convolve(x, params["conv"]) - normal(32)) * normal(32, seed=1) + 1)).mean((1, 2))

    x, params = normal(2, 6, 6, 3), {"first": normal(3, 3, 3, 32), "conv": normal(3, 3, 32, 32) / 17}
    params = robustlr.factorize(model, params, x, rank=17, where="conv")
    run, counts = exported(model, params, x)
    assert_close(run(x)[0], expected := robustlr.factored(model)(params, x))
    assert [counts[op] for op in ("Conv", "Transpose", "Add", "Mul")] == [4, 2, 1, 0]
    size = Path("out/model.onnx").stat().st_size
    assert_close(exported(model, params, x, quantize="int8")[0](x)[0], expected, 0.02)
    assert Path("out/model.onnx").stat().st_size < size - 2.5 * 9 * 17 * 17


def test_a_scan_s_layers_take_the_bytes_of_their_own_ranks_and_bfloat16_runs_in_floats():
    def model(layers, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), x.sum(1)), x, layers)

    layers = robustlr.Stacked([low_rank(np.eye(rank), 200, 200, seed=rank) for rank in (2, 20)])
    run, _ = exported(model, layers, normal(2, 200))
    assert_close(tuple(run(x := normal(3, 200))), model(layers.dense(), x))
    assert Path("out/model.onnx").stat().st_size < 4 * 400 * 22 + 3000
    narrow = layers.dense().astype(jnp.bfloat16)
    run, _ = exported(model, narrow, x.astype(jnp.bfloat16), out="narrow")
    assert_close(run(x)[0], model(layers.dense(), x)[0], 0.02)


@pytest.mark.parametrize("rank", [None, 40])
def test_a_tied_table_is_stored_once_in_floats_and_in_eight_bits(rank, capfd):
    def model(table, ids):
        return jnp.tanh(table[ids]) @ table.T

    table = normal(1000, 128) * np.geomspace(0.01, 1, 1000, dtype=np.float32)[:, None]
    ids = np.random.default_rng(0).integers(1000, size=(4, 9))
    params = low_rank(30 * np.eye(rank), 1000, 128) if rank else table
    count, handlers = 1128 * rank if rank else table.size, list(logging.root.handlers)
    for quantize, each, tolerance in (("none", 4, 1e-4), ("int8", 1, 0.03)):
        run, counts = exported(model, params, ids, quantize=quantize)
        assert_close(run(ids)[0], robustlr.factored(model)(params, ids), tolerance)
        assert each * count < Path("out/model.onnx").stat().st_size < each * count + 8000
    assert counts["MatMulInteger"] and logging.root.handlers == handlers and not capfd.readouterr().err


def test_a_product_whose_inputs_have_outliers_is_stored_in_integers_and_run_in_floats():
    def model(params, x):
        return x @ params[0], (x * np.float32([1e3] + [1] * 63) ** (x > 2)) @ params[1]

    params, x = [normal(64, 64), normal(64, 64, seed=1)], normal(60, 64)
    run, counts = exported(model, params, x, quantize="int8")
    assert (counts["MatMulInteger"], counts["MatMul"]) == (1, 1) and Path("out/model.onnx").stat().st_size < 3 * 64 * 64
    assert np.median(np.abs(run(x)[1] - model(params, x)[1])) < 0.1


@pytest.mark.parametrize(
    ("family", "head"),
    [(family, "stock") for family in ("bert", "roberta", "distilbert", "gpt2")]
    + [("bert", "mean"), ("gpt2", "language-model"), ("llama", "language-model")],
)
def test_a_text_run_ships_for_any_batch_and_length(family, head):
    run = text_run(Path("run"), family, head)
    model, shipment = training.load(run), deploy.ship(deploy.open_run(run))
    for x in (model.tokenize(TEXTS), model.tokenize(["good"], ["a film"])):
        assert_close(shipment.apply(x), model(x))
    _, counts = opened(shipment.write("out"))
    assert counts["Softmax"] == 1 and counts["Gelu"] == (family != "llama") and counts.total() < 130


def test_the_manual_s_text_program_runs_a_compressed_run_s_file_which_is_int8_by_default(capsys):
    Path("runs").mkdir()
    run = text_run(Path("runs/reviews"), "distilbert", quantize="int8")
    assert main(["export", str(run)]) == 0
    assert "weights are int8. The other formats keep floats." in capsys.readouterr().out
    exec(PROGRAMS[1], found := {})
    assert_close(found["logits"], training.load(run)(found["texts"]), 0.02)
    assert found["card"]["quantize"] == "int8"
    assert deploy.ship(deploy.open_run(run), quantize="int8").content == (run / "export/model.onnx").read_bytes()


def test_a_federated_text_run_is_merged_and_exported(tmp_path):
    checkpoint(tmp_path / "bert")
    run = ROOT / "tests/stored/federated-run-1"
    paths, model = training.export(run, "out"), training.load(run)
    tokens = model.text.tokenize(TEXTS)
    found = opened(paths["onnx"])[0](*(tokens[name].astype(np.int64) for name in ("ids", "mask", "types")))[0]
    assert_close([found, training.load("out")(TEXTS)], 2 * [model(TEXTS)])
