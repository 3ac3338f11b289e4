import csv
import io
import json
import shutil

import jax
import numpy as np
import pytest

from robustlr import deploy, factorize, models, tasks, training
from robustlr.cli import main
from robustlr.options import MODEL_OPTIONS, DataOptions
from robustlr.reports import summary
from robustlr.store import RunFolder, save_model, save_text_files
from robustlr.weights import factors_in
from tests.helpers import ROOT, assert_close
from tests.text import checkpoint, reviews, write_rows

HELD = reviews(8, seed=1)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("text")
    checkpoint(home / "bert"), checkpoint(home / "llama", "llama")
    write_rows(home / "rows", train=reviews(60), dev=HELD)
    (home / "book.txt").write_text("the film is very good\n" * 100)
    return home


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def trained(home, name, model, source, **options):
    """From a copy of the checkpoint, which is gone afterwards."""
    copy = shutil.copytree(home / model, home / f"{name}-base")
    config = training.Config(model=copy, data=home / source, learning_rate=0.03, **options)
    report = training.train(config, home / name, progress=False)
    shutil.rmtree(copy)
    return report


@pytest.fixture(scope="module")
def classifier(home):
    return trained(home, "classifier", "bert", "rows", batch_size=8, method="dense")


@pytest.fixture(scope="module")
def writer(home):
    return trained(home, "writer", "llama", "book.txt", max_tokens=8, method="dense", epochs=6)


def printed(capsys, *arguments):
    assert main(["predict", *arguments]) == 0
    return list(csv.reader(io.StringIO(capsys.readouterr().out)))


def test_a_classifier_learns_and_opens_without_its_checkpoint(classifier, home):
    assert classifier["clean_accuracy"] == 1 and classifier["robust_accuracy"] == []
    model = training.load("classifier")
    assert [model.classes[n] for n in model([row["text"] for row in HELD]).argmax(-1)] == [row["label"] for row in HELD]
    assert_close(model.apply_fn(model.params, model.tokenize(["a"], ["bad film"])), model.text(["a"], ["bad film"]))
    assert "Robustness" not in (home / "classifier/report.html").read_text()
    with pytest.raises(ValueError, match="is not for text"):
        training.evaluate_runs("classifier")


def test_predict_takes_tables_and_lines(classifier, tmp_path, capsys):
    (table := tmp_path / "new.csv").write_text('stars,Text\n1,bad bad\n5,"a film, a plot, very good good"\n')
    (lines := tmp_path / "new.txt").write_text("good good\n\nthe plot is bad bad\n")
    rows = printed(capsys, "classifier", str(table), str(lines))
    expected = [(table, 2, "bad"), (table, 3, "good"), (lines, 1, "good"), (lines, 3, "bad")]
    assert [row[:2] for row in rows[1:]] == [[f"{file}:{line}", label] for file, line, label in expected]
    table.write_text("stars,text\n1,\n5,good good\n")
    assert "no text on line 2" in training.predict("classifier", table).notes[0]
    table.write_text("stars,review\n1,bad bad\n5,good good\n")
    with pytest.raises(ValueError, match=r"no column 'text'.*--text"):
        training.predict("classifier", table)


def test_a_language_model_reports_its_perplexity_and_writes(writer, home, tmp_path, capsys):
    model = training.load("writer")
    x = tasks.load_text(DataOptions(data="book.txt"), model.text)[0].test.x
    log_p = np.take_along_axis(np.asarray(jax.nn.log_softmax(model(x)))[:, :-1], x[:, 1:, None], -1)
    assert writer["perplexity"] == pytest.approx(np.exp(-log_p.mean()), rel=1e-4) and writer["perplexity"] < 2
    assert writer["clean_accuracy"] is None and summary(writer).startswith("Test           perplexity 1.")
    assert "test perplexity" in (home / "writer/report.html").read_text()
    (prompts := tmp_path / "prompts.txt").write_text("the film\n")
    rows = printed(capsys, "writer", str(prompts), "--tokens", "3")
    assert rows == [["input", "continuation"], [f"{prompts}:1", " is very good"]]


@pytest.mark.slow
def test_a_language_model_learns_from_a_teacher_as_factors(writer, tmp_path):
    options = {"teacher": "writer", "teacher_share": 1, "max_tokens": 8, "learning_rate": 0.03, "settle": 0}
    report = training.train(training.Config(model="llama", data="book.txt", **options), tmp_path, progress=False)
    assert report["perplexity"] < 4 and report["compression"]["rate"] > 0
    assert factors_in(training.load(tmp_path).params)


@pytest.mark.parametrize("options", [{}, {"rank": 3, "seed": 0, "max_tokens": 8}])
def test_a_compressed_run_keeps_its_last_factors_and_its_classes_in_a_warm_start(options, classifier, tmp_path):
    run, folder = deploy.open_run("classifier"), RunFolder(tmp_path)
    inputs = run.network.infer, run.params, run.state, deploy.example_input(run.description["data"])
    save_model(folder.model, factorize(*inputs, rank=1, capacity=1, where="query|head"), run.state)
    save_text_files(folder, run.text)
    config = {name: run.description["config"][name] for name in (*MODEL_OPTIONS, "data", "seed", "validation")}
    folder.write_json("run.json", run.description | {"command": "compress", "config": config})
    rows = write_rows(tmp_path / "rows", rows=[row | {"label": row["label"].upper()} for row in reviews(60)])
    plan = training.make_plan(training.Config(warm_start=tmp_path, data=rows, **options))
    assert plan.adaptive["head/output/kernel"] == (1, 1) and plan.dataset.classes == ("bad", "good")


def test_a_federated_run_of_the_release_opens_merged_and_predicts(tmp_path):
    run = ROOT / "tests/stored/federated-run-1"
    answers = training.predict(run, "rows/dev.jsonl")
    loss = -np.log(answers.probabilities[range(8), [1, 0] * 4]).mean()
    assert_close(loss, json.loads((run / "report.json").read_text())["test_loss"])
    opened = deploy.open_run(run)
    assert isinstance(opened.text, models.TextModel) and opened.description["data"]["preprocessing"]["head"] == "mean"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adversarial": "fgsm", "eps": 0.1}, "--adversarial is not for text"),
        ({"preset": "robust"}, "is not for text"),
        ({"augment": "flip"}, "this is text"),
        ({"epsilon": 6}, "robustlr federate"),
        ({"task": "regression"}, "classification or language-model"),
        ({"task": "language-model"}, "is an encoder"),
        ({"data": "book.txt"}, "a classifier needs labels"),
        ({"data": "digits"}, "must be a table"),
        ({"model": "mlp", "text": "text"}, "--text needs a text model"),
        ({"model": "mlp", "data": "digits", "teacher": "classifier"}, "only one is a text model"),
    ],
)
def test_what_has_no_meaning_for_text_is_refused(options, message, classifier, tmp_path):
    with pytest.raises(ValueError, match=message):
        training.train(training.Config(**{"model": "bert", "data": "rows"} | options), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("lines", "given", "window"), [(2000, None, 600), (1200, None, 412), (500, None, 256), (2000, 50, 50)]
)
def test_a_language_model_is_fitted_at_all_its_positions_unless_the_text_is_short(tmp_path, lines, given, window):
    model = checkpoint(tmp_path / "model", "llama", max_position_embeddings=600)
    (book := tmp_path / "book.txt").write_text("the film is very good\n" * lines)
    config = training.CompressConfig(model=str(model), data=str(book), compression=0.3, max_tokens=given)
    plan = training.compressing.make_plan(config)
    tuned = tasks.load_fine_tuning(DataOptions(data=str(book), max_tokens=given), str(model))[0]
    assert plan.calibration[0].shape[1] == plan.source.text.max_tokens == tuned.input_shape[0] == window


def test_a_run_that_began_with_shorter_windows_keeps_them(tmp_path):
    model = checkpoint(tmp_path / "model", "llama", max_position_embeddings=600)
    (book := tmp_path / "book.txt").write_text("the film is very good\n" * 2000)
    options = {"model": str(model), "data": str(book), "compression": 0.3}
    stored = training.compressing.make_plan(training.CompressConfig(**options, max_tokens=256)).describe()
    assert training.compressing.make_plan(training.CompressConfig(**options), stored).describe() == stored


def test_a_runs_own_model_has_no_checkpoint_to_save_an_adapter_for(classifier, tmp_path):
    model = training.load("classifier").text
    with pytest.raises(ValueError, match="no checkpoint that an adapter could be added to"):
        models.save_adapter(tmp_path / "adapter", model, model.params)
