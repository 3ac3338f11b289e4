"""Small models and comparisons that several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

import robustlr

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), jnp.float32)


def orthonormal(rows, columns, seed=0):
    return jnp.asarray(np.linalg.qr(normal(rows, columns, seed=seed))[0])


def low_rank(core, n_in, n_out, capacity=None, seed=0):
    core = np.asarray(core, np.float32)
    capacity = capacity or len(core)
    padded = jnp.asarray(np.pad(core, (0, capacity - len(core))))
    return robustlr.LowRank(orthonormal(n_in, capacity, seed), padded, orthonormal(n_out, capacity, seed + 1))


def everything(layer):
    return True


def assert_close(actual, expected, tolerance=1e-4):
    """Whole trees agree, relative to the larger of 1 and each leaf's largest entry."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        assert a.shape == e.shape
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * max(1, np.abs(e).max()), equal_nan=False)


def assert_orthonormal(weight):
    for basis in (np.asarray(weight.U), np.asarray(weight.V)):
        assert_close(basis.T @ basis, np.eye(basis.shape[1]), 1e-5)


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def mlp(params, x):
    for name in ("first", "middle", "late"):
        x = jnp.tanh(x @ params[name])
    return x @ params["last"] + params["bias"]


def mlp_params():
    shapes = {"first": (6, 24), "middle": (24, 30), "late": (30, 20), "last": (20, 3), "bias": (3,)}
    return {name: normal(*shape) / shape[0] ** 0.5 for name, shape in shapes.items()}


def convolve(x, kernel, stride=1):
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convnet(params, x):
    x = jnp.tanh(convolve(x, params["first"]))
    x = jnp.tanh(convolve(x, params["conv"], stride=2))
    return jnp.tanh(x.mean((1, 2)) @ params["hidden"]) @ params["last"]


def convnet_params():
    shapes = {"first": (3, 3, 2, 12), "conv": (3, 3, 12, 16), "hidden": (16, 20), "last": (20, 3)}
    return {name: normal(*shape) / np.prod(shape[:-1]).item() ** 0.5 for name, shape in shapes.items()}


def command(*arguments):
    return [sys.executable, "-m", "robustlr", "train", *map(str, arguments)]


def run(arguments, **options):
    """Runs a program that must succeed, with the checkout importable."""
    options.setdefault("env", {**os.environ, "PYTHONPATH": str(ROOT)})
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def optimized(fn):
    """`jit` for a long loop, which repays the optimiser that the tests otherwise switch off."""
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 1})


def load_data(source, options):
    """A source as `train` reads it with these options."""
    from robustlr import tasks, training

    return tasks.load_task(training.Config(data=source, **options))[0]
