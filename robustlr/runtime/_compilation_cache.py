"""Keeps compiled programs on disk, so that a repeated command starts sooner."""

import contextlib
import os

import jax
import platformdirs

# Bytes. A fuller cache is emptied. JAX's own limit would read every entry's age again for each program that it stores.
_LARGEST = 2**31


def use_compilation_cache() -> None:
    """Points JAX's cache at the user's cache folder, unless it has a place already or that folder is not writable."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = platformdirs.user_cache_path("robustlr") / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        programs = list(folder.glob("*-cache"))
        if sum(program.stat().st_size for program in programs) > _LARGEST:
            for program in programs:
                program.unlink()
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
