"""A model past the limits is refused from its shapes."""

import json
import types

import jax
import psutil
import pytest

from robustlr.models import _zoo, create
from robustlr.models._network import build
from tests.helpers import KEY


@pytest.mark.parametrize(
    ("name", "shape", "classes", "width", "message"),
    [
        ("cnn", (8, 8, 1), 10, 64, "at least 4,7.* parameters; the limit is 2,000,000,000"),
        ("convnet", (8, 8, 1), 10, 1e300, "parameters; the limit"),
        ("wrn-1000-1000", (8, 8, 1), 10, None, "parameters; the limit"),
        ("wrn-6000004-1", (8, 8, 1), 10, None, "layers; the limit"),
        ("vit-99999-999-1-99999-4", (8, 8, 1), 10, None, "parameters; the limit"),
        ("mlp", (5000, 5000, 3), 10, None, "parameters; the limit"),
        ("mlp", (4,), 10**15, None, "parameters; the limit"),
        ("resnet18", (10**6, 10**6, 3), 10, None, "limit of 100,000,000 values"),
    ],
)
def test_a_model_past_a_limit_is_refused(name, shape, classes, width, message):
    with pytest.raises(ValueError, match=message):
        create(KEY, name, shape, classes, width=width)


def test_a_checkpoint_is_measured_before_its_weights_are_read(tmp_path):
    sizes = {"hidden_size": 10**5, "num_hidden_layers": 900, "num_attention_heads": 1, "intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "vit", "patch_size": 4}))
    with pytest.raises(ValueError, match="parameters; the limit"):
        create(KEY, str(tmp_path), (8, 8, 3), 2)


def test_the_memory_must_hold_the_copies_that_training_needs(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=6 * 10**6))
    count = sum(leaf.size for leaf in jax.tree.leaves(build(KEY, "mlp", (4,), 2).params))
    with pytest.raises(ValueError, match=f"{count:,} parameters, which need .* this machine has"):
        build(KEY, "mlp", (4,), 2, copies=5)


@pytest.mark.parametrize("name", ["wrn-16-3", "vit-8-2-2-12-4"])
def test_the_bound_from_a_name_is_below_the_true_size(name):
    assert 0.5 < _zoo._family_member(name).least_parameters / _zoo._parameters(name, (8, 8, 3), 2, None) <= 1
