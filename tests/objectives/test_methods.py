import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from robustlr import attacks
from robustlr.objectives import FGSM, GAT, PGD, TRADES, AdvMixUp, HalfBatch, NuAT, Objective
from robustlr.objectives._objective import METHODS
from tests.helpers import KEY, assert_close, normal
from tests.objectives.problems import (
    EPS,
    PARAMS,
    X,
    Y,
    cross_entropy,
    first_step,
    input_gradient,
    model,
    plain_gradient,
)

ELLE_GAT = GAT(variant="elle")
REACH = {"n-fgsm": 3, "advmixup": 2, ELLE_GAT: 2, "free": 0, "clean": 0}


def distances(clean, logits):
    """Each method's batch mean, by other routes than the library's."""
    p, q, difference = jax.nn.softmax(clean), jax.nn.softmax(logits), logits - clean
    return {
        TRADES: optax.kl_divergence(jnp.log(q), p).mean(),
        GAT: 2 * optax.l2_loss(q, p).sum(1).mean(),
        NuAT: jnp.sqrt(jnp.linalg.eigvalsh(difference.T @ difference)).sum() / len(p),
    }


@pytest.mark.parametrize("method", [*METHODS, ELLE_GAT])
def test_points_reach_their_radius_and_stay_in_the_box(method):
    x = jnp.tile(X, (30, 1))
    _, info = first_step(method, x, jnp.tile(Y, 30))
    reach = REACH.get(method, 1) * EPS
    assert 0.9 * reach <= abs(info.adversarial - x).max() <= reach + 1e-6
    assert 0 <= info.adversarial.min() <= info.adversarial.max() <= 1


@pytest.mark.parametrize("method", ["rs-fgsm", "pgd", "gat"])
def test_l2_points_stay_in_their_ball(method):
    lengths = np.linalg.norm(first_step(method, norm="l2", penalty="elle")[1].adversarial - X, axis=1)
    assert 0.9 * EPS < lengths.max() <= EPS + 1e-6


@pytest.mark.parametrize("method", ["fgsm", "n-fgsm", "pgd", "free", "half-batch", "clean"])
def test_the_points_are_constants_of_the_gradient(method):
    grads, info = first_step(method, norm="linf" if method == "half-batch" else "l2")
    assert_close(grads, plain_gradient(info.adversarial))


@pytest.mark.parametrize("method", ["fgsm", PGD(steps=5)])
def test_a_two_class_linear_model_gets_its_exact_worst_case(method):
    w, bias, y = normal(5), 0.3, Y % 2
    linear = lambda w, x: jnp.stack([0 * x[:, 0], x @ w + bias], 1)
    _, info = first_step(method, y=y, apply_fn=linear, params=w, bounds=None)
    assert_close(info.loss, np.log1p(np.exp(-(2 * y - 1) * (X @ w + bias) + EPS * abs(w).sum())).mean(), 1e-6)


def test_the_single_steps_follow_the_gradient_at_their_start():
    assert_close(first_step("fgsm")[1].adversarial, np.clip(X + EPS * np.sign(input_gradient(X)), 0, 1))
    start = first_step(FGSM(noise=2, step=0, project=False))[1].adversarial
    assert abs(start - X).max() > 1.8 * EPS
    assert_close(first_step("n-fgsm")[1].adversarial, np.clip(start + EPS * np.sign(input_gradient(start)), 0, 1))
    start = first_step(FGSM(noise=1, step=0), bounds=None)[1].adversarial
    assert start.min() < 0
    moved = np.clip(start + 1.25 * EPS * np.sign(input_gradient(start)), X - EPS, X + EPS)
    assert_close(first_step("rs-fgsm")[1].adversarial, np.clip(moved, 0, 1))


def test_free_training_carries_its_perturbation_across_batches_from_one_pass():
    passes = []
    objective, delta = Objective("free", eps=EPS), 0 * X
    step = jax.jit(lambda *args: objective.grad(KEY, lambda *a: passes.append(1) or model(*a), PARAMS, *args, Y))
    state = objective.init(X)
    for x in (X, X, X, jnp.round(1 - X), X):
        grads, state, _ = step(state, x)
        u = np.clip(x + delta, 0, 1)
        delta = np.clip(np.clip(u - x + EPS * np.sign(input_gradient(u)), -EPS, EPS), -x, 1 - x)
        assert_close((grads, state.perturbation), (plain_gradient(u), delta))
    assert passes == [1]
    with pytest.raises(ValueError, match="partial batch"):
        objective.grad(KEY, model, PARAMS, state, X[:3], Y[:3])


@pytest.mark.parametrize("method", [TRADES(beta=3), GAT(weight=3), NuAT(weight=3), GAT(weight=3, variant="elle")])
def test_a_consistency_term_is_differentiated_through_both_passes(method):
    grads, info = first_step(method)

    def expected(params):
        clean, logits = model(params, X), model(params, info.adversarial)
        fit = logits if getattr(method, "variant", "") == "elle" else clean
        return cross_entropy(fit, Y).mean() + 3 * distances(clean, logits)[type(method)]

    assert_close((info.loss, grads), jax.jit(jax.value_and_grad(expected))(PARAMS))


@pytest.mark.parametrize(
    ("method", "eps"),
    [(TRADES(beta=0), EPS), (GAT(weight=0), EPS), (NuAT(weight=0), EPS), ("trades", 0), ("gat", 0), ("nuat", 0)],
)
def test_without_a_weight_or_a_radius_consistency_is_standard_training(method, eps):
    grads, info = first_step(method, eps=eps)
    assert_close((info.loss, grads), (cross_entropy(model(PARAMS, X), Y).mean(), plain_gradient()))


def test_the_attack_of_trades_raises_the_divergence():
    methods = FGSM(noise=1, step=0), "fast-trades", "trades"
    chance, one, many = (distances(model(PARAMS, X), first_step(m)[1].logits)[TRADES] for m in methods)
    assert 3 * chance < one <= many


@pytest.mark.parametrize("kind", [GAT, NuAT])
def test_the_distance_guides_the_attack_on_every_other_step(kind):
    def points(method):
        objective = Objective(method, eps=EPS)
        step = jax.jit(lambda state: objective.grad(KEY, model, PARAMS, state, X, Y)[1:])
        state, first = step(objective.init(X))
        return first.adversarial, step(state)[1].adversarial

    (unguided, _), (first, second) = points(kind(weight=0)), points(kind(weight=100))
    assert not np.allclose(first, unguided) and np.allclose(second, unguided)


def test_advmixup_mixes_points_and_labels_in_one_proportion():
    _, info = first_step(AdvMixUp(reach=3, near_smoothing=0.1, far_smoothing=0.7), bounds=None)
    shares = (info.adversarial - X) / (3 * EPS * np.sign(input_gradient(X)))
    assert np.ptp(shares, axis=1).max() < 1e-5 and np.ptp(shares) > 0.4
    near, far = (optax.smooth_labels(jax.nn.one_hot(Y, 3), smoothing) for smoothing in (0.1, 0.7))
    assert_close(info.loss, optax.softmax_cross_entropy(info.logits, near + shares[:, :1] * (far - near)).mean())


def test_half_of_a_batch_gets_the_robustdlrt_attack():
    std = jnp.linspace(0.5, 1, 5)
    points = first_step(HalfBatch(std=std))[1].adversarial
    attacked = attacks.max_normalized_fgsm(KEY, model, PARAMS, X, Y, eps=EPS, std=std, keep="last").adversarial
    assert_close((points[::2], points[1::2]), (attacked[::2], X[1::2]))
