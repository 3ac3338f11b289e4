"""A run.json that does not say which options were given still fits the command that wrote it."""

import json

import pytest

from robustlr import training
from robustlr.store import upgraded
from robustlr.store._identity import with_stored_defaults
from robustlr.training._planning import make_plan

THEN = {"rank": 32, "tolerance": 0.1, "beta": 0.075}


@pytest.mark.parametrize(
    ("command", "old_defaults"),
    [
        ({}, THEN),
        ({"rank": 8}, THEN),
        ({"compression": 0.8}, {"beta": 0.075}),
        ({"preset": "compress"}, {}),
        ({"preset": "compress", "rank": 8}, {}),
        ({"preset": "robust"}, {}),
        ({"preset": "paper"}, {}),
        ({"method": "dlrt"}, {}),
        ({"method": "simultaneous"}, {"learning_rate": 0.003}),
        ({"method": "simultaneous", "preset": "compress"}, {"learning_rate": 0.003}),
    ],
)
def test_a_fine_tuning_resumes_with_the_defaults_that_it_began_with(command, old_defaults):
    command = {"model": "mlp", "start": "svd"} | command
    began = make_plan(training.Config(kernel_scale=0, **old_defaults | command))
    config = json.loads(json.dumps(vars(began.config)))
    del config["kernel_scale"]
    stored = upgraded("run.json", began.describe() | {"config": config})
    assert make_plan(with_stored_defaults(training.Config(**command), stored), stored).config == began.config
