"""The attacks of `compress --eps`, which keep a robust model robust. None of them needs labels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr import attacks
from robustlr._compile import jit
from robustlr._tree import PyTree
from robustlr.data import Split, as_inputs
from robustlr.training._compress._divergence import divergences
from robustlr.training._compress._plan import Plan
from robustlr.training._measure import Meter
from robustlr.weights import factored

ATTACK_STEPS, JUDGING_STEPS, _CALIBRATION_STEPS = 2, 5, 3
_CLEAN_EVERY = 6


def left_clean(count: int, step: int) -> jax.Array:
    """A mask of the examples that this step of recovery does not attack."""
    return (jnp.arange(count) + step) % _CLEAN_EVERY == 0


def attacked(
    plan: Plan, key: jax.Array, model: tuple[PyTree, PyTree], x: jax.Array, answers: jax.Array, steps: int
) -> jax.Array:
    """Points within the radius at which the model's answers are far from the logits `answers`."""
    config, outputs = plan.config, factored(plan.source.outputs)
    return attacks.pgd(
        key,
        lambda model, x: outputs(*model, x),
        model,
        x,
        answers.argmax(-1),
        norm=config.norm,
        eps=config.radius,
        steps=steps,
        step_size=min(2.5 / steps, 1.25) * config.radius,
        loss=lambda logits, _: divergences(logits, answers),
        bounds=plan.dataset.bounds,
        keep="last",
    ).adversarial


def attacked_calibration(plan: Plan) -> list[np.ndarray]:
    """The calibration batches, each moved against the dense model's own answer."""

    @jit
    def moved(key: jax.Array, dense: tuple[PyTree, PyTree], x: jax.Array) -> jax.Array:
        logits = plan.source.outputs(*dense, x)
        sure = jnp.where(logits == logits.max(-1, keepdims=True), 0, jnp.finfo(logits.dtype).min / 2)
        return attacked(plan, key, dense, x, sure, _CALIBRATION_STEPS)

    keys = jax.random.split(plan.key("attacks"), len(plan.calibration))
    dense = plan.network.params, plan.network.state
    return [np.asarray(moved(key, dense, x)) for key, x in zip(keys, plan.calibration, strict=True)]


def attacked_divergences(plan: Plan, model: tuple[PyTree, PyTree], x: jax.Array, dense: jax.Array) -> jax.Array:
    """For each example, how far an attack takes the model from the dense one's clean answer."""
    points = attacked(plan, plan.key("attacks"), model, x, dense, JUDGING_STEPS)
    return divergences(factored(plan.source.outputs)(*model, points), dense)


def robustness(plan: Plan, params: PyTree) -> dict[str, Any]:
    """The report's entries on attacks. Without labels, the dense model's clean answers stand in for them."""
    config, test, network = plan.config, plan.dataset.test, plan.network
    if not (config.radius and config.attack_examples):
        return {"robust_accuracy": [], "under_attack": None}
    sample = test.sample(config.seed, config.attack_examples)
    if not plan.dataset.has_labels:
        dense = functools.partial(jit(plan.source.outputs), network.params, network.state)
        batches = np.split(sample.x, range(config.batch_size, len(sample), config.batch_size))
        sample = Split(sample.x, np.concatenate([np.argmax(dense(as_inputs(x)), -1) for x in batches]).astype("int32"))
    meter, replicate = Meter(plan), plan.devices.replicate
    state = replicate(network.state)
    small, before = (meter.robustness(replicate(each), state, sample) for each in (params, network.params))
    both = {"small": small[-1]["accuracy"], "dense": before[-1]["accuracy"], "examples": len(sample)}
    return {
        "robust_accuracy": small if plan.dataset.has_labels else [],
        "under_attack": {"norm": config.norm, "eps": config.radius} | both,
    }
