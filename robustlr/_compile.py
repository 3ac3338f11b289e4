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


def jit(fn: Callable[..., T], **options: Any) -> Callable[..., T]:
    """With `GPU_OPTIONS` on a GPU. Inside another transform it is a plain `jax.jit`, as JAX allows none there."""
    plain, for_gpus = jax.jit(fn, **options), jax.jit(fn, compiler_options=GPU_OPTIONS, **options)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> T:
        return (for_gpus if _on_gpu() and _is_outermost() else plain)(*args, **kwargs)

    return call


def _on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _is_outermost() -> bool:
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here == get_opaque_trace_state()
