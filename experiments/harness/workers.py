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

import numpy as np

# glibc hands large blocks back to the system when they are freed, so every step pays for fresh pages.
# "retaining" has the settings of the `robustlr` command.
ALLOCATORS = {
    "default": {},
    "retaining": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "OPENBLAS_THREAD_TIMEOUT": "18"},
}

EARLIER, _MATMUL = "earlier", "matmul"

Timings = dict[str, dict[str, Any]]  # By case.


def measure(
    package: str,
    cases: Mapping[str, int],
    workload: Any,
    source: str | None,
    *,
    allocator: str,
    rounds: int,
    earlier: tuple[str, str] | None = None,
) -> Timings:
    """For each case, the milliseconds per step in every round, the start-up time and the peak memory.

    `cases` gives the steps in one timing of each. The `package` has the modules `ours` and `peers`, whose `prepare`
    takes the case, the workload and what `workload.batch_of(source)` gives. A case that is `Counted` also gets its
    `shares` of the matmul rate in each round. `earlier` is a folder with another version, and the case to time there.
    """
    environment = {**ALLOCATORS[allocator], "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    steps = {**cases, **({EARLIER: cases[earlier[1]]} if earlier else {}), _MATMUL: 1}
    results: Timings = {}
    with mock.patch.dict(os.environ, environment), contextlib.ExitStack() as stack:
        workers = {}
        for case in steps:  # One by one, so that none compiles while another is timed.
            folder, own = earlier if earlier and case == EARLIER else (None, case)
            workers[case] = stack.enter_context(_worker(package, own, workload, source, folder))
            results[case] = {"first_cycle_seconds": workers[case].recv(), "milliseconds": []}
        for _ in range(rounds):
            for case, worker in workers.items():
                worker.send("time")
                results[case]["milliseconds"].append(round(1000 * worker.recv() / steps[case], 2))
        for case, worker in workers.items():
            worker.send("finish")
            results[case] |= worker.recv()
    rates = {case: np.divide(n, own["milliseconds"]) for case, own in results.items() if (n := own["multiply_adds"])}
    del results[_MATMUL]
    for case in results.keys() & rates.keys():
        results[case]["shares"] = (rates[case] / rates[_MATMUL]).round(3).tolist()
        results[case]["matmul_gflops"] = round(2e-6 * float(np.median(rates[_MATMUL])))
    return results


def is_peer(case: str) -> bool:
    return case.startswith(("torch", "tensorly"))


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextlib.contextmanager
def _worker(*arguments: Any) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.terminate()
        process.join()


def _serve(
    connection: Connection, package: str, case: str, workload: Any, source: str | None, folder: str | None
) -> None:
    modules = ("peers", "pytorch") if is_peer(case) else ("ours", "trainer")
    if "MALLOC_MMAP_MAX_" in os.environ and not is_peer(case):
        importlib.import_module("jax").config.update("jax_cpu_enable_async_dispatch", False)
    library, batch = importlib.import_module(f"experiments.harness.{modules[1]}"), workload.batch_of(source)
    if folder:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("experiments", "robustlr")]:
            del sys.modules[name]
        sys.path.insert(0, folder)
    side = importlib.import_module(f"{package}.{modules[0]}")
    cycle = library.large_product() if case == _MATMUL else side.prepare(case, workload, *batch)

    def timed() -> float:
        start = time.perf_counter()
        cycle()
        return time.perf_counter() - start

    connection.send(round(timed(), 2))
    while connection.recv() == "time":
        connection.send(timed())
    figures = {"peak_bytes": library.peak_device_bytes() or peak_host_bytes(), "device": library.device()}
    connection.send(figures | {"multiply_adds": getattr(cycle, "multiply_adds", lambda: None)()})
