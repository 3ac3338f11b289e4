"""The coordinator's part in a round, as a Flower strategy."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid, strategy

from robustlr import federated
from robustlr._compile import jit
from robustlr.flower import _wire
from robustlr.flower._plan import Plan, make_plan
from robustlr.flower._roster import DroppedError, Roster
from robustlr.flower._standing import described
from robustlr.options import CoordinateConfig, LinkOptions
from robustlr.runtime import Progress
from robustlr.simulation import Meter

_LARGEST_ENTRY = 1e4  # Of an update, over the largest that was sent or 1.
_HEADER_BYTES = 200  # For each array, beside its path.
_VELOCITY = "#velocity/"


@dataclasses.dataclass
class Round:
    """A round that is under way. `updates` has the last one of each site that is still in it."""

    index: int  # type: ignore[assignment]
    message: federated.Message
    updates: dict[str, _wire.Arrays | None]
    asked: dict[int, str] = dataclasses.field(default_factory=dict)  # By node.
    dropped: list[dict[str, str]] = dataclasses.field(default_factory=list)
    bytes_down: int = 0
    bytes_up: int = 0


class PlannedStrategy(strategy.Strategy):
    """One of Flower's rounds is one of ours. `configure_train` itself makes any exchanges before the last."""

    def __init__(self, plan: Plan, link: LinkOptions, say: Callable[[str], None]) -> None:
        self.plan, self.link, self._say, self.patience = plan, link, say, link.wait
        limits = dict(zip(plan.config.sites, plan.limits(), strict=True))
        self.roster, self.round = Roster(plan.run, limits, say), Round(0, plan.first, {})
        self._server = jit(plan.federation.server_step)
        self._requested = jit(plan.federation.requested)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        plan, roster = self.plan, self.roster
        if not 1 <= server_round <= plan.config.rounds:
            raise ValueError(f"The sites have agreed to {plan.config.rounds} rounds, and this is round {server_round}.")
        roster.gather(grid, self.patience)
        self.patience, self.round = 0, Round(server_round - 1, message_of(arrays), {})
        for name in (plan.config.sites[place] for place in plan.schedule[server_round - 1]):
            if name not in roster.nodes:
                self.round.dropped.append({"site": name, "reason": "it was absent"})
            else:  # Also if its budget is spent: it may hold the answer already.
                self.round.updates[name] = None
                roster.used.add(name)
        for _ in plan.exchanges[1:]:
            self._aggregate(grid.send_and_receive(self._requests(), timeout=self.link.timeout))
        return self._requests()

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord | None, MetricRecord]:
        self._aggregate(replies)
        now = self.round
        figures = MetricRecord({"sites": len(now.updates), "bytes_down": now.bytes_down, "bytes_up": now.bytes_up})
        return record_of(now.message) if now.updates else None, figures

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Sites measure nothing, as their figures would not be private."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        config = self.plan.config
        self._say(
            f"{config.model} with {config.method}: {config.per_round} of {len(config.sites)} sites train in each "
            f"of {config.rounds} rounds. Local steps: {config.local_steps}. Taken as public: {self.plan.public}."
        )

    def _requests(self) -> list[Message]:
        now, messages = self.round, []
        now.asked = {self.roster.nodes[name]: name for name in now.updates}
        for node, name in now.asked.items():
            previous = now.updates[name] if self.plan.config.correction != "none" else None
            request = _wire.Request(now.index, now.message, previous, self.roster.standings[name], self.link.timeout)
            content = _wire.ask(self.plan.run, request)
            now.bytes_down += _wire.size_of(content)
            messages.append(Message(content, node, _wire.TRAIN, group_id=str(now.index + 1)))
        return messages

    def _aggregate(self, replies: Iterable[Message]) -> None:
        now, plan = self.round, self.plan
        if not now.asked:
            return
        wanted = jax.device_get(self._requested(plan.params, now.message))
        by_node, now.updates = {reply.metadata.src_node_id: reply for reply in replies}, {}
        most_bytes = sum(4 * x.size + len(path) + _HEADER_BYTES for path, x in wanted.items())
        for node, name in now.asked.items():
            now.bytes_up += _wire.size_of(reply.content) if (reply := by_node.get(node)) and reply.has_content() else 0
            try:
                now.updates[name] = _checked(self.roster.read(name, reply, most_bytes).update, wanted)
            except DroppedError as reason:
                self._drop(name, str(reason))
        if now.updates:  # Empty places have the weight 0, so that one program serves every number of sites.
            spare, by_size = plan.config.per_round - len(now.updates), plan.config.weighting == "rows"
            weights = np.array(
                [self.roster.standings[n].size if by_size else 1 for n in now.updates] + [0] * spare, "f"
            )
            stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *now.updates.values(), *[wanted] * spare)
            now.message = self._server(plan.key("server", now.index), plan.params, now.message, stacked, weights)

    def _drop(self, name: str, reason: str) -> None:
        self._say(f"Round {self.round.index + 1} goes on without {name}: {reason}.")
        self.round.dropped.append({"site": name, "reason": reason})


class Strategy(PlannedStrategy):
    """The coordinator's rounds, for a `ServerApp` of your own whose sites run `client_app`.

    Its `ArrayRecord` is a `federated.Message`. It keeps no checkpoints and writes no report; `server_app` does.

    Args:
        config: The options.
        timeout: The seconds that a site may take to answer.
        wait: The seconds to wait for the other sites before the first round, once one has joined.

    Examples:
        >>> from robustlr import flower
        >>> strategy = flower.Strategy(flower.CoordinateConfig(sites=["north", "south"], data="digits", rounds=5))
        >>> [path.name for path in strategy.invite("invitations")]
        ['north.invitation', 'south.invitation']
    """

    def __init__(
        self, config: CoordinateConfig, *, timeout: float = LinkOptions.timeout, wait: float = LinkOptions.wait
    ) -> None:
        super().__init__(make_plan(config), LinkOptions(timeout=timeout, wait=wait), Progress(True).say)
        self._meter = Meter(self.plan)

    def invite(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes the file that each site needs. To a site, the same options and public rows are the same run."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        return self.plan.invite(Path(folder), {})

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        *args: Any,
        **options: Any,
    ) -> strategy.Result:
        """Flower's `start`, by default from the common start and for all rounds."""
        arrays = record_of(self.plan.first) if initial_arrays is None else initial_arrays
        options = options if args else {"timeout": self.link.timeout} | options
        return super().start(grid, arrays, num_rounds or self.plan.config.rounds, *args, **options)

    def evaluate(self, server_round: int, arrays: ArrayRecord) -> MetricRecord:
        """The `accuracy` and the `loss` on the public rows. It suits `start`'s `evaluate_fn`."""
        figures = zip(("loss", "accuracy"), self._meter(message_of(arrays), "validation"), strict=True)
        return MetricRecord({name: value for name, value in figures if value is not None})

    def export(self, arrays: ArrayRecord, path: str | os.PathLike[str]) -> None:
        """Writes a text model's PEFT adapter, or another model's checkpoint."""
        self.plan.learner.export(Path(path), self.plan.federation.model(self.plan.params, message_of(arrays)))

    def sites(self) -> list[dict[str, Any]]:
        """What each site has last said of its size and of the `epsilon` that it has spent."""
        return list(map(described, self.roster.standings.values()))


def record_of(message: federated.Message) -> ArrayRecord:
    arrays = {**message.arrays, "#round": message.round, "#phase": message.phase}
    arrays |= {_VELOCITY + path: x for path, x in message.velocity.items()}
    return ArrayRecord({path: Array(np.asarray(x)) for path, x in arrays.items()})


def message_of(record: ArrayRecord) -> federated.Message:
    arrays: _wire.Arrays = {path: array.numpy() for path, array in record.items()}
    number, phase = arrays.pop("#round"), arrays.pop("#phase")
    velocity = {path.removeprefix(_VELOCITY): arrays.pop(path) for path in list(arrays) if path.startswith(_VELOCITY)}
    return federated.Message(arrays, number, int(phase), velocity)


def _checked(update: _wire.Arrays | None, wanted: _wire.Arrays) -> _wire.Arrays:
    shapes = [{path: x.shape for path, x in arrays.items()} for arrays in (update or {}, wanted)]
    if (
        update is None
        or shapes[0] != shapes[1]
        or not all(jax.numpy.issubdtype(x.dtype, np.floating) for x in update.values())
    ):
        raise DroppedError("its update has the wrong shape")
    if not all(np.isfinite(x).all() for x in update.values()):
        raise DroppedError("its update is not finite")
    largest, sent = (max(np.abs(x).max(initial=1) for x in arrays.values()) for arrays in (update, wanted))
    if largest > _LARGEST_ENTRY * sent:
        raise DroppedError("its update's values are oversized")
    return {path: x.astype(wanted[path].dtype) for path, x in update.items()}
