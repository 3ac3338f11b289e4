"""`federate` on text. test_guarantee.py has its promises of privacy."""

import json
import shutil

import jax
import numpy as np
import pytest

from robustlr import data, models, training
from robustlr.cli import main
from robustlr.simulation import with_defaults
from robustlr.simulation._clients import Clients
from robustlr.simulation._plan import make_plan
from robustlr.store import checkpoints
from tests.helpers import KEY, ROOT, assert_close
from tests.text import checkpoint, reviews, write_rows

SECRET = "not a secret at all"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("federate")
    for family in ("bert", "llama"):
        checkpoint(root / family, family)
    odd = [{"text": "", "label": "bad"}, {"text": "good " * 999, "label": "good"}]
    write_rows(root / "reviews", train=reviews(1000) + odd, dev=reviews(40, seed=1))
    write_rows(root / "unlabelled", train=odd, test=[{"text": "a", "label": -1}])
    write_rows(root / "unnamed", admissions=odd, blood_test_notes=odd)
    return root


def options(root, **changes):
    defaults = {"data": root / "reviews", "model": root / "bert", "per_round": 1, "max_tokens": 8, "rounds": 4}
    return training.FederateConfig(**defaults | ({} if "epsilon" in changes else {"no_privacy": True}) | changes)


def test_the_command_learns_privately_and_leaves_an_adapter(root, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ROBUSTLR_SECRET", SECRET)
    command = f"federate --data {root}/reviews --model {root}/bert --epsilon 6 --out {tmp_path} --clients 2 "
    command += "--rounds 4 --local-steps 10 --batch-size 501 --max-tokens 16 --precision bfloat16"
    assert main(command.split()) == 0
    assert "for one row. Another run spends more" in (printed := capsys.readouterr().out)
    report, held = json.loads((tmp_path / "report.json").read_text()), reviews(40, seed=1)
    model = models.load_adapter(tmp_path / "adapter")
    answers = np.take(model.classes, np.argmax(model([row["text"] for row in held]), 1))
    assert report["clean_accuracy"] == np.mean(answers == [row["label"] for row in held]) > 0.9
    assert all(5.9 < client["epsilon"] <= 6 for client in report["privacy"]["clients"])
    assert 1.0 in [client["sample_rate"] for client in report["privacy"]["clients"]]
    sent = 4 * (2 * 16 * 8 + 16 * 2 + 2)  # Two B and the head.
    assert (report["federation"]["bytes_up"], report["federation"]["bytes_down"]) == (4 * sent, 4 * (sent + 4 * 2 * 64))
    assert "Another run on the same rows spends more" in (tmp_path / "report.html").read_text()

    shutil.rmtree(tmp_path / "adapter")
    assert main(command.split()) == 0 and capsys.readouterr().out == printed and (tmp_path / "adapter").exists()
    for other in (f"{command} --rank 4", f"train --out {tmp_path}", f"evaluate {tmp_path}"):
        assert main(other.split()) == 2
    texts = ["a good film", "bad"]
    assert_close(training.load(tmp_path)(texts), models.load_adapter(tmp_path / "adapter")(texts))


def test_the_preset_for_many_rows_gives_way_to_the_users_choices():
    def resolved(text=True, **given):
        config = training.FederateConfig(preset="many-rows", epsilon=6, **given)
        return with_defaults(config, text=text, pretrained=True, clients=40)

    assert (resolved().per_round, resolved().server_momentum, resolved(rank=4).rank) == (32, 0.8, 4)
    assert resolved(method="flora").server_momentum is None and resolved(optimizer="adam").learning_rate == 0.01
    with pytest.raises(ValueError, match="is for text"):
        resolved(text=False)


def test_a_run_with_momentum_resumes_to_the_same_model_and_sends_no_velocity(root, tmp_path):
    config = options(root, preset="many-rows", per_round=None, clients=2, rank=2, batch_size=8, rounds=3)
    report = training.federate(config, tmp_path / "whole", progress=False)
    assert report["federation"]["bytes_down"] - report["federation"]["bytes_up"] == 3 * 2 * 6 * 2 * 2 * 4  # Of A.
    shutil.copytree(tmp_path / "whole", run := tmp_path / "resumed")
    for name in ("adapter", "checkpoints/3"):
        shutil.rmtree(run / name)
    (run / "report.json").unlink()
    training.federate(config, run, progress=False)
    whole, resumed = (checkpoints.read(folder / "checkpoints/3").arrays for folder in (tmp_path / "whole", run))
    assert any("velocity" in path and array.any() for path, array in whole.items())
    assert_close(resumed, whole)


@pytest.mark.slow
def test_on_a_transformer_under_sgd_fedsvd_equals_an_orthonormal_a_that_stays_fixed(root, tmp_path):
    logits = {}
    for method in ("fedsvd", "orthonormalize-once", "ffa-lora"):
        report = training.federate(options(root, method=method), tmp_path / method, progress=False)
        logits[method] = np.asarray(models.load_adapter(tmp_path / method / "adapter")(["a good film", "bad plot"]))
        assert report["federation"]["row_space_drift"] < 1e-5
    assert_close(logits["fedsvd"], logits["orthonormalize-once"], 1e-4)
    assert np.abs(logits["fedsvd"] - logits["ffa-lora"]).max() > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"method": "flora", "dora": True, "preset": "paper", "weighting": "equal"},
        {"method": "fedlrt", "rank": 4, "correction": "full", "epsilon": 6, "optimizer": "adam"},
        {"method": "public-subspace", "clients": 1000, "per_round": 40, "epsilon": 6},
        {"method": "dense", "model": "llama", "head": "stock"},
    ],
)
def test_the_adapter_is_the_model_that_was_measured(root, tmp_path, changes):
    config = options(root, **changes | {"model": root / changes.get("model", "bert"), "rounds": 2})
    report, held = training.federate(config, tmp_path, progress=False), reviews(40, seed=1)
    log_p = jax.nn.log_softmax(models.load_adapter(tmp_path / "adapter")([row["text"] for row in held]))
    assert_close(
        report["test_loss"], -np.mean(log_p[np.arange(40), np.int32([row["label"] == "good" for row in held])])
    )


def test_a_decoder_is_scored_on_its_continuations_alone(root, tmp_path):
    rows = [
        {"ctx": "the film", "endings": ["is very good", "bad", "a plot"], "label": 0},
        {"ctx": "a", "endings": ["", "film"], "label": 0},
    ]
    plan = make_plan(options(root, data=write_rows(tmp_path, train=rows, dev=rows), model=root / "llama", clients=1))
    model = models.load_text_model(KEY, root / "llama", head="language-model")
    texts = [f"the film {ending}" for ending in rows[0]["endings"]]
    log_p, ids = np.asarray(jax.nn.log_softmax(model(texts))), model.tokenize(texts)["ids"]
    means = np.array([np.mean([log_p[i, t, ids[i, t + 1]] for t in range(1, 1 + n)]) for i, n in enumerate([3, 1, 2])])
    losses = jax.jit(jax.vmap(plan.learner.loss, (None, 0, None)))(plan.params, plan.arrays["train"], KEY)
    assert_close(losses, np.array([-means[0], 0]))
    scores = np.asarray(jax.jit(plan.learner.score)(plan.params, plan.arrays["test"]))
    assert_close(scores[0, 0], np.log(np.exp(means).sum()) - means[0])
    assert scores[1].tolist() == [means.argmax() == 0, 0]


def test_a_row_keeps_its_client_in_any_order_of_the_file(root, tmp_path):
    def held(rows):
        plan = make_plan(options(root, data=write_rows(tmp_path, train=rows, dev=reviews(2)), method="dense"))
        return [plan.arrays["train"]["ids"][own].tolist() for own in plan.clients]

    assert held(reviews(80)) == held(reviews(80)[::-1])


@pytest.mark.cpu
def test_the_backbone_is_held_once_and_the_head_gets_no_adapter(root):
    plan = make_plan(options(root, clients=1000, targets="output"))
    ((held, _, _),) = Clients(plan, plan.clients, plan.sizes, plan.rates)._held
    buffers = [{leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(tree)} for tree in (plan.learner.params, held)]
    assert buffers[0] < buffers[1] and "head/output/kernel" in plan.first.arrays


def test_the_users_own_clients_are_kept(root, tmp_path):
    rows = [row | {"site": "north" if n < 7 else "south"} for n, row in enumerate(reviews(10))]
    sites = [write_rows(tmp_path / str(n), train=rows[:n], dev=reviews(2)) for n in (10, 1)]
    plan = make_plan(options(root, data=sites[0], client_column="site", method="dense"))
    assert (plan.names, plan.sizes) == (["north", "south"], [7, 3])
    assert make_plan(options(root, data=sites, method="dense")).sizes == [10, 1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--epsilon 6, or --no-privacy"),
        ("--epsilon 6 --no-privacy", "either"),
        ("--epsilon 0", "--epsilon must be above 0"),
        ("--epsilon 0.0001 --batch-size 999 --method dense", "cannot be met"),
        ("--epsilon 6 --concentration 1", "say so with --public-labels"),
        ("--no-privacy --clients 1000000000", "--clients must be at most 1,000,000"),
        ("--no-privacy --local-steps 1000000000", "--local-steps must be at most 10,000"),
        ("--no-privacy --rounds 100000 --clients 1001", "--rounds times --clients"),
        ("--no-privacy --delta 0.1", "--delta has no meaning"),
        ("--no-privacy --clients 9999", "at most the 1,002 training rows"),
        ("--no-privacy --per-round 7", "at most the 6 clients"),
        ("--no-privacy --beta 1", "--beta has no meaning with --method fedsvd"),
        ("--no-privacy --method flora --server-momentum 0.5", "--server-momentum has no meaning"),
        ("--no-privacy --targets q_proj", "matches no kernel"),
        ("--no-privacy --task language-model", "is an encoder"),
        ("--no-privacy --data ROOT/reviews/dev.jsonl", "named like held-out rows"),
        ("--no-privacy --data ROOT/reviews/.", "one source twice"),
        ("--no-privacy --data ROOT/unlabelled", "'-1' is in held-out rows"),
        ("--no-privacy --data ROOT/unnamed", "Cannot tell which split"),
        ("--no-privacy --model cnn", "needs a pretrained"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(root, tmp_path, capsys, flags, message):
    flags = flags.replace("ROOT", str(root))
    assert main(f"federate --data {root}/reviews --model {root}/bert --out {tmp_path}/run {flags}".split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run").exists()


def test_a_private_run_stored_in_format_1_opens_with_its_ledger_and_its_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(ROOT / "tests/stored/federated-run-1", tmp_path / "run")
    stored, held = json.loads((run / "report.json").read_text()), reviews(8, seed=1)
    checkpoint(tmp_path / "bert"), write_rows(tmp_path / "rows", train=reviews(60), dev=held)
    log_p = np.asarray(jax.nn.log_softmax(models.load_adapter(run / "adapter")([row["text"] for row in held])))
    assert_close(-log_p[range(8), [1, 0] * 4].mean(), stored["test_loss"])
    (run / "report.json").unlink()
    config = training.FederateConfig(data="rows", model="bert", epsilon=6, clients=2, rounds=2, rank=2)
    report = training.federate(config, run, progress=False)
    assert report["privacy"]["epsilon"] == pytest.approx(stored["privacy"]["epsilon"], rel=1e-3)
    assert report["federation"]["bytes_up"] == stored["federation"]["bytes_up"]


def test_a_run_on_images_loads_predicts_and_exports(tmp_path):
    options = {"model": "convnet", "clients": 2, "rounds": 1, "no_privacy": True}
    report = training.federate(training.FederateConfig(**options), tmp_path, progress=False)
    test = data.load("digits").test
    np.savez(tmp_path / "new.npz", x=test.x)
    for model in (tmp_path, training.export(tmp_path, formats="safetensors")["safetensors"]):
        answers = training.predict(model, tmp_path / "new.npz")
        assert np.mean(answers.logits.argmax(-1) == test.y) == pytest.approx(report["clean_accuracy"])
