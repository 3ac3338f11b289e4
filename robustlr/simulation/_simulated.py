"""Rounds among clients of this job. Under a budget each is charged before it is seen, and none is ever seen twice."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from robustlr._compile import jit
from robustlr.federated import Message
from robustlr.runtime import hosts
from robustlr.simulation._clients import Clients, Job
from robustlr.simulation._plan import Plan
from robustlr.store import OpenRun, decisive


class SimulatedRounds:
    def __init__(self, plan: Plan, run: OpenRun, asked_to_stop: threading.Event) -> None:
        self._plan, self._guarantee, self._say, self._asked = plan, run.guarantee, run.progress.say, asked_to_stop
        self._clients = Clients(plan, plan.clients, plan.sizes, plan.rates)
        self._server = jit(plan.federation.server_step)
        self._keys: Callable[[int, int, int], jax.Array] = (  # Of a round, an exchange and a client.
            functools.partial(run.secret.key, decisive(vars(plan.config)), plan.digest)
            if run.secret
            else functools.partial(plan.key, "clients")
        )

    def resume(self, checkpointed: int) -> int:
        first = self._guarantee.resume(checkpointed, self._plan.config.rounds) if self._guarantee else checkpointed
        if lost := first - checkpointed:
            self._say(f"{lost} round(s) were charged but not stored. They stay counted, and are not repeated.")
        return first

    def play(self, message: Message, index: int) -> tuple[Message | None, dict[str, Any]]:
        plan, guarantee, began = self._plan, self._guarantee, time.monotonic()
        chosen = plan.schedule[index].tolist()
        weights = np.array([plan.sizes[client] if plan.config.weighting == "rows" else 1 for client in chosen], "f")
        noise = [guarantee.ledger.accounts[client].noise_multiplier if guarantee else 0.0 for client in chosen]
        updates: Any = [None] * len(chosen)
        down, up, finite = 0, 0, True
        for exchange in range(len(plan.exchanges)):
            jobs = list(map(Job, chosen, (self._keys(index, exchange, client) for client in chosen), noise, updates))
            updates, infos = zip(*self._clients.run(message, plan.learning_rate(index), jobs), strict=True)
            down, up = down + len(chosen) * _bytes(message.arrays), up + _bytes(updates)
            stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *updates)
            finite &= all(np.isfinite(array).all() for array in stacked.values())
            message = self._server(plan.key("server", index), plan.params, message, stacked, weights)
        if guarantee:
            guarantee.charge(chosen, sum(plan.exchanges), index + 1)
        figures = {"clients": chosen, "bytes_down": down, "bytes_up": up}
        figures |= dict.fromkeys(("loss", "nonfinite_examples", "seconds"))
        if plan.config.records_training_rows:
            total = jax.tree.map(lambda *arrays: np.sum(arrays).item(), *infos)
            figures |= {"loss": total.loss / max(total.examples, 1), "nonfinite_examples": total.nonfinite}
            figures["seconds"] = round(time.monotonic() - began, 2)
        return jax.block_until_ready(message) if finite else None, figures

    def spent(self) -> float | None:
        return max(self._guarantee.ledger.spent()) if self._guarantee else None

    def must_stop(self) -> bool:
        return hosts.anywhere(self._asked.is_set())


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
