"""Trains all factors at once, at their ranks, to give the dense model's answers. It needs no labels.

A step depends only on its number and on the checkpointed state, so a resumed run repeats an unbroken one.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._compile import jit
from robustlr._tree import PyTree
from robustlr.data import as_inputs, training_batches
from robustlr.reports import recovery_status
from robustlr.runtime import Progress, hosts
from robustlr.store import RunFolder
from robustlr.tasks import Task
from robustlr.training._augment import augment
from robustlr.training._baselines import with_orthonormal_bases
from robustlr.training._compress._attacks import ATTACK_STEPS, attacked, left_clean
from robustlr.training._compress._blending import blend_numbers, blend_texts
from robustlr.training._compress._divergence import asked, divergences, has_logits
from robustlr.training._compress._likeness import Likeness
from robustlr.training._compress._plan import Plan
from robustlr.training._loop import CHECKPOINT_SECONDS, LOOK_EVERY
from robustlr.weights import factored, factors_in

_LOOKS = 5  # At the validation split.
_LONG_RUN = 1000
_WARMUP = 0.05
_LEAST_SIZE = 0.02  # A vector that is smaller, such as a bias of zeros, steps as if it had this size.


def recover(
    plan: Plan, start: PyTree, folder: RunFolder, likeness: Likeness, progress: Progress
) -> tuple[PyTree, list[dict[str, Any]]]:
    """The parameters after the last step, and a row of validation figures for each look."""
    config, devices, train = plan.config, plan.devices, plan.dataset.train
    steps, optimizer = config.recover_steps, _optimizer(plan)

    def fresh() -> PyTree:
        return jit(lambda params: devices.keep((jax.tree.map(jnp.copy, params), optimizer.init(params))))(start)

    with devices.loading():
        stored = folder.load_checkpoint(lambda: jax.eval_shape(fresh), progress.say)
    first, state, history = stored or (0, fresh(), [])
    del stored  # Or its arrays would stay in the host's memory beside their shards.
    if first:
        progress.say(f"Resuming at step {first} of {steps}.")
    state, constants = map(devices.place, (state, (plan.network.params, plan.network.state, plan.key("recovery"))))
    step = _step(plan, optimizer)
    batch_of = training_batches(train.x, config.batch_size, config.seed, finely=steps >= _LONG_RUN)
    looks = {math.ceil(steps * look / _LOOKS) for look in range(1, _LOOKS + 1)}
    began = saved = time.monotonic()
    with progress.bar(first, steps) as bar, hosts.noticing_termination() as stop:
        for done in range(first + 1, steps + 1):
            batch = batch_of(done - 1)
            state, loss = step(state, *constants, done, devices.spread(batch.cut(train.x[batch.rows])))
            bar.update()
            if done % LOOK_EVERY == 0:
                bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            if done in looks:
                figures = likeness.judged(state[0])
                history.append({"step": done, "seconds": round(time.monotonic() - began, 2), "validation": figures})
                progress.say(recovery_status(history[-1], steps))
                began = time.monotonic()
            if done in looks or stop.is_set() or time.monotonic() - saved > CHECKPOINT_SECONDS:
                folder.save_checkpoint(done, state, history)
                folder.write_metrics(history)
                saved = time.monotonic()
                if stop.is_set():
                    progress.say(f"Stopped after step {done}, which is stored. The same command resumes the run.")
                    raise hosts.terminated()
    return with_orthonormal_bases(state[0], frozenset(factors_in(start))), history


def _optimizer(plan: Plan) -> optax.GradientTransformation:
    """Adam with steps in proportion to each array's size, so one rate suits any model. It skips non-finite ones."""
    steps, rate = plan.config.recover_steps, plan.config.learning_rate
    warmup = math.ceil(_WARMUP * steps)
    schedule = optax.join_schedules(
        [optax.linear_schedule(rate / warmup, rate, warmup), optax.linear_schedule(rate, 0, steps - warmup + 1)],
        [warmup],
    )

    def by_size(update: jax.Array, leaf: jax.Array) -> jax.Array:
        size = jnp.sqrt(jnp.mean(jnp.square(leaf.astype(jnp.float32))))
        return update * (jnp.maximum(size, _LEAST_SIZE) if leaf.ndim < 2 else size).astype(update.dtype)

    inner = optax.chain(
        optax.scale_by_adam(b2=0.99, eps=1e-12),
        optax.stateless_with_tree_map(by_size),
        optax.scale_by_learning_rate(schedule),
    )
    return optax.apply_if_finite(inner, steps)


def varied(plan: Plan, key: jax.Array, step: int, x: jax.Array) -> jax.Array:
    """Stored training examples as that step, counted from 1, sees them. A classifier's texts are blended once seen."""
    augment_key, blend_key = jax.random.split(jax.random.fold_in(key, step))
    x = as_inputs(augment(augment_key, x, plan.config.augment))
    if not plan.task.reads_text:
        return blend_numbers(blend_key, x)
    seen = step > len(plan.dataset.train) // plan.config.batch_size
    return x if plan.task.generates else jnp.where(seen, blend_texts(blend_key, x), x)


def temperature(task: Task) -> float:
    """A classifier is nearly sure of its training examples, so its answers are softened."""
    return 1.0 if task.generates else 2.0


def _step(plan: Plan, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    task, outputs = plan.task, factored(plan.source.outputs)

    def distance(student: jax.Array, teacher: jax.Array, x: jax.Array) -> jax.Array:
        if not has_logits(task):
            return jnp.mean(jnp.square(student - teacher))
        heat = temperature(task)
        return jnp.mean(divergences(student / heat, teacher / heat), where=asked(task, x))

    def step(state: PyTree, dense: PyTree, model_state: PyTree, key: jax.Array, index: int, x: jax.Array) -> Any:
        params, optimizer_state = state
        x = varied(plan, key, index, x)
        teacher = outputs(dense, model_state, x)
        if plan.config.radius:
            attack_key = jax.random.fold_in(plan.key("attacks"), index)
            points = attacked(plan, attack_key, (params, model_state), x, teacher, ATTACK_STEPS)
            x = jnp.where(left_clean(len(x), index).reshape(-1, *[1] * (x.ndim - 1)), x, points)
        loss, grads = jax.value_and_grad(lambda params: distance(outputs(params, model_state, x), teacher, x))(params)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return plan.devices.keep((optax.apply_updates(params, updates), optimizer_state)), loss

    return jit(step, donate_argnums=0)
