import dataclasses
import json

import jax
import numpy as np
import optax
import pytest

from robustlr import data, optim, training
from robustlr.training import Config, _loop
from robustlr.training._planning import make_plan
from tests.helpers import assert_close

BASE = Config(model="ode-mlp", width=0.25, method="dense", optimizer="gtsono", batch_size=128, attack_examples=0)


def train(out, **changes):
    return training.train(dataclasses.replace(BASE, **changes), out, progress=False)


def metrics(folder):
    return [json.loads(line) | {"seconds": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_gtsono_learns_digits_and_its_adversary_ends_as_a_shrunken_negative_copy(tmp_path, monkeypatch):
    states, diagnostics = [], _loop.diagnostics
    monkeypatch.setattr(_loop, "diagnostics", lambda state: states.append(state) or diagnostics(state))
    report = train(tmp_path, epochs=40, learning_rate=0.1, r_u=9e-3, r_v=9e-2, eps_u=0.036, eps_v=0.36)
    assert report["clean_accuracy"] > 0.95
    assert metrics(tmp_path)[-1]["failed_refreshes"] == 0 and 0 < metrics(tmp_path)[0]["nonconcave"] < 1

    model, x = training.load(tmp_path), data.load("digits").test.inputs()
    v = optim.adversary(states[-1], model.params)
    u = optax.tree.sub(model.params, v)
    assert optax.tree.vdot(u, v) / optax.tree.norm(u) / optax.tree.norm(v) < -0.99
    assert optax.tree.norm(v) / optax.tree.norm(u) == pytest.approx(0.1, rel=0.1)
    assert 0 < np.abs(training.load(tmp_path, rk4_steps=16)(x) - model(x)).max() < 0.2


@pytest.mark.slow
def test_on_digits_the_default_game_is_matched_snopt():
    def trained(**changes):
        plan = make_plan(dataclasses.replace(BASE, epochs=10, **changes))
        network, optimizer, split = plan.network, plan.optimizer(), plan.dataset.train

        def loss(params, x, y):
            return optax.softmax_cross_entropy_with_integer_labels(network.infer(params, network.state, x), y).mean()

        @jax.jit
        def step(params, state, x, y):
            grads, curvature = optim.grad_and_curvature(loss, batch_size=128)(params, x, y)
            updates, state = optimizer.update(grads, state, params, curvature=curvature)
            return optax.apply_updates(params, updates), state

        with jax.enable_x64():
            params = optax.tree.cast(network.params, "float64")
            state = optimizer.init(params)
            for index in range(plan.steps):
                batch = split.take(np.random.default_rng(index).permutation(len(split))[:128])
                params, state = step(params, state, np.float64(batch.inputs()), batch.y)
            assert loss(params, split.inputs(), split.y) < 0.2
            return jax.device_get(params)

    assert_close(trained(), trained(optimizer="snopt", **optim.matched_snopt()), 1e-6)


@pytest.mark.slow
def test_a_low_rank_game_with_trades_resumes_to_the_same_model(tmp_path, monkeypatch):
    options = {"model": "ode-cnn", "method": "robust-dlrt", "rank": 4, "optimizer": "c-gtsono", "solver": "euler"}
    options |= {"adversarial": "trades", "adversarial_steps": 1, "eps": 0.01, "monitor_examples": 0}
    options |= {"epochs": 4, "batch_size": 32, "refresh_every": 20}
    assert train(tmp_path / "whole", **options)["clean_accuracy"] > 0.5

    def interrupt(plan, meter, state, done, *others, summary=_loop._summary):
        if done > 100:
            raise KeyboardInterrupt
        return summary(plan, meter, state, done, *others)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_loop, "_summary", interrupt)
        train(tmp_path / "broken", **options)
    train(tmp_path / "broken", **options)
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "whole")
    assert_close(*(training.load(tmp_path / name).params for name in ("broken", "whole")), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "snopt", "batch_adversary": 0.1, "adversarial": "free", "adversarial_steps": 2, "eps": 0.02},
        {"optimizer": "gda"},
    ],
)
def test_the_other_optimizers_learn(tmp_path, options):
    assert (
        train(tmp_path, epochs=20, monitor_examples=0 if "eps" in options else None, **options)["clean_accuracy"] > 0.85
    )


@pytest.mark.slow
@pytest.mark.cpu
def test_on_several_devices_a_solver_that_runs_out_of_steps_warns_and_the_run_stops(tmp_path):
    with pytest.warns(RuntimeWarning, match="used all its steps"), pytest.raises(FloatingPointError):
        train(tmp_path, optimizer="sgd", solver="bosh3", solver_max_steps=1, batch_size=32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"damping": 0.1}, "--damping is for snopt; got --optimizer gtsono"),
        ({"weight_decay": 0.1}, "not --weight-decay"),
        ({"epsilon": 3}, "cannot go with --epsilon"),
        ({"eps_v": 0.01}, "Raise eps_v"),
        ({"optimizer": "c-gtsono"}, "the model has none"),
        ({"model": "mlp", "width": None, "solver": "euler"}, "A solver is for a model with"),
        ({"solver": "dopri5", "solver_steps": 3}, "chooses its own steps"),
        ({"solver": "dopri5", "adversarial": "fgsm", "eps": 0.1, "penalty": "cure"}, "takes second derivatives"),
    ],
)
def test_mistakes_are_refused_before_training(changes, message):
    with pytest.raises(ValueError, match=message):
        make_plan(dataclasses.replace(BASE, **changes))
