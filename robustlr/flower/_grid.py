"""The link's memory, and the `Grid` on it. No site can hold either up, by dying or by what it sends."""

import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from flwr.app import Error, Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE, NOOP_FLWR_AID, SUPERLINK_NODE_ID, ErrorCode
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate import InMemoryLinkState, LinkStateFactory
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import InMemoryGrid

from robustlr.flower._wire import OVERSIZED

CHUNK_BYTES = FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
_HELD_SECONDS = 20  # A node's request times out after 30.
_RECORDS = 6  # The objects of a reply that has one chunk.


class LinkState(InMemoryLinkState):
    """A node that asks for a message waits for it here, and a restarted one gets back in at once.

    Attributes:
        failed: Why a message will get no reply, by its id.
    """

    def __init__(self, factory: LinkStateFactory, most_bytes: int) -> None:
        super().__init__(factory.federation_manager, factory.objectstore_factory.store())
        self.failed: dict[str, int] = {}
        self._most_objects, self._closed = _RECORDS + most_bytes // CHUNK_BYTES + 1, False
        self._changed, self._starts = threading.Condition(self.lock), Counter[int]()

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        with self._changed:
            for name, message in self.message_ins_store.items():
                if message.metadata.dst_node_id == node_id and message.metadata.delivered_at:
                    self.failed[name] = ErrorCode.NODE_UNAVAILABLE
            self._starts[node_id] += 1
            self._changed.notify_all()
            self.deactivate_node(node_id)
            return super().activate_node(node_id, heartbeat_interval)

    def get_message_ins(self, node_id: int, limit: int | None, *, run_id: int | None = None) -> list[Message]:
        deadline, start = time.monotonic() + _HELD_SECONDS, self._starts[node_id]
        with self._changed:
            while self._starts[node_id] == start and not self._closed and time.monotonic() < deadline:
                if found := super().get_message_ins(node_id, limit, run_id=run_id):
                    return found
                self._changed.wait(deadline - time.monotonic())
        return []

    def store_message_ins(self, message: Message) -> str | None:
        with self._changed:
            self._changed.notify_all()
            return super().store_message_ins(message)

    def store_message_and_object_tree(
        self, message: Message, object_tree: ObjectTree, session_id: str
    ) -> tuple[bool, list[str]]:
        """Nodes only reply. They cannot send requests to each other."""
        if (asked := message.metadata.reply_to_message_id) not in self.message_ins_store:
            return False, []
        if sum(1 for _ in iterate_object_tree(object_tree)) > self._most_objects:
            self.failed[asked] = OVERSIZED
            return False, []
        return super().store_message_and_object_tree(message, object_tree, session_id)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class LinkGrid(InMemoryGrid):
    """It starts a run. A reply appears once it has arrived whole, and a message that gets none is withdrawn."""

    state: LinkState

    def __init__(self, factory: LinkStateFactory) -> None:
        super().__init__(factory, pull_interval=0.01)
        run = self.state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP)
        (task,) = self.state.get_tasks()
        self.state.claim_task(task.task_id)
        self.state.activate_task(task.task_id)
        self.state.task_token_store.clear()  # Or the run would expire without heartbeats from this same process.
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = task.task_id, run, SUPERLINK_NODE_ID
        self.set_run(*self.state.get_run_info(run_ids=[run]))
        self._sent: dict[str, Message] = {}

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        names, store = [], self.state.object_store
        for message in messages:
            with no_object_id_recompute():
                name = message.metadata.__dict__["_message_id"] = message.object_id
                store.preregister(self.run.run_id, get_object_tree(message))
                for object_id, part in get_all_nested_objects(message).items():
                    store.put(object_id, part.deflate())
            self._sent[name] = remove_content_from_message(message)
            self.state.store_message_ins(self._sent[name])
            names.append(name)
        return names

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        online, replies = set(self.get_node_ids()), []
        for name in message_ids:
            reply = self._arrived(name)
            if reply is None and (name in self.state.failed or self._sent[name].metadata.dst_node_id not in online):
                reply = self._failure(name, self.state.failed.get(name, ErrorCode.NODE_UNAVAILABLE))
            if reply is not None:
                replies.append(reply)
                self._withdraw(name)
        return replies

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        before = set(self._sent)
        replies = list(super().send_and_receive(messages, timeout=timeout))
        for name in self._sent.keys() - before:
            self._withdraw(name)
        return replies

    def _arrived(self, name: str) -> Message | None:
        store = self.state.object_store
        if (root := self.state.message_ins_id_to_message_res_id.get(name)) is None:
            return None
        try:
            parts: Any = {t.object_id: store.get(t.object_id) for t in iterate_object_tree(store.get_object_tree(root))}
            if not all(parts.values()):
                return None
            reply: Any = inflate_object_from_contents(root, parts)
            return Message(reply.error if reply.has_error() else reply.content, reply_to=self._sent[name])
        except Exception:  # Whatever a site's bytes make Flower's readers raise.
            return self._failure(name, ErrorCode.UNKNOWN)

    def _failure(self, name: str, code: int) -> Message:
        return Message(Error(code), reply_to=self._sent[name])

    def _withdraw(self, name: str) -> None:
        with self.state.lock:
            for root in (name, self.state.message_ins_id_to_message_res_id.get(name, "")):
                self.state.object_store.delete(root)
            self.state.delete_messages({name})
            self.state.failed.pop(name, None)
        del self._sent[name]
