"""The Torch-Pruning control of the study of `compress`."""

import numpy as np
import pytest

from robustlr import training
from robustlr.data import PADDING
from tests.text import checkpoint, reviews

pytestmark = pytest.mark.slow


def test_a_pruned_language_model_meets_the_size_and_recovers(tmp_path):
    pytest.importorskip("torch_pruning")
    from experiments.compress import pruning

    (text := tmp_path / "text.txt").write_text(" ".join(row["text"] for row in reviews(200)))
    model = checkpoint(tmp_path / "model", "gpt2")
    config = training.CompressConfig(model=str(model), data=str(text), compression=0.3, calibration_examples=8)
    plan = training.compressing.make_plan(config)
    pruned = pruning.pruned(plan, seconds=0.3)
    assert 0.8 * plan.size < pruned.facts["parameters"] <= plan.size and pruned.facts["steps_taken"] > 0
    logits = pruned.apply(np.int32([[5, 6, PADDING]]))
    assert logits.dtype == np.float32 and logits[0, :2].all() and not logits[0, 2].any()
