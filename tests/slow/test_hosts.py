"""Two real processes on loopback, with two devices each, beside one process with four."""

import concurrent.futures
import dataclasses
import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import robustlr
from robustlr import training
from robustlr.cli import main
from robustlr.runtime._paths import as_path
from robustlr.runtime.buckets import UNFINISHED
from tests import bucket
from tests.helpers import ROOT, assert_close
from tests.pictures import write_folder


def named_by_loopback():
    """The collectives listen at the host's own name."""
    try:
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:
        return False


pytestmark = [
    pytest.mark.slow,
    pytest.mark.cpu,
    pytest.mark.skipif(not named_by_loopback(), reason="the host's name is no loopback address"),
]
SMALL = "--model tests.training.user_models:small --rank 4 --tolerance 0.3 --attack-examples 16 --eps 0.05"
# It runs several commands in one job, and prints a digest of the weights that this process holds after training.
WORKER = """
import json, os, sys
import jax
from robustlr import training
from robustlr.cli import main
from robustlr.runtime import hosts
from robustlr.store import digest
from robustlr.training import _train
from experiments.multiindex import risks
from tests import bucket

def fit(*arguments, fit=_train.fit):
    state, history = fit(*arguments)
    print("holding", digest(jax.tree.map(hosts.whole, [state.params, state.optimizer_state])), history[-1]["ranks"])
    return state, history

_train.fit = fit
hosts._PATIENCE_SECONDS = int(os.environ.get("PATIENCE", hosts._PATIENCE_SECONDS))
first, *others = json.loads(sys.argv[1])
main = risks.main if first.startswith("--") else main
print("statuses", main(first.split() + sys.argv[2:]), *(main(command.split()) for command in others))
"""


@pytest.fixture
def start(tmp_path_factory, compile_quickly):
    started = []
    settings = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("programs")),
    }

    def start(commands, folders):
        with socket.create_server(("127.0.0.1", 0)) as server:
            place = ["--coordinator", f"127.0.0.1:{server.getsockname()[1]}", "--processes", "2", "--process-id"]
        for number, folder in enumerate(folders):
            arguments = [sys.executable, "-c", WORKER, json.dumps(commands), *place, str(number)]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            started.append(subprocess.Popen(arguments, cwd=folder, env=os.environ | settings, **pipes))
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.wait()


def outputs(processes, timeout=900):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(lambda process: process.communicate(timeout=timeout)[0], processes))


def lines(output, word):
    return [line for line in output.splitlines() if line.startswith(word)]


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_two_processes_match_one(start, tmp_path, monkeypatch):
    monkeypatch.setenv("ROBUSTLR_SECRET", "not a secret at all")
    monkeypatch.setattr("robustlr.cli._main.retain_freed_memory", lambda: None)
    photos = f"--data {write_folder(tmp_path / 'photos', range(120))} --image-size 8 --stream --batch-size 8"
    commands = [
        f"train {SMALL} {photos} --adversarial rs-fgsm --penalty elle-a --epochs 1 --optimizer sgd --out elle",
        "train --model ode-mlp --solver euler --method dense --optimizer gtsono --epochs 1 --batch-size 256 "
        "--attack-examples 0 --out gtsono",
        "evaluate elle --ensemble quick --limit 11 --eps 0.15",
        "federate --model tests.training.user_models:stack --clients 4 --per-round 3 --rounds 1 --local-steps 2 "
        "--epsilon 6 --accountant rdp --out federated",
    ]
    one, two = tmp_path / "one", tmp_path / "two"
    one.mkdir(), two.mkdir()
    processes = start([f"{commands[0]} --mesh fsdp=2 tensor=2", *commands[1:]], [two, two])
    monkeypatch.chdir(one)
    assert [main(command.split()) for command in commands] == [0] * 4
    first, second = outputs(processes)

    assert lines(first, "statuses") == lines(second, "statuses") == ["statuses 0 0 0 0"], first + second
    assert len(lines(first, "holding")) == 2 and lines(first, "holding") == lines(second, "holding")
    assert lines(first, "Epoch") and not lines(second, "Epoch")
    for run in ("elle", "gtsono", "federated"):
        assert_close(*(robustlr.densify(training.load(folder / run).params) for folder in (one, two)))
    assert rows(one / "elle")[-1]["ranks"] == rows(two / "elle")[-1]["ranks"]
    alone, together = (np.load(*folder.glob("elle/evaluations/*/progress.npz")) for folder in (one, two))
    assert alone["survived"].tolist() == together["survived"].tolist() and (alone["perturbation"] > 0).any()


def test_when_one_is_killed_the_other_fails_and_the_run_resumes_on_another_mesh(start, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv(bucket.VARIABLE, str(tmp_path))
    monkeypatch.setenv("PATIENCE", "15")
    run = as_path("s3://bucket/run")
    command = f"train --model tests.training.user_models:stack --rank 8 --attack-examples 0 --out {run}"
    first, second = start([f"{command} --epochs 30 --mesh fsdp=4"], [tmp_path, tmp_path])
    while not (run / "checkpoints/120").exists() and second.poll() is None:
        time.sleep(0.01)
    second.kill()
    (said,) = outputs([first], timeout=180)
    assert first.returncode or lines(said, "statuses") == ["statuses 1"], said

    names = {path.name for path in (run / "checkpoints").iterdir()}
    stored = max(int(name) for name in names if name.isdecimal() and name + UNFINISHED not in names)
    config = training.Config(model="tests.training.user_models:stack", rank=8, attack_examples=0, epochs=30)
    assert training.train(dataclasses.replace(config, mesh="tensor=2"), run)["clean_accuracy"] > 0.9
    assert f"Resuming at step {stored} of 1200" in capsys.readouterr().err and len(rows(run)) == 30


def test_a_folder_that_the_hosts_do_not_share_is_refused(start, tmp_path):
    (tmp_path / "other").mkdir()
    for said in outputs(start(["train --model convnet --method dense --out run"], [tmp_path, tmp_path / "other"])):
        assert "'run' is not shared by all hosts" in said and lines(said, "statuses") == ["statuses 2"]


def test_a_script_runs_as_one_job(start, tmp_path):
    first, second = outputs(start(["--scale smoke --studies counterexamples --out out"], [tmp_path, tmp_path]))
    assert lines(first, "statuses") == lines(second, "statuses") == ["statuses None"], first + second
    assert lines(first, "counterexamples") == lines(second, "counterexamples") != []
    assert lines(first, "|") and not lines(second, "|") and (tmp_path / "out/counterexamples.png").exists()
