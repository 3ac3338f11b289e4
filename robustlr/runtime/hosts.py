"""A job of several processes. All run the same code in step, and the first alone writes files and reports.

With one process, everything here is a plain call.
"""

import contextlib
import contextvars
import json
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from robustlr._checks import check_integer
from robustlr._sharding import place
from robustlr._tree import PyTree, is_key

_PATIENCE_SECONDS = 60  # For a process that has gone silent.
_ALONE = contextvars.ContextVar("alone", default=False)


def join_hosts(coordinator: str | None = None, *, processes: int | None = None, process_id: int | None = None) -> None:
    """Makes this process one of a job, through `jax.distributed`. Call it before anything uses a device.

    `train`, `federate` and the evaluations then divide their work. Every process must make the same calls.

    Args:
        coordinator: `HOST:PORT` of the first process. Without it, JAX asks the TPU pod or the scheduler.
        processes: With a `coordinator`, how many there are.
        process_id: With a `coordinator`, this one's number from 0.
    """
    options: dict[str, Any] = dict.fromkeys(
        ("heartbeat_timeout_seconds", "shutdown_timeout_seconds"), _PATIENCE_SECONDS
    )
    if len({value is None for value in (coordinator, processes, process_id)}) > 1:
        raise ValueError("Give --coordinator, --processes and --process-id together, or only --distributed.")
    if coordinator is not None and processes is not None and process_id is not None:
        check_integer("--processes", processes)
        check_integer("--process-id", process_id, low=0)
        host, _, port = coordinator.rpartition(":")
        if not (host and port.isdecimal() and process_id < processes):
            raise ValueError(
                f"--coordinator must be HOST:PORT, and --process-id below {processes}; got {coordinator}, {process_id}."
            )
        options |= {"cluster_detection_method": "deactivate"}
        options |= {"coordinator_bind_address": coordinator} if host in ("localhost", "127.0.0.1", "[::1]") else {}
    jax.distributed.initialize(coordinator, processes, process_id, **options)


def count() -> int:
    return 1 if _ALONE.get() else jax.process_count()


def is_first() -> bool:
    return jax.process_index() == 0


def own_share(items: Any) -> Any:
    """This process's stretch of `items`. One that would have none repeats the last item."""
    size, place = -(-len(items) // count()), jax.process_index()
    return items[min(place * size, len(items) - 1) : (place + 1) * size]


def gathered(own: PyTree, total: int) -> PyTree:
    """The rows for all `total` items, given those for this process's `own_share`."""
    if count() == 1:
        return own
    size = -(-total // count())
    padded = jax.tree.map(lambda rows: np.resize(rows, (size, *rows.shape[1:])), own)
    return jax.tree.map(lambda rows: rows[:total], multihost_utils.process_allgather(padded, tiled=True))


def whole(x: Any) -> np.ndarray:
    """All of an array, or of a key's data, even if other processes hold parts of it. They must then ask too."""
    x = jax.random.key_data(x) if is_key(x) else x
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def placed(x: Any, sharding: jax.NamedSharding) -> jax.Array:
    """Sends each device its part of an array that every process has."""
    if not isinstance(sharding.mesh, jax.sharding.Mesh) or sharding.is_fully_addressable:
        return place(x, sharding)
    if is_key(x):
        return jax.random.wrap_key_data(placed(whole(x), sharding), dtype=x.dtype)
    return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)


def anywhere(flag: bool) -> bool:
    return flag if count() == 1 else bool(multihost_utils.process_allgather(np.int32(flag)).any())


def from_first(content: bytes) -> bytes:
    if count() == 1:
        return content
    if not (size := int(multihost_utils.broadcast_one_to_all(np.int32(len(content))))):
        return b""
    codes = np.frombuffer(content[:size].ljust(size), np.uint8).astype(np.int32)
    return multihost_utils.broadcast_one_to_all(codes).astype(np.uint8).tobytes()


def on_first(action: Callable[[], Any]) -> None:
    """Does it in the first process while the others wait. Its `ValueError` or `OSError` is raised in all."""
    if count() == 1:
        action()
        return
    anywhere(False)  # The others may still be reading what is about to change.
    failure, token = None, _ALONE.set(True)
    try:
        if is_first():
            action()
    except (ValueError, OSError) as error:
        failure = error
    finally:
        _ALONE.reset(token)
    if told := from_first(json.dumps([isinstance(failure, OSError), str(failure)]).encode() if failure else b""):
        is_os_error, message = json.loads(told)
        raise failure or (OSError if is_os_error else ValueError)(message)


def decided(look: Callable[[], Any]) -> Any:
    """The first process's answer, as JSON data, in all. Their own views of a shared folder may lag."""
    answers = []
    on_first(lambda: answers.append(look()))
    return json.loads(from_first(json.dumps(answers).encode()))[0]


def check_shared(folder: Path, option: str) -> None:
    """Refuses a folder that is not the same one on every host."""
    if count() == 1:
        return
    sign = folder / f".{from_first(secrets.token_hex(8).encode()).decode()}"
    on_first(sign.touch)
    hidden = anywhere(not sign.exists())
    on_first(sign.unlink)
    if hidden:
        raise ValueError(
            f"{option} {str(folder)!r} is not shared by all hosts. Put it on a file system that they all mount."
        )


@contextlib.contextmanager
def noticing_termination() -> Iterator[threading.Event]:
    """Turns SIGTERM into an event, so that a loop can store its state first. Unanswered, it is delivered at the end."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return
    before = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield asked
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)
    if asked.is_set():
        signal.raise_signal(signal.SIGTERM)


def terminated() -> SystemExit:
    return SystemExit(128 + signal.SIGTERM)
