"""Runs a round's clients side by side, on all devices of all hosts."""

import functools
import operator
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from robustlr import privacy
from robustlr._compile import jit
from robustlr._tree import PyTree
from robustlr.federated import Message
from robustlr.runtime import hosts
from robustlr.simulation._setup import Setup
from robustlr.weights import Leaves, adapter_dropout

_MOST_THREADS = 8


class Job(NamedTuple):
    """One client's part in one exchange. With `rows`, it trains on only those of its own."""

    client: int
    key: jax.Array
    noise_multiplier: float
    previous: Leaves | None
    rows: np.ndarray | None = None


class Clients:
    """Each device holds the model and the rows once, however many clients there are. One program serves them all."""

    def __init__(
        self,
        setup: Setup,
        rows: Sequence[np.ndarray],
        sizes: Sequence[int],
        rates: Sequence[float],
        *,
        fill: bool = True,
    ) -> None:
        """`fill` is that of `privacy.gradient`."""
        self._clients, self._longest = list(zip(rows, sizes, rates, strict=True)), max(map(len, rows))
        self._devices = jax.local_devices()[: min(setup.config.per_round, len(rows))]
        microbatch, lengths = setup.learner.batching(train := setup.arrays["train"], fill=fill)
        self._held = [jax.device_put((setup.params, train, lengths), device) for device in self._devices]
        self._step = jit(functools.partial(client_step, setup, microbatch, fill=fill))
        # One client's small products keep a CPU's cores less busy than several clients do.
        on_cpu = self._devices[0].platform == "cpu"
        self._threads = min(2 * (os.cpu_count() or 1), _MOST_THREADS) if on_cpu else len(self._devices)

    def run(self, message: Message, learning_rate: float, jobs: Sequence[Job]) -> list[tuple[Leaves, Any]]:
        """Each client's update and figures, on the host."""
        message = Message(message.arrays, message.round, message.phase)

        def work(place: int, job: Job) -> Any:
            device, (rows, size, rate) = place % len(self._devices), self._clients[job.client]
            rows = rows if job.rows is None else job.rows
            padded = np.pad(rows.astype(np.int32), (0, self._longest - len(rows)), constant_values=-1)
            terms = np.array([rate, size, job.noise_multiplier, learning_rate], np.float32)
            sent = jax.device_put((job.key, message, job.previous, padded, terms), self._devices[device])
            return jax.device_get(self._step(*self._held[device], *sent))

        own = hosts.own_share(jobs)
        with ThreadPoolExecutor(self._threads) as pool:
            results = list(pool.map(work, range(len(own)), own))
        if hosts.count() == 1:
            return results
        stacked = hosts.gathered(jax.tree.map(lambda *arrays: np.stack(arrays), *results), len(jobs))
        return [jax.tree.map(operator.itemgetter(place), stacked) for place in range(len(jobs))]


def client_step(
    setup: Setup,
    microbatch: Any,
    params: PyTree,
    data: PyTree,
    lengths: jax.Array | None,
    key: jax.Array,
    message: Message,
    previous: Leaves | None,
    rows: jax.Array,
    terms: jax.Array,
    *,
    fill: bool = True,
) -> tuple[Leaves, Any]:
    config, (rate, size, noise, learning_rate) = setup.config, terms
    optimizer = {"sgd": optax.sgd, "adam": optax.adam}[config.optimizer](learning_rate)
    noising: dict[str, Any] = {"clip": config.clip, "noise_multiplier": noise, "people": data.get("person")}
    if config.epsilon is None:
        optimizer = optax.chain(optax.clip_by_global_norm(config.clip), optimizer) if config.clip else optimizer
        noising = {"clip": None, "noise_multiplier": 0}
    batches = {"rows": rows, "declared_rows": size, "sample_rate": rate, "microbatch": microbatch, "lengths": lengths}
    gradient: Callable[..., Any] = functools.partial(privacy.gradient, data=data, fill=fill, **batches, **noising)

    def loss(params: PyTree, example: PyTree, key: jax.Array) -> jax.Array:
        adapter_key, model_key = jax.random.split(key)
        return setup.learner.loss(adapter_dropout(adapter_key, params, config.adapter_dropout or 0), example, model_key)

    steps = config.local_steps
    return setup.federation.client_step(key, params, message, loss, gradient, optimizer, steps=steps, previous=previous)
