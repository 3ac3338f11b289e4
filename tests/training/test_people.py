"""`train --person-column`, and what follows such a run."""

import json

import numpy as np
import pandas as pd
import pytest

from robustlr import training
from robustlr.cli import main
from robustlr.store._folder import RunFolder
from robustlr.training import _planning
from robustlr.training._compress._source import open_source
from tests.data.test_people import PEOPLE, features, members, table
from tests.text import checkpoint

LINEAR = {"model": "tests.training.user_models:linear", "method": "dense", "attack_examples": 0, "person_column": "who"}


def patients(folder, names=PEOPLE):
    y = np.arange(len(PEOPLE)) % 2
    table(folder / "train.csv", names, x=y + np.linspace(0, 0.2, len(y)))
    (folder / "test.csv").write_text("x,label\n" + "0.1,0\n1.1,1\n" * 4)
    return folder


def test_a_run_for_people_resumes_and_serves_rows_that_name_nobody(tmp_path, monkeypatch, capfd):
    (source := tmp_path / "data").mkdir()
    options = {"epsilon": 8, "accountant": "rdp", "epochs": 3, "batch_size": 20, "learning_rate": 0.2}
    config, out, save = (
        training.Config(data=patients(source), **LINEAR, **options),
        tmp_path / "run",
        RunFolder.save_checkpoint,
    )

    def dying(folder, *arguments):
        save(folder, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "save_checkpoint", dying)
        training.train(config, out, secret="not a secret at all")
    patients(source, np.roll(PEOPLE, 1))
    with pytest.raises(ValueError, match="trained on other private rows"):
        training.train(config, out)
    patients(source)
    report = training.train(config, out, secret="not a secret at all")

    terms, said = report["privacy"], capfd.readouterr().err
    (client,) = terms["clients"]
    assert (terms["unit"], client["people"], client["rows"], report["examples"]["train"]) == ("person", 40, None, None)
    assert (client["sample_rate"], client["steps"], report["clean_accuracy"]) == (0.5, 6, 1)
    assert "Resuming at step 2 of 6" in said and "40 people to train on" in said and "Each person gets" in said
    assert "The unit is one person" in (out / "report.html").read_text()

    (tmp_path / "new.csv").write_text("x\n1.1\n0.1\n")
    assert main(["predict", str(out), str(tmp_path / "new.csv")]) == 0
    assert [line.split(",")[1] for line in capfd.readouterr().out.splitlines()[1:]] == ["1", "0"]
    ((row,),) = training.evaluate_runs(out, eps=2.0, ensemble="quick", progress=False)
    assert (row["examples"], row["accuracy"]) == (8, 0)
    assert main(["export", str(out)]) == 0
    (feature,) = json.loads(next(out.glob("export/**/model.json")).read_text())["data"]["preprocessing"]["features"]
    assert feature["name"] == "x"


def test_a_budget_s_defaults_and_limits_count_people(tmp_path):
    people = np.r_[np.arange(60), [0] * 100_000]
    arrays = {"x_train": np.ones((len(people), 1)), "y_train": people % 2, "who_train": people}
    np.savez(tmp_path / "rows.npz", x_test=np.eye(2)[:, :1], y_test=[0, 1], **arrays)

    def plan(**options):
        return _planning.make_plan(training.Config(data=tmp_path / "rows.npz", epochs=1, **LINEAR, **options))

    private = plan(epsilon=1, accountant="rdp")
    assert (private.config.batch_size, private.config.delta, private.steps) == (8, 1e-5, 7)
    assert plan(validation=0).steps == len(people) // 64
    with pytest.raises(ValueError, match="at most the 60 training people"):
        plan(epsilon=1, batch_size=64)


def test_later_runs_keep_the_split_by_people(tmp_path):
    config, out = training.Config(data=features(tmp_path), epochs=1, **LINEAR), tmp_path / "run"
    assert training.train(config, out, progress=False)["privacy"] is None
    split = members(_planning.make_plan(config).dataset)
    warm = training.Config(data=config.data, warm_start=out, method="dense")
    assert members(_planning.make_plan(warm).dataset) == split

    def compressed(**options):
        return open_source(training.CompressConfig(run=out, compression=0.5, **options), None).dataset

    assert members(compressed()) == split
    with pytest.raises(ValueError, match="--person-column would split the data of .* anew"):
        compressed(person_column="x")
    with pytest.raises(ValueError, match="is the target or an input"):
        compressed(data=table(tmp_path / "other.csv", PEOPLE), person_column="x")
    by_rows = training.Config(data=config.data, teacher=out, ignore="who", **LINEAR | {"person_column": None})
    with pytest.raises(ValueError, match="split this data differently.* --person-column 'who', as it had"):
        _planning.make_plan(by_rows)


@pytest.mark.parametrize("task", ["classification", "language-model"])
def test_texts_are_split_by_their_authors(task, tmp_path):
    texts = [" ".join(["good", "bad"][int(bit)] for bit in f"{person:06b}") for person in PEOPLE]
    rows = {"who": PEOPLE, "says": texts, "label": np.arange(len(PEOPLE)) % 2}
    pd.DataFrame(rows).to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    checkpoint(model := tmp_path / "model", "llama" if task == "language-model" else "bert")
    config = training.Config(data=tmp_path / "rows.jsonl", model=model, task=task, person_column="who", method="dense")
    dataset = _planning.make_plan(config).dataset
    texts = [{x.tobytes() for x in split.x} for split in (dataset.train, dataset.validation, dataset.test)]
    assert list(map(len, texts)) == [29, 3, 8] and len(set().union(*texts)) == 40
