"""Flower's SuperLink inside the coordinator's process, with TLS and node authentication, and only its Fleet API.

`flower-superlink` has its Control API on the same port, where anyone could register a node or start a run.
"""

import contextlib
import ipaddress
import logging
import socket
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import anyio.to_thread
import uvicorn
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.serverapp import Grid
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.superlink.main import create_app
from starlette.responses import Response

from robustlr.flower._grid import CHUNK_BYTES, LinkGrid, LinkState
from robustlr.options import host_and_port


@contextlib.contextmanager
def listening(address: str) -> Iterator[socket.socket]:
    host, port = host_and_port(address)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(
            f"Cannot listen on {address}: {error.strerror}. Choose another port in --address or, if the address is a "
            f"router's, add --listen 0.0.0.0:{port}."
        ) from None
    with listener:
        if ipaddress.ip_address(bound := listener.getsockname()[0]).is_loopback and host not in (bound, "localhost"):
            raise ValueError(f"Here {host} means {bound}, which no other machine reaches. Add --listen 0.0.0.0:{port}.")
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each small answer waits for 40 ms.
        yield listener


@contextlib.contextmanager
def superlink(
    listener: socket.socket, tls: tuple[Path, Path], keys: Mapping[str, ec.EllipticCurvePublicKey], most_bytes: int
) -> Iterator[Grid]:
    """Serves the nodes of these `keys` alone, and takes no reply that is much larger than `most_bytes`."""
    logging.getLogger("flwr").setLevel(logging.CRITICAL)  # It logs each request, and calls a late reply an error.
    app = create_app()
    factory, app.state.enable_supernode_auth = app.state.linkstate_factory, True
    factory.state_instance = state = LinkState(factory, most_bytes)
    for name, key in keys.items():
        state.create_node(
            NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key_to_bytes(key), HEARTBEAT_DEFAULT_INTERVAL, name=name
        )

    async def fleet_only(scope: Any, receive: Any, send: Any) -> None:
        anyio.to_thread.current_default_thread_limiter().total_tokens = 40 + 2 * len(keys)  # Waiting sites hold one.
        length = dict(scope["headers"]).get(b"content-length")
        if not scope["path"].startswith("/v1/fleet/"):
            await Response(status_code=404)(scope, receive, send)
        elif length is None or int(length) > CHUNK_BYTES + 2**16:
            await Response(status_code=413)(scope, receive, send)
        else:
            await app(scope, receive, send)

    quiet: dict[str, Any] = {"log_config": None, "log_level": "critical", "lifespan": "off", "ws": "none"}
    waits: dict[str, Any] = {"timeout_graceful_shutdown": 1, "timeout_keep_alive": 60}
    server = uvicorn.Server(uvicorn.Config(fleet_only, ssl_certfile=tls[0], ssl_keyfile=tls[1], **waits, **quiet))
    server.config.load()  # So that a damaged certificate raises in this thread.
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    grid = LinkGrid(factory)
    thread.start()
    try:
        yield grid
    finally:
        server.should_exit = True
        state.close()
        thread.join(5)
