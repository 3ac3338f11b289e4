"""Settings of the process that make steps on a CPU faster."""

import ctypes
import importlib.util
import os
import platform

import jax

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # From malloc.h.


def retain_freed_memory() -> None:
    """Spares a CPU the page faults of a fresh scratch buffer on each step. Call it before JAX starts its threads.

    It does nothing with another C library, an accelerator plug-in, or `MALLOC_` variables of the user's own.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    if os.environ.get("JAX_PLATFORMS") != "cpu" and any(map(importlib.util.find_spec, ("jax_plugins", "libtpu"))):
        return
    # Only the main thread's arena can hold blocks above 64 MB, so that thread runs the programs. One arena for all
    # threads would serve too, but the compiler's leftovers there slow every later allocation.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, -1)


def rest_idle_threads() -> None:
    """After each decomposition, OpenBLAS's threads would spin through the next steps. Call it before SciPy loads."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")  # 2^18 cycles.


def release_freed_memory() -> None:
    """Hands the retained memory back, before work that would find its gaps too small and add to the peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
