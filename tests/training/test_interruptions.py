"""Runs that the machine stops: by SIGTERM, or as the disk fills."""

import contextlib
import json
import resource
import signal
import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

from robustlr import data, training
from robustlr.store import checkpoints
from robustlr.store._folder import write_whole
from robustlr.training import _loop

CONFIG = training.Config(model="tests.training.user_models:stack", method="dense", epochs=3, attack_examples=0)


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def logged(folder, tag):
    (file,) = folder.iterdir()
    content, values = file.read_bytes(), {}
    while content:  # Records of a length, its checksum, an event and its checksum.
        end = 12 + struct.unpack_from("<Q", content)[0]
        event, content = Event.FromString(content[12:end]), content[end + 4 :]
        values.update((event.step, value.simple_value) for value in event.summary.value if value.tag == tag)
    return values


def test_a_run_outlives_sigterm_and_a_failed_write_and_its_logs_are_whole(tmp_path, monkeypatch, capsys):
    def augments(plan, index):
        if index == 52:
            signal.raise_signal(signal.SIGTERM)
        return False

    def save(*arguments, save=checkpoints.save, **options):
        with room_for(2000):
            save(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(_loop, "_augments", augments)
        training.train(CONFIG, tmp_path, tensorboard=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"Cannot write '.*80': File too large\.$"):
        patch.setattr(checkpoints, "save", save)
        training.train(CONFIG, tmp_path, progress=False)

    capsys.readouterr()
    assert training.train(CONFIG, tmp_path, tensorboard=True)["clean_accuracy"] > 0.6
    assert "Resuming at step 53 of 120" in capsys.readouterr().err
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["120", "80"]
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert logged(tmp_path / "tensorboard", "loss") == pytest.approx({row["step"]: row["loss"] for row in rows})


def test_a_file_that_does_not_fit_leaves_the_old_one(tmp_path):
    write_whole(tmp_path / "file", b"old")
    with pytest.raises(OSError, match="Cannot write"), room_for(10):
        write_whole(tmp_path / "file", bytes(100))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("call", [data.load, lambda path: training.train(CONFIG, path)])
def test_an_address_is_not_taken_for_a_path(call):
    with pytest.raises(ValueError, match="Mount any other"):
        call("bucket://name/run")
