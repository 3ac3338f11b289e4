"""Times cases in turns. Each has a process of its own, so that its memory and threads are its own too."""

import contextlib
import importlib
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

# glibc hands large blocks back to the system when they are freed, so every step pays for fresh pages.
ALLOCATORS = {
    "default": {},
    "retaining": {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)},
}

Timings = dict[str, dict[str, Any]]  # By case.


def measure(
    package: str, cases: Mapping[str, int], workload: Any, source: str | None, *, allocator: str, rounds: int
) -> Timings:
    """For each case, the milliseconds per step in every round, the start-up time and the peak memory.

    `cases` gives the steps in one timing of each. The `package` has the modules `ours` and `peers`, whose `prepare`
    takes the case, the workload and what `workload.batch_of(source)` gives.
    """
    environment = {**ALLOCATORS[allocator], "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    results: Timings = {}
    with mock.patch.dict(os.environ, environment), contextlib.ExitStack() as stack:
        workers = {}
        for case in cases:  # One by one, so that none compiles while another is timed.
            workers[case] = stack.enter_context(_worker(package, case, workload, source))
            results[case] = {"first_cycle_seconds": workers[case].recv(), "milliseconds": []}
        for _ in range(rounds):
            for case, worker in workers.items():
                worker.send("time")
                results[case]["milliseconds"].append(round(1000 * worker.recv() / cases[case], 2))
        for case, worker in workers.items():
            worker.send("finish")
            results[case] |= worker.recv()
    return results


def is_peer(case: str) -> bool:
    return case.startswith(("torch", "tensorly"))


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextlib.contextmanager
def _worker(package: str, case: str, workload: Any, source: str | None) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, package, case, workload, source))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.terminate()
        process.join()


def _serve(connection: Connection, package: str, case: str, workload: Any, source: str | None) -> None:
    modules = ("peers", "pytorch") if is_peer(case) else ("ours", "trainer")
    side, library = map(importlib.import_module, (f"{package}.{modules[0]}", f"experiments.harness.{modules[1]}"))
    cycle = side.prepare(case, workload, *workload.batch_of(source))

    def timed() -> float:
        start = time.perf_counter()
        cycle()
        return time.perf_counter() - start

    connection.send(round(timed(), 2))
    while connection.recv() == "time":
        connection.send(timed())
    connection.send({"peak_bytes": library.peak_device_bytes() or peak_host_bytes(), "device": library.device()})
