import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robustlr
from robustlr.attacks import fgsm, pgd
from robustlr.attacks._threat import Threat
from tests.attacks.linear import ORDER
from tests.helpers import KEY, assert_close, convnet, convnet_params, mlp, mlp_params, normal

X = jax.nn.sigmoid(2 * normal(200, 6))
Y = mlp(mlp_params(), X).argmax(-1).at[:10].add(1) % 3


def linear(w, x):
    return x @ w


def attack(fn, apply_fn, **options):
    return jax.jit(functools.partial(fn, KEY, apply_fn, **options))


@pytest.mark.parametrize("norm", ORDER)
@pytest.mark.parametrize("loss", ["cross-entropy", "margin"])
@pytest.mark.parametrize("fn", [fgsm, functools.partial(pgd, steps=50)])
def test_two_class_linear_models_get_their_exact_robust_accuracy(fn, loss, norm):
    w, x = normal(6, 2), normal(200, 6)
    radii = np.abs(x @ (w[:, 0] - w[:, 1])) / np.linalg.norm(w[:, 0] - w[:, 1], 1 if norm == "linf" else 2)
    result = attack(fn, linear, norm=norm, eps=0.4, loss=loss, bounds=None)(w, x, (x @ w).argmax(-1))
    clear = np.abs(radii - 0.4) > 0.005
    assert 0.2 < result.robust.mean() < 0.8
    np.testing.assert_array_equal(result.robust[clear], (radii > 0.4)[clear])


def test_fgsm_is_one_signed_step_clipped_to_the_box():
    params = mlp_params()
    gradient = jax.grad(lambda x: -jax.nn.log_softmax(mlp(params, x))[np.arange(200), Y].sum())(X)
    result = fgsm(KEY, mlp, params, X, Y, norm="linf", eps=0.1, keep="last")
    assert_close(result.adversarial, np.clip(X + 0.1 * np.sign(gradient), 0, 1), 1e-6)


COMPILED = {(norm, fn): attack(fn, mlp, norm=norm) for norm in ORDER for fn in (fgsm, pgd)}


@given(st.sampled_from(list(COMPILED)), st.sampled_from([0.0, 1e-3, 0.05, 0.3, 5.0]))
def test_results_are_feasible_and_the_mask_is_what_the_model_says(choice, eps):
    result = COMPILED[choice](mlp_params(), X, Y, eps=eps)
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    assert np.linalg.norm(result.adversarial - X, ORDER[choice[0]], axis=1).max() <= eps * (1 + 1e-5) + 1e-6
    np.testing.assert_array_equal(result.robust, mlp(mlp_params(), result.adversarial).argmax(-1) == Y)
    np.testing.assert_array_equal(result.adversarial[:10], X[:10])  # These were wrong to begin with.
    assert eps or result.robust.sum() == 190


def test_the_margin_is_not_blunted_by_huge_or_negative_logits():
    def accuracy(apply_fn, loss):
        return attack(pgd, apply_fn, norm="linf", eps=0.15, loss=loss)(mlp_params(), X, Y).robust.mean()

    scaled = lambda p, x: 1e4 * (mlp(p, x) - 5)
    assert accuracy(scaled, "margin") == accuracy(mlp, "margin") < accuracy(scaled, "cross-entropy") - 0.05


def test_tiny_gradients_give_whole_l2_steps_and_zero_ones_none():
    result = fgsm(KEY, linear, 1e-30 * normal(6, 3), X, Y, norm="l2", eps=0.5, bounds=None, keep="last", loss="margin")
    assert_close(np.linalg.norm(result.adversarial - X, axis=1), np.full(200, 0.5))
    np.testing.assert_array_equal(fgsm(KEY, linear, jnp.zeros((6, 3)), X, Y, norm="l2", eps=0.5).adversarial, X)


def test_non_finite_gradients_are_counted_and_non_finite_logits_are_never_robust():
    x, y = jnp.array([[0.0, 0.5], [0.25, 0.5]]), jnp.array([1, 1])
    result = fgsm(KEY, lambda _, x: jnp.sqrt(x), None, x, y, norm="linf", eps=0.01)
    assert result.nonfinite_gradients.tolist() == [1, 0] and np.isfinite(result.adversarial).all()
    assert not fgsm(KEY, lambda _, x: x * jnp.nan, None, x, 0 * y, norm="linf", eps=0.01).robust.any()


@pytest.mark.parametrize("norm", ORDER)
def test_random_starts_are_uniform_in_the_ball(norm):
    points = Threat.around(jnp.zeros((4000, 3)), norm, 2.0, None).sample(KEY)
    assert abs(np.mean(np.linalg.norm(points, ORDER[norm], axis=1) < 1) - 1 / 8) < 0.02
    assert np.abs(points.mean(0)).max() < 0.08


@pytest.mark.parametrize("norm", ORDER)
def test_a_start_can_have_a_uniform_distance_in_any_dimension(norm):
    options = {"norm": norm, "eps": 2.0, "steps": 1, "step_size": 0, "bounds": None, "keep": "last"}
    problem = normal(50, 2), jnp.zeros((2000, 50)), jnp.zeros(2000, int)
    starts = attack(pgd, linear, random_start="uniform-radius", **options)(*problem).adversarial
    assert_close(np.sort(np.linalg.norm(starts, ORDER[norm], axis=1)), np.linspace(0, 2, 2000), 0.04)
    with pytest.raises(ValueError, match="random_start.*uniform-radius"):
        pgd(KEY, linear, *problem, random_start="sphere", **options)


def test_restarts_find_more():
    def accuracy(restarts):
        return attack(pgd, mlp, norm="linf", eps=0.3, steps=1, step_size=0, restarts=restarts)(mlp_params(), X, Y)

    assert accuracy(20).robust.mean() < accuracy(1).robust.mean() - 0.05


def test_a_random_model_gets_keys_and_training_gets_no_gradient_through_the_attack():
    def total(params):
        noisy = lambda p, x, key: mlp(p, x + 0.01 * jax.random.normal(key, x.shape))
        return pgd(
            KEY, noisy, params, X, Y, norm="l2", eps=0.3, steps=2, stochastic=True, keep="last"
        ).adversarial.sum()

    assert not any(leaf.any() for leaf in jax.jit(jax.grad(total))(mlp_params()).values())


def test_a_factored_model_is_attacked_like_its_dense_form_with_no_convolution_in_the_cpu_loop():
    x, y = jax.nn.sigmoid(normal(8, 6, 6, 2)), jnp.arange(8) % 3
    params, options = robustlr.factorize(convnet, convnet_params(), x, rank=3), {"norm": "l2", "eps": 0.5, "steps": 3}
    ours = attack(pgd, robustlr.factored(convnet, convolutions="native"), **options)
    assert_close(ours(params, x, y), attack(pgd, convnet, **options)(robustlr.densify(params), x, y))
    assert "stablehlo.convolution" not in jax.export.export(ours, platforms=["cpu"])(params, x, y).mlir_module()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm": "l1"}, "norm must be one of linf, l2"),
        ({"eps": -0.1}, "eps must be at least 0"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"loss": "hinge"}, "loss must be one of cross-entropy, margin"),
        ({"x": 255 * X}, "x must lie within bounds"),
        ({"x": X.at[3, 3].set(jnp.nan)}, "x must be finite"),
        ({"x": np.zeros((200, 6), np.uint8)}, "Divide integer pixels by 255"),
        ({"y": Y[:5]}, "y must be 200 integer labels"),
        ({"y": Y + 1}, r"y must be in 0\.\.2"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        pgd(KEY, mlp, mlp_params(), **{"x": X, "y": Y, "norm": "linf", "eps": 0.1, **change})
