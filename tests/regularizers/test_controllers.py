import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robustlr import training
from robustlr.regularizers import adaptive_weight, steady_weight
from tests.helpers import assert_close


def weights(controller, values, state=None, loss=2.0):
    """The weights that are used, and the last state."""
    step = lambda state, value: controller.update(state, value, loss)[::-1]
    state, used = jax.lax.scan(step, state or controller.init(), jnp.asarray(values, jnp.float32))
    return np.asarray(used), state


def test_a_spike_acts_from_the_next_step_on():
    assert_close(weights(adaptive_weight(100), [1, 1, 1, 1, 5, 1, 1])[0], np.array([0, 0, 0, 0, 0, 100, 99]))
    assert not weights(adaptive_weight(100), [1, 2, 9, 1])[0].any()  # Too early to be a spike.


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([None, 7]), st.booleans(), st.sampled_from([0, 30]))
def test_the_state_stands_for_the_whole_history(seed, window, immediate, warmup):
    values, weight, expected = np.random.default_rng(seed).lognormal(-9, 1, 200), 0, [0]
    for t, value in enumerate(values):
        earlier = values[:t][-(window or t) :]
        if t >= 3 and value > earlier.mean() + 1.5 * earlier.std():
            weight = 40 * min(t / warmup, 1) if warmup else 40
        elif t >= warmup:
            weight *= 0.9
        expected.append(weight)
    controller = adaptive_weight(40, sensitivity=1.5, decay=0.9, window=window, immediate=immediate, warmup=warmup)
    assert max(expected) == 40
    assert_close(weights(controller, values)[0], np.array(expected[1:] if immediate else expected[:-1]))


@pytest.mark.parametrize("controller", [adaptive_weight(3), steady_weight(0.1, relative=True, warmup=40)])
def test_a_checkpoint_resumes_and_non_finite_values_change_nothing(controller, tmp_path):
    values = np.random.default_rng(0).lognormal(size=60)
    unbroken, _ = weights(controller, values)
    _, state = weights(controller, [*values[:20], np.nan, *values[20:30], np.inf])
    training.save(tmp_path / "state", state)
    resumed, _ = weights(controller, values[30:], training.restore(tmp_path / "state", controller.init()))
    assert resumed.any()
    np.testing.assert_array_equal(resumed, unbroken[30:])


@pytest.mark.parametrize("scale", [1e-8, 1e3])
def test_a_relative_weight_makes_the_penalty_a_share_of_the_loss_at_any_scale(scale):
    values = scale * np.array([1, 1, 1, 1, 5, 1])
    assert_close(weights(steady_weight(0.1, relative=True), values)[0][:4] * scale, np.full(4, 0.1 * 2))
    assert_close(weights(adaptive_weight(0.1, relative=True), values)[0][5] * scale, 0.1 * 2)
    assert np.isfinite(weights(steady_weight(0.1, relative=True), [0, 0])[0]).all()


def test_a_steady_weight_warms_up_and_passes_no_gradient():
    assert_close(weights(steady_weight(8, warmup=4), np.ones(6))[0], np.array([0, 2, 4, 6, 8, 8]))
    controller = steady_weight(0.1, relative=True)
    assert jax.grad(lambda value: controller.update(controller.init(), value, value**2)[0])(3.0) == 0


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="peak must be at least 0"):
        adaptive_weight(-1)
    controller = adaptive_weight(1, relative=True)
    with pytest.raises(ValueError, match="needs the loss"):
        controller.update(controller.init(), 1.0)
    with pytest.raises(ValueError, match="must be scalars"):
        controller.update(controller.init(), jnp.ones(3), 1.0)
