import jax
import numpy as np
import optax
import pytest

from robustlr import training
from robustlr._tree import named_leaves
from robustlr.optim._basis import Rotation
from robustlr.optim._moments import transport
from robustlr.training._optimizers import inner_optimizer
from robustlr.training._planning import make_plan
from tests.helpers import KEY, assert_close

MODELS = "tests.training.user_models"
STEADY = {"optimizer": "muon", "learning_rate": 0.3, "schedule": "constant", "warmup": 0.0, "weight_decay": 0.0}


@pytest.mark.parametrize(
    ("options", "matrices"),
    [({"method": "dense"}, [""]), ({"method": "simultaneous", "rank": 4}, ["/U", "/S", "/V"])],
)
def test_hidden_kernels_take_a_nearly_orthogonal_step_and_all_else_adam_s(options, matrices):
    plan = make_plan(training.Config(model=f"{MODELS}:small", kernel_scale=0, **STEADY | options))
    params, optimizer = plan.state_template().params, plan.optimizer()
    grads = optax.tree.random_like(KEY, params)
    updates = named_leaves(jax.jit(lambda g: optimizer.update(g, optimizer.init(g), g)[0])(grads))
    for path in ["first/kernel", *(f"conv/kernel{factor}" for factor in matrices)]:
        update, gradient = (np.reshape(x[path], (-1, x[path].shape[-1])) for x in (updates, named_leaves(grads)))
        left, _, right = np.linalg.svd(gradient, full_matrices=False)
        along = -left.T @ update @ right.T / (0.3 * max(1, update.shape[1] / len(update)) ** 0.5)
        assert_close(along, np.diag(np.diag(along)), 1e-3)
        assert 0.6 < np.diag(along).min() <= np.diag(along).max() < 1.25
        del updates[path]
    sizes = [np.median(np.abs(update)) for update in updates.values()]
    assert "head/kernel" in updates and min(sizes) >= 0.1 and np.ptp(sizes) < 1e-3


def test_a_change_of_basis_only_turns_the_next_step():
    optimizer = inner_optimizer(training.Config(**STEADY), 10, hidden={"core"})
    rng = np.random.default_rng(0)
    first, second = rng.standard_normal((2, 3, 3, 5, 4), np.float32)
    left, right = (np.linalg.qr(rng.standard_normal((n, n), np.float32))[0] for n in (5, 4))

    def step(gradient, state):
        return optimizer.update({"core": gradient}, state, {"core": 0 * gradient})

    _, state = step(first, optimizer.init({"core": first}))
    turned = transport(state, {"core": Rotation(left, right, np.array([5, 4]))}, np.int32(0))
    assert_close(
        step(left.T @ second @ right, turned)[0]["core"], left.T @ step(second, state)[0]["core"] @ right, 1e-4
    )


@pytest.mark.parametrize("options", [{"model": f"{MODELS}:scanned"}, {"model": f"{MODELS}:small", "freeze": "first"}])
def test_it_traces_under_a_scan_and_beside_frozen_layers(options):
    plan = make_plan(training.Config(optimizer="muon", rank=4, **options))
    state, batch = plan.state_template(), plan.dataset.train.take(slice(32))
    jax.eval_shape(lambda state: plan.step()(state, KEY, 0, batch.x, batch.y, True), state)
    moments = named_leaves(optax.tree.get(state.optimizer_state, "MuonState").mu)
    assert moments.keys() >= plan.adaptive.keys() != set() and not moments.keys() & plan.frozen
