import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from robustlr.attacks import apgd, autoattack
from tests.attacks.linear import ORDER, assert_honest, digits, exact_radii, linear
from tests.helpers import KEY, normal, optimized


@functools.cache
def compiled(norm):
    return optimized(functools.partial(autoattack, KEY, linear, norm=norm))


def names(result):
    return {finding.name for finding in result.warnings}


@pytest.mark.parametrize(
    ("norm", "classes", "shape", "eps"),
    [
        ("linf", 10, (8, 8, 1), 0.1),
        ("l2", 10, (8, 8, 1), 0.5),
        pytest.param("linf", 8, (64,), 0.12, marks=pytest.mark.slow),
        pytest.param("l2", 8, (4, 16, 1), 0.6, marks=pytest.mark.slow),
        pytest.param("linf", 3, (4, 4, 4), 0.2, marks=pytest.mark.slow),
        pytest.param("l2", 3, (64,), 1.0, marks=pytest.mark.slow),
        pytest.param("linf", 2, (1, 8, 8), 0.3, marks=pytest.mark.slow),
        pytest.param("l2", 2, (64,), 1.5, marks=pytest.mark.slow),
    ],
)
def test_linear_classifiers_get_their_exact_robust_accuracy(norm, classes, shape, eps):
    params, x, y = digits(classes)
    x = x.reshape(-1, *shape)
    exact = exact_radii(params, x, y, norm) > eps
    result = compiled(norm)(params, x, y, eps=eps)
    assert 0.2 < exact.mean() < 0.8 and (classes < 10 or exact.mean() == {"linf": 0.58, "l2": 0.56}[norm])
    assert np.all(result.robust >= exact) and result.robust.sum() <= exact.sum() + 1
    assert_honest(result, linear, params, x, y, norm, eps)
    notes = {"few_classes": classes < 4, "flat_inputs": len(shape) == 1}
    assert names(result) == {name for name, applies in notes.items() if applies}


@settings(max_examples=8)
@example("linf", 0.1, (1000.0, 0.0))
@example("l2", 0.0, (1.0, -100.0))
@given(
    st.sampled_from(list(ORDER)),
    st.sampled_from([0.0, 0.03, 0.3, 1.0]),
    st.sampled_from([(1.0, 0.0), (1000.0, 0.0), (1.0, -100.0), (1e-6, 0.0)]),
)
@pytest.mark.slow
def test_no_radius_or_scale_of_the_logits_inflates_the_figure(norm, eps, change):
    params, x, y = digits()
    exact, (scale, shift) = exact_radii(params, x, y, norm) > eps, change
    params = {"w": scale * params["w"], "b": scale * params["b"] + shift}
    result = compiled(norm)(params, x, y, eps=eps)
    assert 0 <= result.robust.sum() - exact.sum() <= 1 and ("saturated" in names(result)) == (scale == 1000)
    assert_honest(result, linear, params, x, y, norm, eps)
    unbroken = np.asarray(result.robust | (result.survived == 0) | (eps == 0))
    np.testing.assert_array_equal(result.adversarial[unbroken], x[unbroken])


def test_the_result_tells_each_stage_s_share():
    result = compiled("linf")(*digits(), eps=0.1)
    assert (result.attack, *result.accuracies) == ("autoattack", "clean", "apgd-ce", "apgd-t", "fab-t", "square")
    assert result.accuracies["clean"] == 0.9 and result.accuracies["square"] == result.accuracy == 0.58
    assert np.mean(result.broken_by == "apgd-ce") == pytest.approx(0.9 - result.accuracies["apgd-ce"])
    assert list(result.broken_by).count(None) == 116 and result.perturbation.max() == pytest.approx(0.1, abs=1e-6)


@pytest.mark.parametrize("norm", ORDER)
def test_a_constant_model_keeps_one_class_and_is_said_to_have_no_gradient(norm):
    params, x, y = digits()
    result = compiled(norm)({"w": 0 * params["w"], "b": 0 * params["b"]}, x, y, eps=0.3)
    np.testing.assert_array_equal(result.robust, y == 0)
    assert "zero_gradient" in names(result) and np.array_equal(result.adversarial, x)


def test_traced_inputs_outside_the_box_get_the_unbounded_answer_and_a_warning():
    params, x, y = digits()
    params, x = {"w": params["w"] / 4, "b": params["b"] + params["w"].sum(0) / 2}, 4 * x - 2
    result = compiled("linf")(params, x, y, eps=0.3)
    np.testing.assert_array_equal(result.robust, exact_radii(params, x, y, "linf", boxed=False) > 0.3)
    assert_honest(result, linear, params, x, y, "linf", 0.3, bounds=None)
    assert names(result) == {"outside_bounds"}


def test_a_slight_overshoot_keeps_the_rest_of_the_box():
    params, x, y = digits()
    x = np.where(x == 1, np.float32(1.05), x)
    result = compiled("linf")(params, x, y, eps=0.3)
    assert_honest(result, linear, params, x, y, "linf", 0.3, bounds=(0, np.maximum(x, 1)))
    assert "outside_bounds" in names(result)


def test_a_radius_of_eight_leaves_no_survivor_and_is_named():
    result = compiled("linf")(*digits(), eps=8.0)
    assert result.accuracy == 0 and names(result) == {"radius_covers_box"}
    with pytest.warns(UserWarning, match="did you mean 8/255"):
        jax.eval_shape(lambda: autoattack(KEY, linear, *digits(), norm="linf", eps=8, ensemble=["apgd-ce"]))


def test_a_rounded_input_stops_the_gradient_attacks_but_not_square():
    rounded = lambda params, x: linear(params, jnp.round(16 * x) / 16)
    params, x, y = digits()
    options = {"norm": "linf", "eps": 0.125, "ensemble": ["apgd-ce", "square"]}
    result = jax.jit(functools.partial(autoattack, KEY, rounded, **options))(params, x, y)
    exact = np.mean(exact_radii(params, x, y, "linf") > 0.125)
    assert exact <= result.accuracy < exact + 0.12 and result.accuracies["apgd-ce"] > exact + 0.3
    assert names(result) == {"zero_gradient", "square_gain"} and result.attack == "apgd-ce+square"


@pytest.mark.slow
def test_every_ensemble_averages_the_gradients_of_a_random_defence():
    def noisy(params, x, key):  # The noise is all in the gradient.
        return linear(params, x + (x - jax.lax.stop_gradient(x)) * 8 * jax.random.normal(key, x.shape)) + (
            1e-2 * jax.random.normal(key, (len(x), 10))
        )

    params, x, y = digits()
    x, y, options = x[:40], y[:40], {"norm": "l2", "eps": 0.5, "stochastic": True}
    single = optimized(functools.partial(apgd, KEY, noisy, draws=1, **options))(params, x, y)
    quick = optimized(functools.partial(autoattack, KEY, noisy, ensemble="quick", **options))(params, x, y)
    exact = np.mean(exact_radii(params, x, y, "l2") > 0.5)
    assert exact - 0.02 < quick.accuracy < min(exact + 0.08, single.share.mean()) and names(quick) == {"random"}
    assert dataclasses.replace(quick, attack="autoattack-rand").warnings == ()


@pytest.mark.slow
def test_the_plus_ensemble_runs_on_one_example_of_per_channel_bounds():
    params, bounds = {"w": normal(48, 5), "b": normal(5)}, (np.float32([-1, -2, 0]), np.float32([1, 2, 3]))
    x = np.full((1, 4, 4, 3), 0.05, np.float32)
    y = linear(params, x).argmax(-1)
    result = jax.jit(
        lambda x: autoattack(KEY, linear, params, x, y, norm="l2", eps=2.0, bounds=bounds, ensemble="plus")
    )(x)
    assert result.stages[1:] == ("apgd-ce", "apgd-dlr", "fab", "square", "apgd-t", "fab-t") and not result.robust[0]
    assert_honest(result, linear, params, x, y, "l2", 2.0, bounds)


@pytest.mark.parametrize("how", ["explicit", "shard_map", "vmap", "tpu"])
def test_the_ensemble_traces_under_every_transform(how):
    params, x, y = digits()
    ensemble = ["apgd-t", "fab", "square"]
    attack = lambda x, y: autoattack(KEY, linear, params, x, y, norm="l2", eps=0.5, ensemble=ensemble).robust
    mesh = jax.make_mesh((jax.device_count(),), ("d",), axis_types=(AxisType.Explicit,))
    if how == "tpu":
        assert jax.export.export(jax.jit(attack), platforms=["tpu"])(x, y).out_avals[0].shape == (200,)
    elif how == "vmap":
        assert jax.eval_shape(jax.vmap(attack), x.reshape(4, 50, 8, 8, 1), y.reshape(4, 50)).shape == (4, 50)
    else:
        with jax.set_mesh(mesh):
            fn = jax.shard_map(attack, out_specs=P("d")) if how == "shard_map" else attack
            assert jax.eval_shape(fn, *jax.device_put((x, y), NamedSharding(mesh, P("d")))).sharding.spec == P("d")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ensemble": "fast"}, "ensemble must be one of standard, plus, rand, quick"),
        ({"ensemble": ["apgd"]}, "must be one of apgd-ce"),
        ({"ensemble": ["square", "square"]}, "a list of different attacks"),
        ({"ensemble": ["square"], "image_shape": (5, 5, 1)}, "must hold the 64 values"),
        ({"y": np.eye(10)[digits()[2]]}, "one-hot: pass y.argmax"),
        ({"x": 255 * digits()[1]}, "pixels from 0 to 255: divide them by 255"),
        ({"x": 4 * digits()[1] - 2}, "normalise inside the model"),
    ],
)
def test_bad_input_is_refused(change, message):
    params, x, y = digits()
    with pytest.raises(ValueError, match=message):
        autoattack(KEY, linear, params, **{"x": x, "y": y, "norm": "linf", "eps": 0.1, **change})
