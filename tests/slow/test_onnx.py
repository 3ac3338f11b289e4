import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from robustlr import data, training
from tests.helpers import ROOT, assert_close
from tests.pictures import CLASSES, drawn, write_folder

pytestmark = pytest.mark.slow

MODELS = "tests.training.user_models"


@pytest.mark.parametrize("model", ["cnn", "smooth-cnn", "vit-16-1-2-32-8", f"{MODELS}:pooled", f"{MODELS}:dropping"])
def test_the_manual_s_onnx_program_agrees_with_predict_on_a_raw_photo(tmp_path, monkeypatch, capfd, model):
    monkeypatch.chdir(tmp_path)
    options = {"model": model, "image_size": 16, "rank": 3, "epochs": 1, "batch_size": 8, "attack_examples": 0}
    training.train(training.Config(data=write_folder(tmp_path / "photos"), **options), "runs/photos", progress=False)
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
