"""Users' models that draw noise in inference mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from scipy.stats import norm

from robustlr import attacks, data, objectives, training
from robustlr.models._network import from_module
from tests.helpers import KEY, normal

SIGMA, EPS = 0.3, 0.05


class NoisyNNX(nnx.Module):
    def __init__(self, source):
        self.source, self.rngs, self.key = source, nnx.Rngs(0), nnx.Variable(jax.random.key(1))
        self.drop, self.head = nnx.Dropout(0.1, rngs=nnx.Rngs(2)), nnx.Linear(4, 2, rngs=nnx.Rngs(3))

    def __call__(self, x):
        x, key = self.drop(x.reshape(len(x), -1)), self.key[...]
        if self.source == "stream":
            key = self.rngs.noise()
        elif self.source == "variable":
            self.key[...], key = jax.random.split(key)
        return self.head(x + SIGMA * jax.random.normal(key, x.shape) if self.source else x)


class NoisyLinen(nn.Module):
    source: str | None
    classes: int = 2

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.1, deterministic=not train)(x.reshape(len(x), -1))
        key = self.make_rng("noise") if self.source == "stream" else jax.random.key(1)
        return nn.Dense(self.classes, name="head")(x + SIGMA * jax.random.normal(key, x.shape) if self.source else x)


def noisy_linen(key, shape, classes):
    return NoisyLinen("stream", classes)


@pytest.mark.parametrize("make", [NoisyNNX, NoisyLinen])
@pytest.mark.parametrize("source", [None, "constant"])
def test_dropout_and_noise_from_a_constant_key_are_no_randomness(make, source):
    assert from_module(KEY, make(source), (4,), 2).draw is None


@pytest.mark.parametrize(("make", "source"), [(NoisyNNX, "stream"), (NoisyNNX, "variable"), (NoisyLinen, "stream")])
def test_the_key_decides_a_random_model_s_noise(make, source):
    network = from_module(KEY, make(source), (4,), 2)
    draw = jax.jit(lambda seed: network.draw(network.params, network.state, normal(2, 4), jax.random.key(seed)))
    np.testing.assert_array_equal(draw(0), draw(0))
    assert not np.allclose(draw(0), draw(1))


def expected_accuracy(kernel, bias, x, y, eps):
    """Of a linear model of two classes on noisy inputs in [0, 1], at each example's worst point."""
    sign, direction = 2 * y - 1, kernel[:, 1] - kernel[:, 0]
    worst = np.clip(x - eps * sign[:, None] * np.sign(direction), 0, 1)
    return norm.cdf(sign * (worst @ direction + bias[1] - bias[0]) / (SIGMA * np.linalg.norm(direction))).mean()


@pytest.mark.slow
def test_a_random_run_gets_its_expected_accuracy(tmp_path):
    y = np.arange(400) % 2
    x = np.clip(0.4 + 0.2 * y[:, None] + np.random.default_rng(0).normal(0, 0.02, (400, 6)), 0, 1).astype("float32")
    np.savez(source := tmp_path / "set.npz", x=x, y=y)
    options = {"method": "dense", "epochs": 4, "batch_size": 16, "learning_rate": 0.1, "eps": (EPS,)}
    config = training.Config(data=str(source), model=f"{__name__}:noisy_linen", **options)
    report = training.train(config, tmp_path / "run", progress=False)
    [[row]] = training.evaluate_runs(tmp_path / "run", progress=False)

    model, test = training.load(tmp_path / "run"), data.load(source).test
    head = [np.asarray(model.params["head"][part][...]) for part in ("kernel", "bias")]
    clean, robust = (expected_accuracy(*head, test.inputs(), test.y, eps) for eps in (0, EPS))
    assert clean > robust + 0.1
    assert report["clean_accuracy"] == pytest.approx(clean, abs=0.03)
    assert report["robust_accuracy"][-1]["accuracy"] == pytest.approx(robust, abs=0.025)
    assert (row["attack"], row["accuracy"]) == ("autoattack-rand", pytest.approx(robust, abs=0.025))
    assert model(test.inputs()).shape == (len(test), 2)
    with pytest.raises(ValueError, match="stochastic=True"):
        attacks.fgsm(KEY, model.apply_fn, model.params, test.inputs(), test.y, norm="linf", eps=EPS)


@pytest.mark.slow
def test_a_checkup_of_a_random_model_gives_expected_accuracies():
    kernel, x, y = np.array([[-1.0, 1.0], [1.0, -1.0]]), np.tile([0.6, 0.4], (64, 1)), np.ones(64, int)

    def apply_fn(kernel, x, key):
        return (x + SIGMA * jax.random.normal(key, x.shape)) @ kernel

    check = jax.jit(lambda *args: objectives.checkup(KEY, apply_fn, *args, norm="linf", eps=EPS, stochastic=True))
    found = check(jnp.asarray(kernel), x, y)
    clean, robust = (expected_accuracy(kernel, [0, 0], x, y, eps) for eps in (0, EPS))
    np.testing.assert_allclose([found.clean, found.fgsm, found.pgd], [clean, robust, robust], atol=0.025)
