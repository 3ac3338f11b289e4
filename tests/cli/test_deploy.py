"""From a user's files to a model's files."""

import csv
import dataclasses
import json
import os
import shutil

import jax
import numpy as np
import pytest
import safetensors
from PIL import Image

from robustlr import data, training
from robustlr.cli import main
from robustlr.data._pictures import for_pixels
from robustlr.deploy import _formats
from robustlr.deploy._predict import as_csv
from robustlr.tasks._default_model import PHOTO_MODEL, default_model
from tests.helpers import ROOT, assert_close
from tests.pictures import CLASSES, drawn, write_folder

SMALL = {"model": "tests.training.user_models:small", "image_size": 8, "rank": 4, "epochs": 3, "batch_size": 8}
SMALL |= {"learning_rate": 0.02, "attack_examples": 0}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("deploy")
    write_folder(root / "photos" / "train", range(60))
    write_folder(root / "photos" / "test", (60, 61, 63))
    report = training.train(training.Config(data=root / "photos", **SMALL), root / "run", progress=False)
    return root, report


def test_the_report_has_the_accuracy_of_each_class(photos):
    root, report = photos
    assert report["class_accuracy"] == [
        {"class": "bus", "accuracy": 1.0, "examples": 2},
        {"class": "car", "accuracy": 1.0, "examples": 1},
        {"class": "train", "accuracy": None, "examples": 0},
    ]
    assert "Accuracy by class" in (root / "run" / "report.html").read_text()


def test_photos_get_a_pretrained_model_and_thumbnails_do_not(photos):
    models = [default_model(data.load(photos[0] / "photos", image_size=side)) for side in (64, 32)]
    assert models == [PHOTO_MODEL, "cnn"]


@pytest.mark.cpu
@pytest.mark.slow
def test_a_streamed_run_that_meets_a_damaged_file_resumes_to_the_weights_of_one_in_memory(
    photos, tmp_path, monkeypatch
):
    source = shutil.copytree(photos[0] / "photos", tmp_path / "photos")
    config = training.Config(data=source, stream=True, **SMALL)
    with monkeypatch.context() as patch:
        patch.setattr("robustlr.training._loop.epoch_summary", lambda *_: (source / "train/car/4.png").write_text(""))
        with pytest.raises(ValueError, match="Cannot read .*car/4.png"):
            training.train(config, tmp_path / "run", progress=False)
    shutil.copy(photos[0] / "photos/train/car/4.png", source / "train/car")
    training.train(config, tmp_path / "run", progress=False)
    assert_close(training.load(tmp_path / "run").params, training.load(photos[0] / "run").params, 0)


def test_predict_reads_pictures_folders_and_arrays_as_training_did(photos, tmp_path, capsys):
    root, test = photos[0], data.load(photos[0] / "photos", image_size=8).test
    np.savez(tmp_path / "more.npz", x=test.x.transpose(0, 3, 1, 2))
    files = [root / "photos/test/bus", root / "photos/test/car/61.png", tmp_path / "more.npz"]
    found = training.predict(root / "run", files, batch_size=2)
    assert_close(found.logits, np.tile(training.load(root / "run")(test.inputs()), (2, 1)))
    assert found.labels == 2 * ("bus", "bus", "car") and found.names[3] == f"{tmp_path}/more.npz:0"

    assert main(["predict", str(root / "run"), str(files[1]), "--top", "5"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert rows[0]["class"] == "car" and sum(float(row["probability"]) for row in rows) == pytest.approx(1, abs=1e-5)


def test_predict_s_table_keeps_names_and_classes_as_text_whatever_their_bytes():
    names = "-1+1.png", os.fsdecode(b"caf\xe9.png"), "a\r=1.png", " @x.png"
    text = as_csv(training.Predictions(names, np.eye(4), ("-2+3", "\t=2", "-1", "a-b")), 1)
    rows = [row[:2] for row in csv.reader(text.encode().decode().splitlines()[1:])]
    assert rows == [["'-1+1.png", "'-2+3"], [r"caf\xe9.png", "'\t=2"], [r"a\r=1.png", "-1"], ["' @x.png", "a-b"]]


@pytest.mark.parametrize(("channels", "white"), [(2, 255), (1, 1)])
def test_predict_scales_arrays_of_bytes_as_training_does(channels, white):
    pixels = np.random.default_rng(0).integers(white + 1, size=(30, 4, 5, channels), dtype=np.uint8)
    np.savez("set.npz", x_train=pixels, y_train=np.arange(30) % 2, x_test=pixels[:3], y_test=[0, 1, 0])
    dataset = data.load("set.npz")
    shape, bounds = dataset.input_shape, dataset.bounds
    model = training.Trained(lambda _, x: x[:, 0, :, 0], None, tuple("abcde"), shape, for_pixels(shape, bounds), bounds)
    np.testing.assert_array_equal(training.predict(model, "set.npz").logits, model(dataset.test.inputs()))
    with pytest.raises(ValueError, match="not finite for 'set.npz:0'"):
        training.predict(dataclasses.replace(model, apply_fn=lambda _, x: np.nan * x[:, 0, :, 0]), "set.npz")


def test_exports_agree_with_the_run_at_any_batch_size_and_describe_themselves(photos, tmp_path):
    run = photos[0] / "run"
    assert main(["export", str(run), "--format", "safetensors", "stablehlo", "--out", "out"]) == 0
    model, stored = training.load(run), training.load("out")
    compiled = jax.export.deserialize(bytearray((tmp_path / "out/model.stablehlo").read_bytes()))
    for count in (1, 7):
        x = np.stack([drawn(number, 8, 8) for number in range(count)]) / np.float32(255)
        assert_close([stored(x), compiled.call(x)], 2 * [model(x)])
    card = json.loads((tmp_path / "out/model.json").read_text())
    with safetensors.safe_open("out/model.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["robustlr"]) == card
    assert (stored.classes, stored.preprocessing) == (CLASSES, model.preprocessing) and "photos" not in str(card)
    assert card["parameters"] <= photos[1]["compression"]["parameters"]


def test_a_model_s_random_constants_outlast_a_warm_start_and_an_export_and_it_may_squeeze(tmp_path):
    rows = data.load("digits").train
    np.savez("rows.npz", x=rows.inputs()[:400], y=rows.y[:400])
    options = {"method": "dense", "epochs": 5, "learning_rate": 0.1, "attack_examples": 0}
    training.train(training.Config(model="tests.training.user_models:projected", seed=3, **options), "first")
    report = training.train(training.Config(data="rows.npz", warm_start="first", **options), "warm")
    test, exported = data.load("rows.npz").test, training.export("warm", formats="safetensors")["safetensors"]
    logits = training.load("warm")(test.inputs())
    assert np.mean(logits.argmax(-1) == test.y) == pytest.approx(report["clean_accuracy"])
    assert report["clean_accuracy"] > 0.8
    assert_close(training.load(exported)(test.inputs()[:1]), logits[:1])


def test_a_wrong_conversion_is_not_written(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(_formats, "_to_stablehlo", lambda program: _formats.File(b"", lambda x: [np.zeros((3, 3))]))
    with pytest.raises(ValueError, match=r"as stablehlo \(its outputs would be off"):
        training.export(photos[0] / "run", tmp_path / "out", formats=["safetensors", "stablehlo"])
    assert not (tmp_path / "out").exists()


def test_an_export_of_the_first_format_still_loads(tmp_path):
    stored = training.load(ROOT / "tests/stored/export-1")
    assert training.predict(stored, write_folder(tmp_path, range(3))).labels == CLASSES
    (tmp_path / "bus/photo.xcf").touch()
    assert "bus/photo.xcf" in training.predict(stored, tmp_path).notes[0]
    wide = drawn(0, 8, 24)
    Image.fromarray(wide).save("wide.png")
    assert_close(training.predict(stored, "wide.png").logits, stored(wide[None, :, 8:16] / np.float32(255)))


def test_a_table_s_model_takes_rows_without_labels_in_any_order_of_columns(tmp_path, capsys):
    rows = "".join(f"{n % 7},5;{'ab'[n % 2]};{('=no', 'yes')[n % 2]}\n" for n in range(80))
    (tmp_path / "rows.csv").write_text(f"Size;Kind;Sold\n{rows}")
    options = "--label sold --model ode-mlp --solver euler --method dense --epochs 5 --learning-rate 0.02"
    assert main(f"train --data rows.csv {options} --attack-examples 0 --out run".split()) == 0
    said = capsys.readouterr()
    assert "The target is the column sold" in said.err and "By class       =no 100%, yes 100%" in said.out

    (tmp_path / "new.csv").write_text("kind,note,size\nB,x,2.5\na,y,3\n")
    assert main(["predict", "run", "new.csv"]) == 0
    answers = [row[:2] for row in csv.reader(capsys.readouterr().out.splitlines()[1:])]
    assert answers == [["new.csv:2", "yes"], ["new.csv:3", "'=no"]]
    (tmp_path / "new.csv").write_text("kind,size\na,\nb,1\n", encoding="utf-16-le")
    assert "size (1)" in training.predict("run", "new.csv", encoding="utf-16-le").notes[0]
    (tmp_path / "new.csv").write_text("kind,size\nc,1\n")
    assert main(["predict", "run", "new.csv"]) == 2 and "line 2: kind is new, got 'c'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict RUN absent.png", "'absent.png' does not exist"),
        ("predict RUN README", "Cannot read 'README': it is no picture"),
        ("predict RUN rows.csv", "was not trained on one"),
        ("predict model.json rows.csv", "no file of `robustlr export`"),
        ("predict RUN rows.csv --top 0", "--top must be"),
        ("export absent", "not a finished run"),
        ("export RUN --out .", "'model.json' exists, and is no export of this model"),
    ],
)
def test_a_mistake_gets_one_line(photos, tmp_path, capsys, command, message):
    (tmp_path / "model.json").write_text("{}")
    (tmp_path / "rows.csv").write_text("a\n1\n")
    (tmp_path / "README").write_text("words")
    assert main([str(photos[0] / "run") if word == "RUN" else word for word in command.split()]) == 2
    assert message in capsys.readouterr().err and (tmp_path / "model.json").read_text() == "{}"
