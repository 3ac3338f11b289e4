"""The paper's scale needs accelerators to run, but its steps can be traced anywhere, on stand-ins for the data."""

import dataclasses

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from experiments.attacks import ours as attacks
from experiments.attacks import subjects
from experiments.deploy import streaming
from experiments.elle import ours as elle_steps
from experiments.elle import step_times as elle_times
from experiments.elle import studies as elle
from experiments.fedsvd import hessian
from experiments.fedsvd import ours as fedsvd_steps
from experiments.fedsvd import step_times as fedsvd_times
from experiments.fedsvd import studies as fedsvd
from experiments.frontier import studies as frontier
from experiments.gtsono import ours as gtsono_steps
from experiments.gtsono import step_times as gtsono_times
from experiments.gtsono import studies as gtsono
from experiments.harness import trainer
from experiments.multiindex import arms, risks
from experiments.robustdlrt import studies as robustdlrt
from experiments.speed import ours as speed_steps
from experiments.speed import steps as speed_times
from experiments.speed import wide_layer
from experiments.speed.text import ours as text_steps
from experiments.speed.text import steps as text_times
from robustlr import models, multiindex, training
from robustlr.models import _network
from robustlr.simulation import client_step, make_plan
from robustlr.tasks import Classification
from robustlr.training import _planning
from tests.helpers import KEY
from tests.pictures import blank_dataset
from tests.text import checkpoint, reviews, write_rows

pytestmark = pytest.mark.slow


def weightless(*arguments, **options):
    """A zoo model with zeros for weights, which take no memory."""
    graph, params, rest = nnx.split(nnx.eval_shape(lambda: models.create(*arguments, **options)), nnx.Param, ...)
    rest = jax.jit(lambda: nnx.split(models.create(*arguments, **options), nnx.Param, ...)[2])()
    return nnx.merge(graph, jax.tree.map(lambda w: np.broadcast_to(w.dtype.type(0), w.shape), params), rest)


def assert_traces(monkeypatch, options, side=32, **flags):
    dataset = blank_dataset(classes=10, side=side)
    monkeypatch.setattr(_network, "untrained", weightless)
    monkeypatch.setattr(_planning, "load_task", lambda *_: (dataset, Classification(dataset.classes)))
    monkeypatch.setattr(_planning, "channel_statistics", lambda _: (0.5, 0.25))
    plan = _planning.make_plan(training.Config(**options))
    state, step, batch = plan.state_template(), plan.step(), dataset.train.take(slice(plan.config.batch_size))
    after = jax.eval_shape(lambda state: step(state, KEY, 0, batch.x, batch.y, plan.cycles, **flags), state)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, state)


@pytest.mark.parametrize(
    ("study", "label", "architecture"),
    [
        ("cifar10-vgg11", "RobustDLRT", "vgg11-large"),
        ("imagenet-vit-l32", "RobustDLRT", "vit-l32"),
        ("methods", "Cayley SGD", "vgg16-large"),
        ("methods", "Projected SGD", "vgg16-large"),
        ("methods", "CondLR 0.5, 50%", "vgg16-large"),
        ("methods", "SVDPrune, 50%", "vgg16-large"),
        ("simultaneous", "Simultaneous, regularised", "vgg16-large"),
        ("adversarial", "RobustDLRT", "vgg16-large"),
        ("full-rank", "Dense, beta 0.01", "vgg16-large"),
    ],
)
def test_robustdlrt(monkeypatch, study, label, architecture):
    (options,) = (row.candidates[0] for row in robustdlrt.SCALES["paper"][study].rows if row.label == label)
    assert_traces(monkeypatch, options | {"model": architecture}, options["image_size"])


def test_elle(monkeypatch):
    rows = elle.SCALES["paper"]["cifar10-preact-resnet18"].rows
    assert_traces(monkeypatch, next(row.options for row in rows if row.options.get("penalty") == "elle-a"))


def test_gtsono(monkeypatch):
    study = gtsono.SCALES["paper"]["cifar10-trades"]
    (options,) = (row.candidates[0] for row in study.rows if row.label == "c-GTSONO")
    assert_traces(monkeypatch, study.options | options | {"eps": 0.03}, refresh=True)


def test_fedsvd(tmp_path):
    (arm,) = (row for row in fedsvd.SCALES["paper"]["epsilon-6"].rows if (row.dataset, row.label) == ("sst2", "fedsvd"))
    small = {"model": str(checkpoint(tmp_path / "model", "roberta")), "accountant": "rdp"}
    source = write_rows(tmp_path / "rows", train=reviews(2000), dev=reviews(4))
    plan = make_plan(training.FederateConfig(data=(str(source),), **arm.options | small))
    microbatch, lengths = plan.learner.batching(plan.arrays["train"])

    def one_round(params, rows, lengths, message, own, terms):
        update, _ = client_step(plan, microbatch, params, rows, lengths, KEY, message, None, own, terms)
        return plan.federation.server_step(KEY, params, message, jax.tree.map(lambda x: x[None], update))

    terms = np.float32([plan.rates[0], plan.sizes[0], plan.ledger.accounts[0].noise_multiplier, 0.5])
    after = jax.eval_shape(one_round, plan.params, plan.arrays["train"], lengths, plan.first, plan.clients[0], terms)
    chex.assert_trees_all_equal_shapes_and_dtypes(after.arrays, plan.first.arrays)


def test_frontier(monkeypatch):
    assert_traces(monkeypatch, frontier.SCALES["paper"]["cifar10"].rows[0].options)


def test_multiindex():
    study = risks.SCALES["paper"]["arms"]
    teacher, start = multiindex.teacher(KEY, "he2", d=study.d), multiindex.two_layer(KEY, d=study.d)
    options = {"steps": study.steps, "batch_size": 300, "train": "all", "attack": study.attack}
    after = jax.eval_shape(lambda: arms._adversarial(KEY, start, teacher, 1.0, **options))
    chex.assert_trees_all_equal_shapes_and_dtypes(after, start)


def test_the_hessian():
    """Its steps are NumPy's, so they are taken, on a few rows."""
    x, interval = np.random.default_rng(0).standard_normal((40, 16)), hessian.SCALES["paper"][2]
    start, refactorize = hessian.methods(x)["FedSVD"]
    assert all(1 <= number <= bound for number, bound in hessian.train(x, x[:, 0] > 0, start(0), refactorize, interval))


def test_the_networks_that_are_attacked_and_deployed(monkeypatch):
    from experiments.deploy import onnx_speed  # The quick tests collect this file, and have no onnxruntime.

    recipe = attacks.recipe("cifar10", blank_dataset(classes=10), subjects.SCALES["paper"].training_steps)
    assert_traces(monkeypatch, dataclasses.asdict(recipe))
    scale = streaming.SCALES["paper"]
    assert scale.side == onnx_speed.SCALES["paper"]["image_size"]
    assert_traces(monkeypatch, onnx_speed.SCALES["paper"] | {"model": scale.model, "method": "dense"}, scale.side)


@pytest.mark.parametrize(
    ("side", "case", "workload"),
    [
        (speed_steps, "robust-dlrt", speed_times.SCALES["paper"][0]),
        (elle_steps, "elle", elle_times.SCALES["paper"]),
        (gtsono_steps, "refresh", gtsono_times.SCALES["paper"]),
        (text_steps, "robust-dlrt", text_times.SCALES["smoke"]),
    ],
    ids=["speed", "elle", "gtsono", "text"],
)
def test_the_timed_steps(monkeypatch, side, case, workload):
    monkeypatch.setattr(trainer, "_cycle", lambda step, s, x, y, low_rank, _: (s, step(s, KEY, 0, x, y, low_rank)))
    monkeypatch.setattr(trainer, "Counted", lambda timed, _: timed)
    before, after = jax.eval_shape(lambda x, y: side.prepare(case, workload, x, y), *workload.batch_of(None))
    chex.assert_trees_all_equal_shapes_and_dtypes(after, before)


def test_the_wide_layer():
    before = jax.eval_shape(lambda: wide_layer.start(wide_layer.WIDTHS["paper"]))
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(wide_layer.step, *before)[:2], before[:2])


def test_the_timed_private_step(tmp_path):
    (workload, _), *_ = fedsvd_times.SCALES["paper"]
    small = dataclasses.replace(workload, model=str(checkpoint(tmp_path / "model", "roberta")))
    source = write_rows(tmp_path / "rows", train=reviews(600), dev=reviews(4))
    updates = jax.eval_shape(fedsvd_steps.prepare("ours", small, *small.batch_of(str(source))))
    assert len(updates) == workload.steps
