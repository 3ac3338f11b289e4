import dataclasses
import shutil

import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

import robustlr
from robustlr import data, training
from robustlr._tree import named_leaves
from robustlr.store._folder import RunFolder
from robustlr.training import Config
from robustlr.training._distillation import Distillation
from robustlr.training._planning import make_plan
from tests.helpers import assert_close, normal

MODELS = "tests.training.user_models"
BRIEF = Config(epochs=1, batch_size=128, learning_rate=0.01, attack_examples=0)


def train(out, **options):
    return training.train(dataclasses.replace(BRIEF, **options), out, progress=False)


def plan(**options):
    return make_plan(dataclasses.replace(BRIEF, **options))


def changed(before, after):
    before, after = named_leaves(before), named_leaves(after)
    return {path for path in before if not np.array_equal(before[path], after[path])}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A low-rank run with BatchNorm, whose ranks have fallen."""
    folder = tmp_path_factory.mktemp("source")
    train(folder, model=f"{MODELS}:small", rank=8, compression=0.7, epochs=3)
    return folder


@pytest.mark.parametrize("options", [{}, {"method": "dense"}, {"rank": 8}, {"freeze": "conv"}], ids=str)
def test_a_warm_start_computes_what_the_earlier_model_does(source, options):
    warm, x = plan(warm_start=source, **options), data.load("digits").test.x[:16]
    state = warm.first_state()
    logits = jax.jit(robustlr.factored(warm.network.infer))(state.params, state.model_state, x)
    assert_close(logits, training.load(source)(x), 1e-4)


def test_a_low_rank_model_goes_on_at_its_own_ranks_and_regulariser(source):
    warm, report = plan(warm_start=source), RunFolder(source).read_json("report.json")
    assert [layer.rank and list(layer.rank) for layer in warm.layers()] == [layer["rank"] for layer in report["layers"]]
    assert (warm.config.beta, warm.config.tolerance) == (report["config"]["beta"], 0)
    assert warm.adaptive != plan(warm_start=source, rank=8).adaptive == {"conv/kernel": (8, 8)}


def test_adversarial_training_of_the_head_alone_leaves_the_rest_bit_for_bit(source, tmp_path):
    start = shutil.copytree(source, tmp_path / "start")
    options = {"train_only": "head", "adversarial": "rs-fgsm", "penalty": "elle-a", "eps": 0.1, "monitor_examples": 0}
    report = train(tmp_path / "run", warm_start=start, **options)
    assert changed(training.load(source).params, training.load(tmp_path / "run").params) == {"head/kernel", "head/bias"}
    assert report["compression"] == RunFolder(source).read_json("report.json")["compression"]

    assert train(tmp_path / "run", warm_start=source, **options) == report  # The earlier run may move.
    with pytest.raises(ValueError, match=r"its --warm-start was .*start, with other weights"):
        train(tmp_path / "run", warm_start=shutil.copytree(tmp_path / "run", tmp_path / "other"), **options)


@pytest.mark.slow
def test_compression_counts_frozen_layers_and_decay_leaves_them_alone(tmp_path):
    options = {"model": f"{MODELS}:stack", "freeze": ("Dense_0", "BatchNorm"), "compression": 0.25, "weight_decay": 0.5}
    report = train(tmp_path, epochs=2, regularize_ends=True, **options)
    assert 0.25 <= report["compression"]["rate"] < 0.27
    moved = changed(plan(**options).network.params, robustlr.densify(training.load(tmp_path).params))
    assert {path.partition("/")[0] for path in moved} == {"<b>$x_$", "Dense_1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"optimizer": "gtsono", "batch_adversary": 0.01}, {"epsilon": 6.0}, {"adversarial": "free", "eps": 0.1}],
    ids=str,
)
def test_every_kind_of_step_holds_frozen_layers_still(options, tmp_path):
    options = options | {"model": f"{MODELS}:small", "freeze": ("first", "norm", "head/kernel"), "rank": 4}
    train(tmp_path, **options)
    moved = changed(plan(**options).network.params, robustlr.densify(training.load(tmp_path).params))
    assert moved == {"conv/kernel", "conv/bias", "head/bias"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "mlp"}, "--model is mlp, but --warm-start .* has tests.training.user_models:small. Leave out"),
        ({"seed": 1}, "may have trained on examples that are now held out. Give --seed 0 --validation 0.1"),
        ({"start": "scratch"}, "--start scratch would discard"),
        ({"epsilon": 6}, "--warm-start cannot go with --epsilon"),
        ({"warm_start": "nowhere"}, "must be a finished run of `robustlr train` or `compress`, but 'nowhere' is not"),
        ({"freeze": "haed"}, "--freeze 'haed' matches no parameter. The model's layers are first, norm, conv, head"),
        ({"train_only": "("}, r"--train-only must be a valid regular expression, got '\('"),
        ({"freeze": "."}, "leaves nothing to train"),
        ({"freeze": "conv", "train_only": "head"}, "not both"),
        ({"teacher": "nowhere"}, "--teacher must be a finished run"),
        ({"temperature": 4}, "--temperature needs --teacher"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(source, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", **{"warm_start": source} | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("shape", "classes", "message"), [((8, 8, 3), 10, "shape"), ((8, 8, 1), 3, "the classes")])
def test_data_that_the_earlier_model_does_not_fit_is_refused(source, tmp_path, shape, classes, message):
    np.savez(tmp_path / "other.npz", x=np.random.default_rng(0).random((60, *shape)), y=np.arange(60) % classes)
    with pytest.raises(ValueError, match=f"was trained on .*{message}.*Give that run's --data, which was digits"):
        plan(warm_start=source, data=tmp_path / "other.npz")


def test_the_distillation_loss_has_its_closed_form():
    student, teacher, y = normal(4, 3), normal(4, 3, seed=1), np.array([0, 2, 1, 1])
    distillation = Distillation(None, None, lambda params, state, x: teacher, share=0.3, temperature=2.0)
    p, q = softmax(teacher / 2, -1), softmax(student / 2, -1)
    expected = -0.7 * np.log(softmax(student, -1)[range(4), y]) + 0.3 * 4 * entropy(p, q, axis=-1)
    assert_close(distillation.loss(student, distillation.targets(None, y)), expected)


def test_the_loss_exponent_bounds_the_teacher_s_loss_too(source):
    taught = plan(teacher=source, adversarial="clean", eps=0.1, loss_exponent=0.5)
    logits, batch = 3 * normal(4, 10), taught.dataset.train.take(slice(4))
    objective, x = taught.objective(), batch.inputs()
    targets = taught.distillation.targets(x, batch.y)
    _, _, info = objective.grad(jax.random.key(0), lambda logits, x: logits, logits, objective.init(x), x, targets)
    assert_close(info.loss, 2 * np.mean(1 - np.exp(-taught.distillation.loss(logits, targets) / 2)))


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"adversarial": "rs-fgsm", "penalty": "elle-a", "eps": 0.02}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_student_learns_from_its_teacher_alone_when_the_labels_are_wrong(source, tmp_path, options):
    digits = data.load("digits")
    parts = {"x_train": digits.train.x, "y_train": (digits.train.y + 1) % 10}
    np.savez(tmp_path / "wrong.npz", **parts, x_test=digits.test.x, y_test=digits.test.y)
    options = options | {"monitor_examples": 0} if options else {}
    options |= {"model": "ode-mlp", "solver": "euler", "method": "dense", "epochs": 6, "data": tmp_path / "wrong.npz"}
    report = train(tmp_path / "run", teacher=source, teacher_share=1, **options)
    assert report["clean_accuracy"] > 0.7 * RunFolder(source).read_json("report.json")["clean_accuracy"] > 0.3
