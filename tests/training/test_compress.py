import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

from robustlr import data, training
from robustlr.cli import main
from robustlr.reports import compression_summary
from robustlr.store import RunFolder
from robustlr.training import compressing
from robustlr.weights import factors_in
from tests.helpers import ROOT, assert_close
from tests.text import add_tensors, checkpoint, reviews, write_rows

DIGITS = data.load("digits")


def hidden(key, input_shape, num_classes):
    rngs = nnx.Rngs(key)
    layers = nnx.Linear(int(np.prod(input_shape)), 48, rngs=rngs), nnx.relu, nnx.Linear(48, num_classes, rngs=rngs)
    return nnx.Sequential(lambda x: x.reshape(x.shape[0], -1), *layers)


HIDDEN = "tests.training.test_compress:hidden"


def compress(out, **options):
    return training.compress(training.CompressConfig(**options), out, progress=False)


def dense_run(out, **options):
    config = training.Config(model=HIDDEN, method="dense", attack_examples=0, **{"epochs": 8} | options)
    return training.train(config, out, progress=False)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("compress")
    dense_run(home / "dense")
    compress(home / "small", model=home / "dense", compression=0.75, recover_steps=100)
    np.savez(home / "bare.npz", x=DIGITS.train.x[:300])
    return home


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def report_of(run):
    return RunFolder(run).read_json("report.json")


def test_the_report_is_true_of_the_stored_model_and_of_its_file(home):
    report, dense = report_of("small"), report_of("dense")
    small, big = (np.asarray(training.load(run)(DIGITS.test.inputs())).argmax(-1) for run in ("small", "dense"))
    assert report["clean_accuracy"] == pytest.approx(np.mean(small == DIGITS.test.y))
    assert report["agreement"] == pytest.approx(np.mean(small == big))
    assert report["dense"]["clean_accuracy"] == pytest.approx(dense["clean_accuracy"])
    size = report["compression"]
    exported = training.export("small", formats="safetensors")["safetensors"]
    assert size["parameters"] == sum(leaf.size for leaf in jax.tree.leaves(training.load(exported).params))
    assert 0.75 <= size["rate"] < 0.79 and size["dense_parameters"] == dense["compression"]["parameters"]
    assert size["bytes"] == (home / "small" / report["file"]).stat().st_size < size["dense_bytes"] / 2
    assert "Quality against size" in (home / "small/report.html").read_text()


def test_recovery_brings_the_model_closer_and_the_curve_rises_with_size():
    report, history = report_of("small"), RunFolder("small").read_metrics()
    assert history[-1]["validation"]["divergence"] < 0.7 * report["validation"]["start"]["divergence"]
    by_size = [row["divergence"] for row in sorted(report["curve"], key=lambda row: row["parameters"])]
    assert len(by_size) > 2 and by_size == sorted(by_size, reverse=True)


def test_the_default_rate_is_lower_for_a_model_that_keeps_more():
    def rate(**size):
        return compressing.make_plan(training.CompressConfig(run="dense", **size)).config.learning_rate

    assert rate(compression=0.5) == pytest.approx(rate(compression=0.75) / 2, rel=0.05)
    assert rate(megabytes=0.012) < rate(megabytes=0.006)


def test_a_run_that_resumes_ends_with_the_same_weights(home):
    shutil.copytree("small", "again", ignore=shutil.ignore_patterns("report.*", "model", "100", "export"))
    compress("again", model="dense", compression=0.75, recover_steps=100)
    assert_close(training.load("again").params, training.load("small").params, 0)
    with pytest.raises(ValueError, match=r"--compression was 0\.75, and is now 0\.5"):
        compress("again", model="dense", compression=0.5, recover_steps=100)


def test_without_labels_a_size_in_megabytes_is_met_and_a_great_loss_is_the_first_line(home, capsys):
    flags = "--model dense --data bare.npz --megabytes 0.004 --recover-steps 0 --out tiny"
    assert main(["compress", *flags.split()]) == 0
    report = report_of("tiny")
    assert report["clean_accuracy"] is None and report["agreement"] < 0.9
    assert 3400 < (home / "tiny" / report["file"]).stat().st_size <= 4000
    assert capsys.readouterr().out.startswith("This model has lost much: agreement")
    with pytest.raises(ValueError, match="An attack needs labels"):
        training.evaluate_runs("tiny")


def test_a_recovery_that_does_harm_is_not_kept():
    report = compress("wild", model="dense", compression=0.3, recover_steps=5, learning_rate=0.9)
    assert report["recovery"]["steps"] == 0 and report["agreement"] > 0.97
    assert compression_summary(report).startswith("The model is")


@pytest.mark.slow
def test_evaluate_a_warm_start_and_a_teacher_take_a_compressed_run(home):
    [[row]] = training.evaluate_runs("small", eps=0.01, ensemble="quick", limit=64, progress=False)
    assert row["accuracy"] > 0.5 and "Robustness" in (home / "small/report.html").read_text()
    config = training.Config(warm_start="small", teacher="small", epochs=1, attack_examples=0)
    assert training.train(config, "further", progress=False)["clean_accuracy"] > 0.7
    before, after = (jax.tree.map(np.shape, factors_in(training.load(run).params)) for run in ("small", "further"))
    assert after == before


@pytest.mark.slow
def test_a_private_run_is_refused_on_its_own_rows_and_keeps_its_guarantee_on_public_ones(home):
    parts = {"x_train": DIGITS.train.x[300:], "y_train": DIGITS.train.y[300:]}
    np.savez("rows.npz", **parts, x_test=DIGITS.test.x, y_test=DIGITS.test.y)
    private = dense_run("private", data="rows.npz", epsilon=6, epochs=1)
    shutil.copy("rows.npz", "copy.npz")
    options = {"model": "private", "compression": 0.5, "recover_steps": 0}
    for source in (None, "rows.npz", ".", "copy.npz"):
        with pytest.raises(ValueError, match="would void its guarantee. Give other inputs"):
            compress("leak", **options, data=source, public_data=True)
    with pytest.raises(ValueError, match="declare that with --public-data"):
        compress("leak", **options, data="bare.npz")
    assert not (home / "leak").exists()
    assert compress("kept", **options, data="bare.npz", public_data=True)["privacy"] == private["privacy"]
    with pytest.raises(ValueError, match="would void its guarantee"):
        compress("leak", **options | {"model": "kept"}, data="copy.npz", public_data=True)


def test_a_stored_run_of_the_first_format_opens_with_its_answers():
    run = ROOT / "tests/stored/compress-1"
    answers = np.asarray(training.load(run)(DIGITS.test.inputs())).argmax(-1)
    assert np.mean(answers == DIGITS.test.y) == pytest.approx(report_of(run)["clean_accuracy"], abs=0.003)
    assert compression_summary(report_of(run)).startswith("The model is")


def test_a_model_that_came_as_factors_is_never_made_larger():
    with pytest.raises(ValueError, match=r"small already: it has 8\d\d of its dense form's 3,610.*above 0\.7"):
        compress("larger", model="small", compression=0.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model dense", "Give one of --compression"),
        ("--compression 0.5", "compress needs --model"),
        ("--model dense --compression 0.99", "--compression must be at most 0.93"),
        ("--model dense --megabytes 0.001", "--megabytes must be at least 0.00"),
        ("--model mlp --data digits --compression 0.5", "is untrained"),
        ("--model nowhere --data digits --compression 0.5", "or a finished run; got 'nowhere'"),
        ("--model dense --compression 0.5 --seed 1", "test on what it learnt from"),
        (f"--model {HIDDEN} --compression 0.5", "needs --data"),
        (f"--model {HIDDEN} --data bare.npz --compression 0.5", "--classes 10"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(home, capsys, flags, message):
    assert main(["compress", *flags.split(), "--out", "nothing"]) == 2
    assert message in capsys.readouterr().err and not (home / "nothing").exists()


@pytest.mark.slow
def test_a_regression_keeps_its_units():
    x = np.random.default_rng(0).normal(size=(400, 12))
    np.savez("values.npz", x=x, y=100 + 5 * x[:, 0] - x[:, 1])
    dense = dense_run("values", data="values.npz", epochs=30)
    report = compress("values-small", model="values", compression=0.6, recover_steps=50)
    assert report["dense"]["metrics"][0]["value"] == pytest.approx(dense["metrics"][0]["value"], abs=1e-4)
    assert report["metrics"][0]["value"] > 0.95 and report["divergence"] < 0.05 and report["agreement"] is None
    np.savez("inputs.npz", x=x)
    assert compress("values-bare", model="values", data="inputs.npz", compression=0.6, recover_steps=0)["metrics"] == []
    with pytest.raises(ValueError, match="test on what it learnt from"):
        compress("nothing", model="values", data="./values.npz", compression=0.6, seed=1)


@pytest.mark.slow
def test_a_stored_low_rank_run_and_a_module_of_ones_own_compress():
    assert compress("stored", model=ROOT / "tests/stored/run-1", compression=0.5, recover_steps=0)["agreement"] > 0.9
    report = compress("own", model=HIDDEN, data="bare.npz", classes=10, compression=0.3, recover_steps=0)
    assert report["divergence"] < 0.01 and training.predict("own", "bare.npz").logits.shape == (300, 10)


@pytest.mark.slow
def test_a_text_classifier_compresses_on_bare_lines_and_predicts_with_its_class_names(home):
    model = checkpoint(home / "bert", "distilbert", id2label={0: "bad", 1: "good"})
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"architectures": ["DistilBertForSequenceClassification"]}))
    head = {"pre_classifier.weight": (16, 16), "pre_classifier.bias": (16,), "classifier.weight": (2, 16)}
    add_tensors(model, head | {"classifier.bias": (2,)})
    (home / "lines.txt").write_text("".join(row["text"] + "\n" for row in reviews(200)))
    report = compress("text", model=model, data="lines.txt", compression=0.4, recover_steps=40)
    shutil.rmtree(model)
    assert report["agreement"] > 0.9 and report["compression"]["rate"] >= 0.4
    assert set(training.predict("text", "lines.txt").labels) <= {"bad", "good"}


@pytest.mark.slow
def test_a_language_model_reports_its_perplexity_and_generates(home):
    model = checkpoint(home / "gpt2", "gpt2")
    (home / "book.txt").write_text("".join(row["text"] + "\n" for row in reviews(900)))
    report = compress("writer", model=model, data="book.txt", compression=0.4, recover_steps=20)
    assert report["perplexity"] == pytest.approx(report["dense"]["perplexity"], rel=0.15)
    assert training.load("writer").generate(["the film"], tokens=3)[0].split()


@pytest.mark.slow
def test_a_federated_text_run_is_merged_and_compressed(home):
    rows = write_rows(home / "rows", train=reviews(120), dev=reviews(20, seed=1))
    options = {"no_privacy": True, "clients": 2, "rounds": 10, "learning_rate": 0.05, "optimizer": "adam"}
    config = training.FederateConfig(model=checkpoint(home / "encoder"), data=rows, **options)
    federated = training.federate(config, "federated", progress=False)
    report = compress("merged", model="federated", compression=0.3, recover_steps=0)
    assert report["dense"]["clean_accuracy"] == federated["clean_accuracy"] and report["agreement"] >= 0.9


@pytest.mark.slow
def test_a_private_federated_run_is_refused_on_its_rows_from_anywhere_and_on_a_copy(home, monkeypatch):
    write_rows(home / "secret", train=reviews(120), dev=reviews(20, seed=1))
    config = training.FederateConfig(model=checkpoint(home / "base"), data="secret", epsilon=6, clients=2, rounds=1)
    training.federate(config, "sites", progress=False)
    monkeypatch.chdir(shutil.copytree("secret", home / "copied"))
    for source in (".", "../secret/train.jsonl"):
        with pytest.raises(ValueError, match="would void its guarantee. Give other inputs"):
            compress("leak", model="../sites", data=source, public_data=True, compression=0.3)


@pytest.mark.slow
def test_the_report_of_an_int8_model_is_that_of_its_file_within_its_megabytes(home):
    onnxruntime = pytest.importorskip("onnxruntime")
    training.train(training.Config(method="dense", epochs=2, attack_examples=0), "mlp", progress=False)
    report = compress("int8", model="mlp", megabytes=0.1, quantize="int8", recover_steps=20)
    file = home / "int8/export/model.onnx"
    assert 0.09 < file.stat().st_size / 1e6 <= 0.1 and report["compression"]["parameters"] > 50_000
    (logits,) = onnxruntime.InferenceSession(file).run(None, {"x": DIGITS.test.inputs()})
    assert report["clean_accuracy"] == pytest.approx(np.mean(logits.argmax(-1) == DIGITS.test.y), abs=0.005)
    assert report["agreement"] > 0.95
