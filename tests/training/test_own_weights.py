"""A user's own model keeps its weights."""

import json

import jax
import numpy as np
import pytest

import robustlr
from robustlr import data, training
from robustlr.simulation import _plan as federated
from robustlr.store._identity import with_stored_defaults
from robustlr.store._upgrade import upgraded
from robustlr.training._planning import make_plan
from tests.helpers import KEY, ROOT, assert_close
from tests.training.user_models import nearest_mean

MODEL = "tests.training.user_models:nearest_mean"


@pytest.fixture(scope="module")
def given():
    x = data.load("digits").test.inputs()
    return x, nearest_mean(KEY, x.shape[1:], 10)(x)


@pytest.mark.parametrize("options", [{}, {"method": "simultaneous", "preset": "paper"}])
def test_train_starts_from_them(given, options):
    plan = make_plan(training.Config(model=MODEL, rank=12, **options))
    params = plan.first_state().params
    assert plan.low_rank
    assert_close(jax.jit(plan.rewritten(plan.network.infer))(params, plan.network.state, given[0]), given[1], 1e-3)


def test_fedlrt_starts_from_them(given):
    plan = federated.make_plan(training.FederateConfig(model=MODEL, method="fedlrt", rank=12, no_privacy=True))
    assert_close(plan.learner.apply(robustlr.densify(plan.params), given[0]), given[1], 1e-3)


def test_only_scratch_discards_them(given):
    plan = make_plan(training.Config(model=MODEL, rank=12, start="scratch"))
    logits = plan.network.infer(robustlr.densify(plan.first_state().params), plan.network.state, given[0])
    assert np.mean(logits.argmax(1) == given[1].argmax(1)) < 0.5


def test_a_run_of_format_1_goes_on_with_the_defaults_that_it_began_with():
    stored = json.loads((ROOT / "tests/stored/run-1/run.json").read_text())
    stored["config"] |= {"model": MODEL, "start": "scratch", "augment": "shift-flip"}
    config = with_stored_defaults(training.Config(model=MODEL), upgraded("run.json", stored))
    assert (config.start, config.augment) == ("scratch", "shift-flip")
    stored["given"] = {"model": MODEL, "start": "scratch", "augment": "shift-flip"}  # Here they were asked for.
    today = with_stored_defaults(training.Config(model=MODEL), upgraded("run.json", stored))
    assert (today.start, today.augment) == (None, None)


def test_linen_variables_are_refused_at_any_depth():
    variables = {"params": {"w": np.ones((2, 2))}, "batch_stats": {"mean": np.zeros(2)}}
    with pytest.raises(ValueError, match="Linen variables dict"):
        robustlr.privacy.gradient(KEY, None, [{"student": variables}], [0], sample_rate=1, clip=1, noise_multiplier=1)
