"""The paper's scale needs accelerators to run, but its steps can be traced anywhere, on stand-ins for the data."""

import chex
import jax
import numpy as np
import pytest

from experiments.elle import studies as elle
from experiments.fedsvd import studies as fedsvd
from experiments.gtsono import studies as gtsono
from experiments.robustdlrt import studies as robustdlrt
from robustlr import training
from robustlr.training import _plan
from robustlr.training._federation import _clients
from robustlr.training._federation._plan import make_plan
from tests.helpers import KEY
from tests.pictures import blank_dataset
from tests.text import checkpoint, reviews, write_rows

pytestmark = pytest.mark.slow


def assert_traces(monkeypatch, options, **flags):
    dataset = blank_dataset(classes=10)
    monkeypatch.setattr(_plan, "load_data", lambda *_: dataset)
    monkeypatch.setattr(_plan, "channel_statistics", lambda _: (0.5, 0.25))
    plan = _plan.make_plan(training.Config(attack_examples=0, **options))
    state, step, batch = plan.state_template(), plan.step(), dataset.train.take(slice(plan.config.batch_size))
    after = jax.eval_shape(lambda state: step(state, KEY, 0, batch.x, batch.y, plan.cycles, **flags), state)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, state)


def test_robustdlrt(monkeypatch):
    (row,) = (row for row in robustdlrt.SCALES["paper"]()["cifar10-vgg11"].rows if row.label == "RobustDLRT")
    assert_traces(monkeypatch, row.candidates[0] | {"model": "vgg11"})  # The checkpoint's network, without its weights.


def test_elle(monkeypatch):
    trials = elle.SCALES["paper"]()["cifar10-preact-resnet18"].trials
    assert_traces(monkeypatch, next(trial.options for trial in trials if trial.options.get("penalty") == "elle-a"))


def test_gtsono(monkeypatch):
    study = gtsono.SCALES["paper"]()["cifar10-trades"]
    assert_traces(monkeypatch, study.options | study.arms["c-GTSONO"][0] | {"eps": 0.03}, refresh=True)


def test_fedsvd(tmp_path):
    (arm,) = (
        arm for arm in fedsvd.SCALES["paper"]()["epsilon-6"].arms if (arm.dataset, arm.label) == ("sst2", "fedsvd")
    )
    small = {"model": str(checkpoint(tmp_path / "model", "roberta")), "accountant": "rdp"}
    source = write_rows(tmp_path / "rows", train=reviews(2000), dev=reviews(4))
    plan = make_plan(training.FederateConfig(data=(str(source),), **arm.options | small))
    microbatch, lengths = plan.task.batching(plan.arrays["train"])

    def one_round(params, rows, lengths, message, own, terms):
        update, _ = _clients._step(plan, microbatch, params, rows, lengths, KEY, message, None, own, terms)
        return plan.federation.server_step(KEY, params, message, jax.tree.map(lambda x: x[None], update))

    terms = np.float32([plan.rates[0], plan.ledger.accounts[0].noise_multiplier, plan.config.learning_rate])
    after = jax.eval_shape(one_round, plan.params, plan.arrays["train"], lengths, plan.first, plan.clients[0], terms)
    chex.assert_trees_all_equal_shapes_and_dtypes(after.arrays, plan.first.arrays)
