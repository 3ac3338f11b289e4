"""The examples in the public docstrings run. They assume the names `jax`, `jnp`, `np`, `optax` and `robustlr`."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import robustlr
from robustlr import data, models, training


def public_names(module, prefix=""):
    for name in module.__all__:
        member = getattr(module, name)
        yield from public_names(member, f"{name}.") if inspect.ismodule(member) else [(prefix + name, member)]


PUBLIC = dict(
    [
        *public_names(robustlr),
        *public_names(models, "models."),
        *public_names(data, "data."),
        *public_names(training, "training."),
    ]
)

# The library makes these, and users only read them.
RESULTS_AND_STATES = {
    "Layer",
    *("data.Dataset", "data.Split", "training.Predictions", "training.Trained"),
    *(f"attacks.{name}" for name in ("AttackResult", "Diagnostics", "EnsembleResult", "Finding", "Similarity")),
    *(f"federated.{name}" for name in ("Message", "Round")),
    *(f"multiindex.{name}" for name in ("Alignment", "BestPredictor", "Fit", "Teacher")),
    *(f"objectives.{name}" for name in ("Checkup", "ObjectiveInfo", "ObjectiveState")),
    *(f"optim.{name}" for name in ("Curvature", "DLRTState", "GDAState", "KroneckerState")),
    *(f"privacy.{name}" for name in ("Account", "GradientInfo")),
    *(f"regularizers.{name}" for name in ("Controller", "ControllerState")),
}
NEED_A_DOWNLOAD = {"models.TextModel", "models.load_adapter", "models.load_text_model", "models.save_adapter"}
SLOW = (
    "attacks.autoattack",
    "attacks.diagnose",
    "multiindex.",
    "objectives.",
    "privacy.",
    "training.",
)  # Prefixes of names.
NEEDS_SEVERAL_HOSTS = {"training.join_hosts"}


def example_of(name):
    namespace = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "robustlr": robustlr}
    return doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__ or "", namespace, name, None, 0)


WITH_EXAMPLES = [name for name in PUBLIC if example_of(name).examples]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The examples share it, so that those which need a finished run train it once."""
    return tmp_path_factory.mktemp("examples")


def test_every_public_function_and_class_has_an_example():
    assert set(PUBLIC) - set(WITH_EXAMPLES) == RESULTS_AND_STATES | NEED_A_DOWNLOAD | NEEDS_SEVERAL_HOSTS


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.startswith(SLOW)) for name in WITH_EXAMPLES]
)
def test_the_example_prints_what_it_shows(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    example, report = example_of(name), []
    assert any(line.want for line in example.examples), "The example shows no result."
    failures, _ = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not failures, "".join(report)
