"""The commands with their weights split over simulated devices."""

import json
import os
import subprocess
import sys

import jax
import pytest

import robustlr
from robustlr import training
from robustlr.training import make_plan
from tests.helpers import ROOT, assert_close

pytestmark = [pytest.mark.slow, pytest.mark.cpu]

OPTIONS = {"model": "tests.training.user_models:deep", "rank": 4, "epochs": 1, "batch_size": 64, "attack_examples": 0}
# It prints the largest share that one device holds of all but the cores and their statistics, after training.
WORKER = """
import collections, json, sys
from robustlr import training
from robustlr._tree import stored_leaves
from robustlr.training import _train

def fit(*arguments, fit=_train.fit):
    state, history = fit(*arguments)
    leaves = stored_leaves((state.params, state.optimizer_state)).values()
    arrays, held = [x for x in leaves if x.ndim < 2 or x.shape[-2:] != (8, 8)], collections.Counter()
    for shard in (shard for x in arrays for shard in x.addressable_shards):
        held[shard.device] += shard.data.nbytes
    print(len(held), max(held.values()) / sum(x.nbytes for x in arrays))
    return state, history

_train.fit = fit
training.train(training.Config(**json.loads(sys.argv[1])), sys.argv[2], progress=False)
"""


def train_on(devices, out, **options):
    command = [sys.executable, "-c", WORKER, json.dumps(OPTIONS | options), str(out)]
    settings = {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return list(map(float, done.stdout.split()))


def test_eight_devices_give_ones_model_and_each_holds_an_eighth(tmp_path, compile_quickly):
    assert train_on(1, tmp_path / "one", optimizer="sgd") == [1, 1]
    devices, share = train_on(8, tmp_path / "eight", optimizer="sgd", mesh="fsdp=8")
    assert devices == 8 and share <= 1.3 / 8
    assert_close(*(robustlr.densify(training.load(tmp_path / run).params) for run in ("one", "eight")))


def test_weights_are_in_their_shards_before_they_are_factorised():
    plan = make_plan(training.Config(**OPTIONS, mesh="fsdp=2,tensor=2"))
    large = [x for x in jax.tree.leaves(plan.network.params) if x.size >= 1024]
    assert len(large) == 3 and all(4 * x.addressable_data(0).size == x.size for x in large)


def test_compress_gives_the_same_model_on_a_mesh(tmp_path):
    training.train(training.Config(**OPTIONS | {"rank": None}, method="dense"), tmp_path / "dense", progress=False)
    reports = [
        training.compress(
            training.CompressConfig(model=tmp_path / "dense", compression=0.7, recover_steps=2, mesh=mesh),
            tmp_path / name,
            progress=False,
        )
        for name, mesh in (("whole", None), ("split", "fsdp=2,tensor=2"))
    ]
    assert reports[0]["layers"] == reports[1]["layers"]
    assert reports[0]["divergence"] == pytest.approx(reports[1]["divergence"], rel=0.02)
