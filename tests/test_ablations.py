"""The scripts that train in loops of their own, to take a method apart."""

import json

import jax
import numpy as np
import pytest

from experiments.frontier import averaging
from experiments.robustdlrt import ablation, ladder
from robustlr import Tucker, data, models
from robustlr.weights import factors_in
from tests.helpers import KEY, assert_close, assert_orthonormal, normal


def test_a_change_of_gauge_keeps_the_kernel_and_each_column_s_side():
    before = Tucker(normal(6, 3), normal(3, 3, 3, 2, seed=1), normal(5, 2, seed=2))
    after = ladder._gauged(before)
    assert_close(after.dense(), before.dense())
    assert_orthonormal(after)
    assert (np.diag(after.U.T @ before.U) > 0).all()


@pytest.mark.slow
def test_frozen_bases_stay_while_the_cores_train():
    digits = data.load("digits")
    trainer = ladder.Trainer(models.build(KEY, "mlp", (8, 8, 1), 10, width=0.1), digits.train, rank=4, epochs=1)
    params, _ = trainer.fit(ladder.Rule("frozen"), ladder.Strengths(), settle=0, seed=0)
    for path, weight in factors_in(params).items():
        np.testing.assert_array_equal(weight.U, factors_in(trainer.start)[path].U[:, :4])
    assert trainer.movement(params) > 0.01 and trainer.movement(trainer.start) == 0


@pytest.mark.slow
def test_the_ablation_writes_its_table_and_plot(tmp_path):
    ablation.main(["--scale", "smoke", "--out", str(tmp_path)])
    records = [json.loads(path.read_text()) for path in tmp_path.glob("records/*.json")]
    assert len(records) == 2 and all(0.3 < r["attacked"] <= r["clean"] and r["removed"] > 0.9 for r in records)
    assert "2 of 2 runs" in (tmp_path / "ablation.md").read_text() and (tmp_path / "ablation.png").exists()


@pytest.mark.slow
def test_a_watched_run_s_longest_average_lags_behind_its_last_step(tmp_path):
    averaging.main(["--scale", "smoke", "--out", str(tmp_path)])
    ((last, *_, longest),) = (json.loads(path.read_text())["models"] for path in tmp_path.glob("records/*.json"))
    assert last["robust"] != longest["robust"] and min(last["clean"], longest["clean"]) > 0.5
    (watched,) = tmp_path.glob("runs/*-watched")
    kept = watched.with_name(watched.name.removesuffix("-watched"))
    assert json.loads((kept / "report.json").read_text())["validation_accuracy"] > 0.5


@pytest.mark.slow
def test_a_torch_model_is_attacked_alike_by_our_code_and_by_its_own():
    """A linear model's worst point is a corner of the box, which both reach."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from experiments.compress import torch_attacks, twins

    class Linear(twins.Twin):
        head = property(lambda self: self.net)

        def forward(self, x):
            return self.net(x)

    torch.manual_seed(0)
    model, x = Linear(), np.full((3, 4), 0.5, "float32")
    model.net = torch.nn.Linear(4, 2)
    gap = (model.net.weight[1] - model.net.weight[0]).detach().numpy()
    apply_fn = torch_attacks.in_jax(model)
    assert_close(jax.jit(jax.grad(lambda x: np.float32([-1, 1]) @ apply_fn((), x).sum(0)))(x), np.tile(gap, (3, 1)))
    points = torch_attacks.attacked(model, torch.tensor(x), torch.tensor([[9.0, -9.0]] * 3), 0.1, steps=2)
    assert_close(points.numpy(), x + 0.1 * np.sign(gap))
