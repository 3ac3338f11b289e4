"""Which sites are there, and what each has said of its budget."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Mapping

from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from robustlr.flower import _wire
from robustlr.flower._standing import Standing
from robustlr.flower._wire import Reply

_GRACE = 2  # The seconds for which a round waits for a node that has just been greeted.
_REST = 5  # Before a node that could not say who it is gets asked again.
LATE = "it did not answer in time"
_ERRORS = {ErrorCode.NODE_UNAVAILABLE: "it was stopped or cut off", _wire.OVERSIZED: "its reply is oversized"}


class DroppedError(Exception):
    """A reply that cannot be used. Its text is the reason."""


class Roster:
    """A site that fails is left out until it answers a greeting, so that no round waits for it again.

    Attributes:
        standings: The newest that each site has given.
        nodes: Those of the sites that are present.
        used: The sites that have been asked to train. Their terms may no longer change.
    """

    def __init__(self, run: str, limits: Mapping[str, int], say: Callable[[str], None]) -> None:
        """`limits` has the steps that are planned for each site."""
        self._run, self._limits, self._say = run, limits, say
        self.used: set[str] = set()
        self.standings: dict[str, Standing] = {}
        self.nodes: dict[str, int] = {}
        self._greeted: dict[str, tuple[int, float]] = {}  # By message, its node and its time.
        self._failed: dict[int, float] = {}
        self._names: dict[int, str] = {}  # Of all nodes that have joined.
        self._late: Counter[str] = Counter()  # Answers in a row.

    def gather(self, grid: Grid, patience: float) -> None:
        """Waits for one site, and then for up to `patience` seconds for the others."""
        deadline, told = None, False
        while True:
            self._meet(grid)
            now, missing = time.monotonic(), [name for name in self._limits if name not in self.nodes]
            deadline = (deadline or now + patience) if self.nodes else None
            fresh = any(now < since + _GRACE for _, since in self._greeted.values())
            if not missing or (deadline and now >= deadline + _GRACE * fresh):
                return
            if not told and not fresh:
                self._say(f"Waiting for {', '.join(missing)}.")
                told = True
            time.sleep(0.05)

    def read(self, name: str, message: Message | None, most_bytes: int) -> Reply:
        """A present site's reply. Raises `DroppedError` if there is none, or it is a refusal or makes no sense."""
        self._late[name] = self._late[name] + 1 if message is None else 0
        if message is None or message.has_error():
            self.nodes.pop(name, None)
        reply = _parsed(message, most_bytes)
        if reply.refusal in ("invitation", "ledger", "wait"):
            self.nodes.pop(name, None)
        if reply.standing:
            self._note(name, reply.standing)
        if reply.refusal:
            raise DroppedError(_wire.REFUSALS[reply.refusal])
        return reply

    def dismiss(self, grid: Grid, timeout: float) -> None:
        """Tells all nodes that the run is over. A site that does not answer counts as having spent everything."""
        registered = {node.node_id: node.name for node in grid.get_nodes()}
        farewells = [Message(_wire.greet(self._run), node, _wire.FAREWELL) for node in registered]
        heard = {self._identify(reply, registered) for reply in grid.send_and_receive(farewells, timeout=timeout)}
        for name, standing in self.standings.items():
            if name in self.used - heard and standing.ledger:
                self.standings[name] = standing.charged(int(standing.left()))

    def _meet(self, grid: Grid) -> None:
        registered, now = {node.node_id: node.name for node in grid.get_nodes()}, time.monotonic()
        self.nodes = {name: node for name, node in self.nodes.items() if node in registered}
        for reply in grid.pull_messages(list(self._greeted)) if self._greeted else ():
            node, _ = self._greeted.pop(reply.metadata.reply_to_message_id)
            if name := self._identify(reply, registered):
                self._say(f"{name} has joined.")
                self.nodes[name], self._names[node] = node, name
            else:
                self._failed[node] = now
        known = {*self.nodes.values(), *(node for node, _ in self._greeted.values())}
        new = [node for node in registered if node not in known and now > self._failed.get(node, -_REST) + _REST]
        sent = grid.push_messages([self._greeting(node, self._names.get(node, registered[node])) for node in new])
        self._greeted |= {name: (node, now) for name, node in zip(sent, new, strict=False) if name}

    def _greeting(self, node: int, name: str) -> Message:
        if (late := self._late[name]) >= _wire.MOST_LATE:
            del self._late[name]  # So that the site can rejoin.
        known = self.standings.get(name) if name in self.used else None
        return Message(_wire.greet(self._run, known, late), node, _wire.HELLO)

    def _identify(self, message: Message, registered: dict[int, str]) -> str | None:
        """The site that a node is. One that is registered under a site's name cannot pass for another."""
        label = registered.get(node := message.metadata.src_node_id) or f"Node {node}"
        try:
            standing, _, refusal = _parsed(message, 0)
            if refusal or not standing:
                raise DroppedError(_wire.REFUSALS[refusal or "error"])
            if standing.site not in self._limits or (label in self._limits and label != standing.site):
                raise DroppedError("it gives another site's name")
            self._note(standing.site, standing)
        except DroppedError as reason:
            self._say(f"{label} cannot take part: {reason}.")
            return None
        return standing.site

    def _note(self, name: str, standing: Standing) -> None:
        """A site that has trained cannot start on a fresh ledger, which would hide what it has spent."""
        if standing.ledger and standing.ledger.accounts[0].limit != self._limits[name]:
            raise DroppedError("its account is for another number of steps")
        if name in self.used and not standing.continues(self.standings[name]):
            raise DroppedError(_wire.REFUSALS["ledger"])
        self.standings[name] = dataclasses.replace(standing, site=name)


def _parsed(message: Message | None, most_bytes: int) -> Reply:
    if message is None:
        raise DroppedError(LATE)
    if message.has_error():
        raise DroppedError(_ERRORS.get(message.error.code, _wire.REFUSALS["error"]))
    if _wire.size_of(message.content) > most_bytes + 2**12:
        raise DroppedError(_ERRORS[_wire.OVERSIZED])
    try:
        return _wire.read_reply(message.content)
    except Exception:  # Whatever a site's bytes make the readers raise.
        raise DroppedError("its reply cannot be read") from None
