"""A SuperNode inside the site's own process, on Flower's client for the Fleet API.

`flower-supernode` would run the code that the coordinator sends, in a new process for each message, and look for a
message only every three seconds.
"""

import contextlib
import ssl
import time
from collections.abc import Callable, Iterator

import httpx
from flwr.app import Context, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.clientapp import ClientApp
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable import inflatable_protobuf_utils as objects
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    pull_and_inflate_object_from_tree,
    push_objects,
)
from flwr.supercore.primitives.asymmetric import bytes_to_private_key, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from robustlr.flower import _wire
from robustlr.flower._invitation import Connection

_RETRY_SECONDS = 1
_TURNED_AWAY: dict[int, str] = {
    httpx.codes.PRECONDITION_FAILED: "does not know this site's key. Ask for the new invitation.",
    httpx.codes.UNAUTHORIZED: "does not accept this site's signature. Are both clocks right?",
}


def messages(
    connection: Connection, app: ClientApp, say: Callable[[str], None], patience: float
) -> Iterator[tuple[Message, Message]]:
    """Answers the coordinator until it has been gone for `patience` seconds. Yields each message with its reply."""
    lost = None
    while True:
        try:
            with _activated(connection) as (client, node):
                say(f"Connected to {connection.address}.")
                lost = None
                while True:
                    pulled = client.PullMessages(fleet_pb2.PullMessagesRequest(node=node))  # The link holds this open.
                    for head, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
                        with contextlib.suppress(ObjectPullError, ObjectPushError):  # It came too late.
                            yield _answer(client, node, head.metadata.run_id, tree, app)
        except httpx.HTTPError as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            if lost is None:
                say(f"Waiting for the coordinator at {connection.address}: {cause}")
                lost = time.monotonic()
            if time.monotonic() - lost >= patience:
                raise ConnectionError(
                    f"No coordinator has answered at {connection.address} for {patience:g} s. Its run may be over."
                ) from None
            time.sleep(_RETRY_SECONDS)


@contextlib.contextmanager
def _activated(connection: Connection) -> Iterator[tuple[FleetHttpClient, Node]]:
    key = bytes_to_private_key(connection.key.encode())
    signing = [NodeAuthHttpInterceptor(key, key.public_key())]
    with FleetHttpClient.from_server_address(
        connection.address, False, connection.certificate.encode(), signing
    ) as client:
        request = fleet_pb2.ActivateNodeRequest(
            public_key=public_key_to_bytes(key.public_key()), heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        try:
            node = Node(node_id=client.ActivateNode(request).node_id)
        except httpx.HTTPError as error:
            if complaint := _complaint(error):
                raise ValueError(f"The coordinator at {connection.address} {complaint}") from None
            raise

        def beat() -> bool:
            with contextlib.suppress(httpx.HTTPError):  # The next request for a message fails too.
                client.SendNodeHeartbeat(
                    SendNodeHeartbeatRequest(node=node, heartbeat_interval=request.heartbeat_interval)
                )
            return True

        heart = HeartbeatSender(beat)
        heart.start()
        try:
            yield client, node
        finally:
            heart.stop()
            with contextlib.suppress(httpx.HTTPError):
                client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node.node_id))


def _complaint(error: BaseException | None) -> str | None:
    """Why trying again would not help."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return "does not show the invitation's certificate. Ask for the new invitation."
    if isinstance(error, httpx.HTTPStatusError):
        return _TURNED_AWAY.get(error.response.status_code)
    return _complaint(error.__cause__ or error.__context__) if error else None


def _answer(client: FleetHttpClient, node: Node, run: int, tree: ObjectTree, app: ClientApp) -> tuple[Message, Message]:
    message = pull_and_inflate_object_from_tree(
        tree,
        objects.make_pull_object_fn_protobuf(client.PullObject, node, run),
        objects.make_confirm_message_received_fn_protobuf(client.ConfirmMessageReceived, node, run),
        return_type=Message,
    )
    message.metadata.__dict__["_message_id"] = tree.object_id
    try:
        reply = app(message, Context(run, node.node_id, {}, RecordDict(), {}))
    except ValueError:  # It has no function for this type, such as a request for metrics.
        reply = Message(_wire.answer(_wire.Reply(None, refusal="error")), reply_to=message)
    with no_object_id_recompute():
        reply.metadata.__dict__["_message_id"] = reply.object_id
        head = message_to_proto(remove_content_from_message(reply))
        pushed = client.PushMessages(
            fleet_pb2.PushMessagesRequest(
                node=node, messages_list=[head], message_object_trees=[get_object_tree(reply)]
            )
        )
        push = objects.make_push_object_fn_protobuf(client.PushObject, node, run, pushed.session_id)
        push_objects(get_all_nested_objects(reply), push, object_ids_to_push=set(pushed.objects_to_push))
    return message, reply
