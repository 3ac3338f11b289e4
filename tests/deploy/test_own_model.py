"""`export` for a user's own function and parameters."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import robustlr
from robustlr import training
from robustlr.deploy import _formats
from robustlr.deploy._balance import balanced
from robustlr.weights import fold, survey
from tests.helpers import KEY, ROOT, assert_close, low_rank, mlp, mlp_params, normal

X, FORMATS = normal(2, 6), ["safetensors", "stablehlo"]


def stablehlo(paths):
    return jax.export.deserialize(bytearray(paths["stablehlo"].read_bytes())).call


def factorised():
    return mlp_params() | {"middle": low_rank(normal(3, 3), 24, 30, capacity=6)}


def adapted(params):
    return params | {"middle": robustlr.DoRA(params["middle"], normal(2, 24), normal(30, 2), magnitude=normal(30))}


@pytest.mark.parametrize(
    ("make", "middle"),
    [
        (mlp_params, 720),
        (factorised, 3 * 54),
        (lambda: adapted(mlp_params()), 720),
        (lambda: adapted(factorised()), 5 * 54),
    ],
    ids=["dense", "factorised", "adapted", "both"],
)
def test_parameters_of_any_kind_ship_at_their_least_size_and_load_again(make, middle):
    params, more = make(), normal(5, 6)
    paths = training.export(mlp, "out", params=params, inputs=(X,), formats=FORMATS)
    stored = training.load_params("out", jax.eval_shape(mlp_params))
    expected = mlp(robustlr.densify(params), more)
    assert_close([stablehlo(paths)(more), robustlr.factored(mlp)(stored, more)], 2 * [expected])
    assert json.loads(Path("out/model.json").read_text())["parameters"] == 6 * 24 + middle + 30 * 20 + 63


def test_inputs_have_their_names_and_any_size_along_the_marked_axes():
    def model(table, tokens, gain):
        return {"mean": gain * (table[tokens["ids"]] * tokens["mask"][..., None]).mean(1)}

    def inputs(batch, length):
        ids = np.random.default_rng(0).integers(9, size=(batch, length))
        return {"ids": ids, "mask": ids > 2}, normal(4)

    axes = {"ids": {1: "length"}, "mask": {1: "length"}, "gain": {0: None}}
    paths = training.export(model, "out", params=normal(9, 4), inputs=inputs(2, 3), axes=axes, formats="stablehlo")
    assert json.loads(Path("out/model.json").read_text())["inputs"] == ["ids", "mask", "gain"]
    assert_close(stablehlo(paths)(*jax.tree.leaves(inputs(3, 7))), model(normal(9, 4), *inputs(3, 7)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": None}, "needs a folder and more"),
        ({"inputs": ()}, "at least one example"),
        ({"inputs": (X, True)}, "x1 has True"),
        ({"params": {"rate": 0.1}}, "'rate' is none"),
        ({"axes": {"y": {1: "length"}}}, "the inputs are named x"),
        ({"axes": {"x": {2: "length"}}}, "axes below 2"),
        ({"axes": {"x": 1}}, "free axes of each input"),
        ({"axes": {"x": {1: "batch"}}}, "'batch' has 2 elsewhere"),
        ({"axes": {"x": {1: "width"}}}, "cannot be exported as stablehlo"),
        ({"quantize": "int8"}, "applies only to ONNX"),
        ({"quantize": "int4"}, "--quantize must be"),
        ({"rk4_steps": 2}, "is for a run"),
        ({"run": "runs/small"}, "go with an apply_fn"),
        ({"run": lambda params, x: jnp.nan * x}, "not numbers"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(changes, message):
    usual = {"run": mlp, "out": "out", "params": mlp_params(), "inputs": (X,), "formats": "stablehlo"}
    with pytest.raises((ValueError, TypeError), match=message):
        training.export(**usual | changes)
    assert not Path("out").exists()


def test_an_export_is_neither_overwritten_by_another_model_nor_read_as_one():
    params = factorised() | {"key": KEY}
    for _ in range(2):
        training.export(mlp, "out", params=params, inputs=X, formats="safetensors")
    with pytest.raises(ValueError, match="no export of this model"):
        training.export(mlp, "out", params=mlp_params(), inputs=X)
    with pytest.raises(ValueError, match=r"no params/middle of shape \(24, 31\)"):
        training.load_params("out", params | {"middle": normal(24, 31)})
    with pytest.raises(ValueError, match="training.load_params"):
        training.load("out")
    with pytest.raises(ValueError, match="export of a run"):
        training.load_params(ROOT / "tests/stored/export-1", params)


def test_a_model_past_a_format_s_limit_is_told_which_format_holds_it(monkeypatch):
    monkeypatch.setattr(_formats, "_MOST_BYTES", 1000)
    with pytest.raises(ValueError, match="only safetensors holds more than 2.1 GB"):
        training.export(mlp, "out", params=mlp_params(), inputs=X, formats=FORMATS)


def test_balanced_factors_compute_the_same_with_even_directions():
    params = mlp_params() | {"middle": low_rank(np.diag([1000.0, 1, 1, 1]), 24, 30)}
    before = fold(params, survey(mlp, params, (X,)))["middle"]
    after = balanced(before)
    assert_close(after.dense(), before.dense(), 1e-5)
    assert_close(np.linalg.norm(after.core, axis=0), np.linalg.norm(after.last, axis=1))
    assert np.linalg.norm(after.core, axis=0).min() > 3
