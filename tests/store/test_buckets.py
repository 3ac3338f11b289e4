import dataclasses
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest

from robustlr import data, models, training
from robustlr.cli import main
from robustlr.runtime import buckets
from robustlr.runtime._paths import as_path, entries
from robustlr.runtime.buckets import upload
from robustlr.store._folder import RunFolder
from tests import bucket
from tests.helpers import assert_close
from tests.pictures import write_folder
from tests.text import checkpoint, reviews, write_rows

RUN = "s3://bucket/run"
CONFIG = training.Config(model="tests.training.user_models:stack", method="dense", epochs=3, attack_examples=0)


@pytest.fixture(autouse=True)
def _empty_bucket(tmp_path_factory, monkeypatch):
    monkeypatch.setenv(bucket.VARIABLE, str(tmp_path_factory.mktemp("bucket")))
    monkeypatch.setattr("robustlr.cli._main.retain_freed_memory", lambda: None)


def names(folder):
    return sorted(entry.name for entry in entries(as_path(folder)))


@pytest.mark.parametrize("name", ["photos", "photos streamed", "arrays", "arrays/train.npz", "table.csv.gz"])
def test_data_in_a_bucket_is_read_as_on_disk(tmp_path, name):
    write_folder(tmp_path / "photos")
    (tmp_path / "photos/.hidden").mkdir(), (tmp_path / "arrays").mkdir()
    (tmp_path / "photos/.hidden/1.png").write_bytes(b"no picture")
    for part in ("train", "test"):
        np.savez(tmp_path / f"arrays/{part}.npz", x=np.random.default_rng(0).random((40, 3)), y=np.arange(40) % 2)
    rows = "size,label\n" + "".join(f"{n},{n % 2}\n" for n in range(40))
    (tmp_path / "table.csv.gz").write_bytes(gzip.compress(rows.encode()))
    upload(tmp_path, as_path("s3://bucket/data"))

    name, *streamed = name.split()
    options = {"stream": True} if streamed else {}
    there, here = (data.load(f"{root}/{name}", **options) for root in ("s3://bucket/data", tmp_path))
    assert there.classes == here.classes and there.train.y.tolist() == here.train.y.tolist()
    np.testing.assert_array_equal(there.test.inputs(), here.test.inputs())


@pytest.mark.slow
def test_a_run_survives_a_broken_upload_and_a_damaged_checkpoint(tmp_path, monkeypatch, capsys):
    def cut_off_at(place, copy=buckets._copy):
        def failing(source, target):
            copy(source, target)
            if place in str(target):
                raise OSError("The connection broke.")

        with monkeypatch.context() as patch, pytest.raises(OSError, match="connection"):
            patch.setattr(buckets, "_copy", failing)
            training.train(CONFIG, RUN)

    cut_off_at("run/checkpoints/120/")
    assert names(f"{RUN}/checkpoints") == ["120", "120.unfinished", "40", "80"]
    as_path(f"{RUN}/checkpoints/80/manifest/metadata").write_bytes(b"{")
    cut_off_at("run/model/")
    assert "Resuming at step 40 of 120" in capsys.readouterr().err
    with pytest.raises(ValueError, match="missing or damaged"):
        training.load(RUN)

    assert training.train(CONFIG, RUN)["clean_accuracy"] == training.train(CONFIG, tmp_path)["clean_accuracy"]
    assert names(f"{RUN}/checkpoints") == ["120", "80", "80.damaged-0"] and names(RUN) == names(tmp_path)
    assert_close(training.load(RUN).params, training.load(tmp_path).params, 0)
    with pytest.raises(ValueError, match="another command"):
        training.train(dataclasses.replace(CONFIG, epochs=4), RUN)

    assert main(["export", RUN, "--format", "safetensors"]) == 0
    np.savez(tmp_path / "new.npz", x=data.load("digits").test.x[:5])
    as_path("s3://bucket/new.npz").write_bytes((tmp_path / "new.npz").read_bytes())
    answers = training.predict(f"{RUN}/export", "s3://bucket/new.npz")
    assert_close(answers.logits, training.predict(tmp_path, tmp_path / "new.npz").logits)


def test_the_newest_job_takes_the_folder_and_the_other_writes_no_more():
    folder = RunFolder(RUN)
    with folder.locked():
        folder.write("notes", "first")
        (folder.path / ".lock").write_bytes(b"another job's claim")
        for write in (lambda: folder.write("notes", "second"), lambda: folder.save_checkpoint(1, [np.ones(2)], [])):
            with pytest.raises(ValueError, match="Another job has taken over"):
                write()
    assert (folder.path / "notes").read_bytes() == b"first" and names(RUN) == [".lock", "notes"]


def test_a_takeover_during_an_upload_leaves_no_folder_behind(monkeypatch):
    def copy_after_a_takeover(source, target, copy=buckets._copy):
        (folder.path / ".lock").write_bytes(b"another job's claim")
        (folder.path / "model.unfinished").unlink()
        copy(source, target)

    folder = RunFolder(RUN)
    monkeypatch.setattr(buckets, "_copy", copy_after_a_takeover)
    with folder.locked(), pytest.raises(ValueError, match="taken over"):
        training.save(folder.model, [np.ones(2)])
    assert names(RUN) == [".lock"]


@pytest.mark.parametrize("method", ["ls", "find", "_open"])
def test_a_failing_client_is_neither_damage_nor_an_empty_folder(tmp_path, monkeypatch, method):
    upload(write_folder(tmp_path / "photos"), as_path("s3://bucket/photos"))
    RunFolder(RUN).save_checkpoint(1, [np.ones(2)], [])
    monkeypatch.setattr(bucket.Bucket, method, lambda *_, **__: 1 / 0)
    with pytest.raises(ConnectionError, match="Cannot reach"):
        RunFolder(RUN).load_checkpoint(lambda: [np.ones(2)], print)
    if method != "ls":
        with pytest.raises(ConnectionError, match="Cannot reach"):
            data.load("s3://bucket/photos")


def test_placeholders_and_cut_uploads_give_way_and_patterns_are_refused():
    Path(os.environ[bucket.VARIABLE], "bucket%2Frun%2F").touch()
    assert names(RUN) == []
    for name in ("saved.unfinished", "saved/half"):
        as_path(f"{RUN}/{name}").write_bytes(b"")
    training.save(f"{RUN}/saved", [np.arange(2)])
    assert training.restore(f"{RUN}/saved", [np.zeros(2)])[0].tolist() == [0, 1] and "half" not in names(f"{RUN}/saved")
    with pytest.raises(ValueError, match="pattern"):
        training.train(CONFIG, "s3://bucket/rate[1]")


@pytest.mark.slow
def test_evaluations_and_a_private_adapter_are_kept_in_a_bucket(tmp_path):
    training.train(CONFIG, RUN)
    arguments = ["--ensemble", "quick", "--limit", "8", "--eps", "0.3"]
    assert main(["evaluate", RUN, *arguments, "--out", "s3://bucket/page.html"]) == 0
    (row,) = json.loads(as_path(f"{RUN}/report.json").read_text())["robust_accuracy"]
    as_path(f"{RUN}/{row['folder']}/result.json").unlink()
    assert training.evaluate_runs(RUN, ensemble="quick", limit=8, eps=0.3) == [[row]] and row["accuracy"] < 0.5

    upload(write_rows(tmp_path / "rows", train=reviews(64), dev=reviews(4)), as_path("s3://bucket/rows"))
    options = "--clients 2 --rounds 1 --local-steps 1 --batch-size 8 --epsilon 6 --accountant rdp"
    model = checkpoint(tmp_path / "model")
    assert main(f"federate --model {model} --data s3://bucket/rows {options} --out s3://bucket/private".split()) == 0
    assert json.loads(as_path("s3://bucket/private/ledger.json").read_text())["released"] == 1
    assert len(models.load_adapter("s3://bucket/private/adapter").classes) == 2
