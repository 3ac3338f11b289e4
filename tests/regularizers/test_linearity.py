import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robustlr.regularizers import cure, elle, gradalign, llr
from tests.helpers import KEY, assert_close, normal

PENALTIES = [elle, gradalign, llr, cure]
H = np.asarray(normal(3, 3) + normal(3, 3).T)


def quadratic(x):
    return jnp.einsum("bi,ij,bj->b", x, H, x) / 2


def seen_by(penalty, x, *args, **options):
    """The penalty of the quadratic loss, and the arguments of each call of that loss."""
    calls = []

    def loss_fn(x, *args):
        jax.debug.callback(lambda *values: calls.append(jax.tree.map(np.asarray, values)), x, *args, ordered=True)
        return quadratic(x)

    return float(penalty(KEY, loss_fn, x, *args, **options)), calls


@settings(max_examples=6)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.sampled_from(["linf", "l2"]))
def test_an_affine_loss_has_no_error_and_adds_none(shape, norm):
    x, slope = normal(*shape), normal(*shape, seed=1)[0]
    total = lambda v: v.reshape(len(v), -1).sum(1)
    affine, curved = lambda x: total(x * slope) + 3, lambda x: total(jnp.sin(3 * x))
    losses = affine, curved, lambda x: curved(x) + affine(x), lambda x: 5 * curved(x)
    flat, error, shifted, scaled = jax.jit(lambda: [elle(KEY, fn, x, eps=1.0, norm=norm) for fn in losses])()
    assert flat < 1e-11 and error > 1e-6
    np.testing.assert_allclose([shifted, scaled], [error, 25 * error], rtol=2e-3)


@pytest.mark.parametrize("penalty", PENALTIES)
def test_there_is_no_penalty_at_radius_zero(penalty):
    assert penalty(KEY, quadratic, normal(5, 3), eps=0.0) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("end", [0.0, 1.0])
def test_there_is_no_error_at_either_end_of_the_segment(end, monkeypatch):
    uniform = jax.random.uniform
    monkeypatch.setattr(
        jax.random, "uniform", lambda key, shape, *r: uniform(key, shape, *r) if shape[1:] else jnp.full(shape, end)
    )
    assert elle(KEY, quadratic, normal(5, 3), eps=1.0) < 1e-11


@pytest.mark.parametrize("huber", [False, True])
def test_the_residual_of_a_quadratic_is_its_second_derivative_along_the_segment(huber):
    x, y = normal(40, 3), jnp.arange(40)
    error, ((points, labels),) = seen_by(elle, x, {"y": y}, eps=2.0, triplets=2, huber=huber)
    a, b, c = points.astype(float).reshape(80, 3, 3).transpose(1, 0, 2)
    t = np.sum((c - a) * (b - a), 1) / np.sum((b - a) ** 2, 1)
    r = -t * (1 - t) * np.einsum("bi,ij,bj->b", b - a, H, b - a) / 2
    assert abs(r).max() > 1
    np.testing.assert_allclose(error, np.mean(np.where(abs(r) < 1, r**2 / 2, abs(r) - 0.5) if huber else r**2), 1e-4)
    np.testing.assert_array_equal(labels["y"], np.repeat(y, 6))
    assert 1.9 < abs(points - x[labels["y"]]).max() <= 2 + 1e-6


def test_the_mean_error_of_a_quadratic_has_its_closed_form():
    expected = (4 / 9 * (np.trace(H) ** 2 + 2 * np.sum(H**2)) - 4 / 15 * np.sum(np.diag(H) ** 2)) / 120
    mean = jax.jit(functools.partial(elle, KEY, eps=0.5), static_argnums=0)
    np.testing.assert_allclose(mean(quadratic, jnp.zeros((200_000, 3))), 0.5**4 * expected, rtol=0.03)
    np.testing.assert_allclose(mean(lambda x: x**2 / 2, jnp.zeros(200_000)), 2 * 0.5**4 / 225, rtol=0.03)


def test_points_leave_the_box_only_without_bounds():
    free, clipped = (seen_by(elle, jnp.zeros((9, 3)), eps=0.5, bounds=b)[1][0][0] for b in (None, (0, 1)))
    assert free.min() < -0.4 and clipped.min() == 0


def test_the_gradient_flows_through_all_three_losses():
    error = lambda scale: elle(KEY, lambda x: scale * quadratic(x), normal(5, 3), eps=1.0)
    assert_close(jax.grad(error)(3.0), 6 * error(1.0))


def test_narrow_losses_are_subtracted_in_float32():
    assert elle(KEY, lambda x: quadratic(x).astype("bfloat16"), normal(5, 3).astype("bfloat16"), eps=1).dtype == "f4"


@pytest.mark.parametrize("batch", [1, 7])
def test_llr_and_cure_of_a_quadratic_do_not_depend_on_the_batch_size(batch):
    x, far = normal(batch, 3), normal(batch, 3, seed=1)
    value, ((a,), (b,)) = seen_by(llr, x, eps=1.0)
    assert_close(value, np.mean(np.square(np.einsum("bi,ij,bj->b", b - a, H, b - a) / 2)))
    assert_close(cure(KEY, quadratic, x, eps=1.0, adversarial=far), np.mean(np.sum(((far - x) @ H) ** 2, 1)))
    assert_close(cure(KEY, quadratic, x, eps=0.3), np.mean(np.sum((0.3 * np.sign(x @ H) @ H) ** 2, 1)))


def test_gradalign_is_one_less_the_cosine():
    value, ((x,), (a,)) = seen_by(gradalign, normal(6, 3), eps=1.0)
    here, there = (v @ H / np.linalg.norm(v @ H, axis=1, keepdims=True) for v in (x, a))
    assert_close(value, 1 - np.sum(here * there, 1).mean())


def test_gradalign_of_a_two_class_linear_classifier_is_zero():
    loss_fn = lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x @ normal(3, 2), y)
    assert gradalign(KEY, loss_fn, normal(6, 3), jnp.arange(6) % 2, eps=0.5) < 1e-9


def test_the_clean_gradient_is_a_constant_in_gradalign_and_cure():
    x, far = normal(4, 3), normal(4, 3, seed=1)
    ours = jax.jit(jax.grad(lambda s: cure(KEY, lambda x: s * quadratic(x), x, eps=1.0, adversarial=far)))(1.0)
    assert_close(ours, np.mean(np.sum(2 * ((far - x) @ H) * (far @ H), 1)))

    a = seen_by(gradalign, x, eps=1.0)[1][1][0]
    cosine = lambda shift: 1 - optax.cosine_similarity(x @ H, a @ H + shift).mean()
    ours = lambda shift: gradalign(KEY, lambda x: quadratic(x) + x @ shift, x, eps=1.0)
    assert_close(*(jax.jit(jax.grad(fn))(jnp.zeros(3)) for fn in (ours, cosine)))


@pytest.mark.parametrize("penalty", PENALTIES)
def test_vanishing_gradients_give_finite_ones(penalty):
    grad = jax.jit(jax.grad(lambda s: penalty(KEY, lambda x: s * quadratic(x), normal(4, 3), eps=0.1)))
    assert np.isfinite([grad(scale) for scale in (0.0, 1e-35, 1e-19)]).all()


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize(
    ("loss_fn", "args", "eps", "message"),
    [
        (quadratic, (), -0.1, "eps must be at least 0"),
        (lambda x: quadratic(x).mean(), (), 0.1, "one value for each example.*Leave out the mean"),
        (lambda x: x, (), 0.1, "one value for each example.*Sum over"),
        (lambda x, w: x @ w, (jnp.ones(3),), 0.1, "close over parameters"),
    ],
)
def test_mistakes_are_named(penalty, loss_fn, args, eps, message):
    with pytest.raises(ValueError, match=message):
        penalty(KEY, loss_fn, normal(4, 3), *args, eps=eps)
