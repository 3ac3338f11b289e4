"""A relay on loopback that notes the time and the size of all that passes through it, TLS and HTTP included."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator

from robustlr.options import host_and_port


@contextlib.contextmanager
def relayed(address: str, target: str) -> Iterator[list[tuple[float, int]]]:
    passed: list[tuple[float, int]] = []

    def forward(source: socket.socket, sink: socket.socket) -> None:
        with sink, contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while block := source.recv(2**16):
                passed.append((time.monotonic(), len(block)))
                sink.sendall(block)
            sink.shutdown(socket.SHUT_RDWR)

    def accept(listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(host_and_port(target))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=forward, args=pair, daemon=True).start()

    with socket.create_server(host_and_port(address)) as listener:
        threading.Thread(target=accept, args=(listener,), daemon=True).start()
        yield passed
