"""`jax.jit` for the library's own programs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

T = TypeVar("T")

# XLA would try many Triton kernels for each shape of product, and factors have hundreds of shapes. At the highest
# precision that takes up to 20 s for one layer, where cuBLAS needs one.
GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


def jit(fn: Callable[..., T], *, light: bool = False, **options: Any) -> Callable[..., T]:
    """With `GPU_OPTIONS` on a GPU. Inside another transform it is a plain `jax.jit`, as JAX allows no options there.

    A `light` program has many small arrays. On a CPU it runs as fast with less optimisation, and compiles sooner.
    """
    by_backend = {"gpu": GPU_OPTIONS} | ({"cpu": {"xla_backend_optimization_level": 1}} if light else {})
    plain = jax.jit(fn, **options)
    tuned = {backend: jax.jit(fn, compiler_options=own, **options) for backend, own in by_backend.items()}

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> T:
        backend = jax.default_backend()
        return (tuned[backend] if backend in tuned and _is_outermost() else plain)(*args, **kwargs)

    return call


def _is_outermost() -> bool:
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here == get_opaque_trace_state()
