import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from robustlr import training
from tests.helpers import ROOT, assert_close
from tests.pictures import CLASSES, drawn, write_folder

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model", ["cnn", "vit-16-1-2-32-8", "tests.training.user_models:pooled"])
def test_the_manual_s_onnx_program_agrees_with_predict_on_a_raw_photo(tmp_path, monkeypatch, model):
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
    assert found["facts"]["classes"] == list(CLASSES)
    assert found["facts"] == json.loads((tmp_path / "runs/photos/export/model.json").read_text())["data"]
