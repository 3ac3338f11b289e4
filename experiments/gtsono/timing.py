"""The time of an epoch's steps. A run's own clock also counts its compilation, validation and checkpoints."""

import statistics
import time
from collections.abc import Iterator

import jax

from robustlr import training
from robustlr.training import LOOK_EVERY, make_plan

_STEPS, _ROUNDS = 100, 5


def epoch_seconds(configs: dict[str, training.Config]) -> dict[str, float]:
    """The median over rounds, in which the runs take turns. Each round has a hundred steps, with their refreshes."""
    timers = [_timer(config) for config in configs.values()]
    _, *rounds = ([next(timer) for timer in timers] for _ in range(_ROUNDS + 1))
    return dict(zip(configs, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _timer(config: training.Config) -> Iterator[float]:
    plan = make_plan(config)
    step, period = plan.step(), plan.config.refresh_every
    state, key = plan.devices.replicate((plan.first_state(), plan.key("steps")))
    batch = next(plan.devices.batches(plan.dataset.train, plan.config.batch_size))[:2]
    while True:
        began = time.perf_counter()
        for index in range(_STEPS):
            state = step(state, key, index, *batch, False, refresh=bool(period) and index % period == 0)
            if (index + 1) % LOOK_EVERY == 0:  # As the trainer does.
                jax.block_until_ready(state)
        yield (time.perf_counter() - began) * plan.steps_per_epoch / _STEPS
