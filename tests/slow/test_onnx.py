import json
import logging
import re

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from PIL import Image

from robustlr import data, training
from robustlr.deploy._export import _for_any_batch, _to_stablehlo
from robustlr.deploy._onnx import to_onnx
from tests.helpers import ROOT, assert_close
from tests.pictures import CLASSES, drawn, write_folder

pytestmark = pytest.mark.slow

MODELS = "tests.training.user_models"


@pytest.mark.parametrize("model", ["cnn", "smooth-cnn", "vit-16-1-2-32-8", f"{MODELS}:pooled", f"{MODELS}:dropping"])
def test_the_manual_s_onnx_program_agrees_with_predict_on_a_raw_photo(tmp_path, monkeypatch, capfd, model):
    monkeypatch.chdir(tmp_path)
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

    (program,), found = re.findall(r"```py\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.S), {}
    exec(program, found)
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
    rng = np.random.default_rng(0)

    def convolved(x, kernel, layout, strides, padding, **options):
        kernel = rng.normal(size=kernel).astype(np.float32) / 4
        return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout, **options)

    def model(volume):  # [batch, 5, 6, 7, 4]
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

    traced = _for_any_batch(lambda _, __, x: model(x), None, None, (5, 6, 7, 4))
    (_, exported), (_, reference) = to_onnx(traced, {}), _to_stablehlo(traced)
    for count in (1, 3):
        x = rng.normal(size=(count, 5, 6, 7, 4)).astype(np.float32)
        np.testing.assert_allclose(exported(x), reference(x), atol=1e-4)
    assert logging.getLogger("onnx_ir.serde").level == logging.NOTSET
