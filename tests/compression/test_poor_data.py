"""With poor data, calibration is about as good as the plain SVD."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import robustlr
from tests.helpers import KEY, assert_close, convolve, everything, normal, orthonormal

WIDTH, RANK = 24, 6


def model(params, x):
    """A matrix and a convolution side by side. The logarithm turns a negative input into NaN."""
    x = x + 0 * jnp.log(x + 1e7)
    return x[:, 0, 0] @ params["matrix"], convolve(x, params["window"])


def kernels(values):
    U, V = (orthonormal(WIDTH, WIDTH, seed) * values for seed in (1, 2))
    return {"matrix": U @ V.T, "window": U @ normal(2, 2, WIDTH, WIDTH) @ V.T}


def usual(seed=0):
    return np.random.default_rng(seed).standard_normal((128, 2, 2, WIDTH), "float32")


def changed(index, factor):
    x = usual()
    x[index] *= factor
    return x


# All have one shape, so that they share a compilation. A row of zeros is one that a router sent elsewhere.
POOR = {
    "unreached": 0 * usual(),
    "one row": changed(np.s_[1:], 0),
    "eight rows": changed(np.s_[8:], 0),
    "thirty rows": changed(np.s_[30:], 0),
    "one row repeated": np.repeat(usual()[:1], 128, 0),
    "huge rows": changed(np.s_[:7], 1e4),
    "huge channel": changed(np.s_[..., 3], 1e4),
    "huge entry": changed(np.s_[5, 0, 0, 3], 1e4),
    "tiny": 1e-15 * usual(),
    "a row of NaN": usual() - 1e8 * (np.arange(128) == 7)[:, None, None, None],
    "all NaN": usual() - 1e8,
}


@jax.jit
def approximated(params, calibration=None):
    options = {"rank": RANK, "where": everything, "calibration": calibration}
    return robustlr.densify(robustlr.factorize(model, params, usual()[:1], **options))


def errors(params, calibration, x):
    pairs = zip(model(approximated(params, calibration), x), model(params, x), strict=True)
    return np.array([np.linalg.norm(found - exact) / np.linalg.norm(exact) for found, exact in pairs])


@pytest.mark.parametrize("name", POOR)
def test_poor_data_do_little_harm_and_none_to_a_kernel_of_that_rank(name):
    data = POOR[name].astype("float32")
    fresh = usual(1) * np.where((np.arange(WIDTH) == 3) & (name == "huge channel"), 1e4, 1).astype("float32")
    decaying, exact = kernels(0.9 ** np.arange(WIDTH)), kernels(np.arange(WIDTH) < RANK)
    assert (errors(decaying, data, fresh) < 1.2 * errors(decaying, None, fresh)).all()
    assert (errors(exact, data, usual(1)) < 2e-3).all()


def test_outliers_and_nonfinite_rows_take_little_of_the_gain():
    params, scales = kernels(0.97 ** np.arange(WIDTH)), (0.7 ** np.arange(WIDTH)).astype("float32")
    spoilt = usual() * scales
    spoilt[0], spoilt[1] = 1e4 * usual(2)[0], -1e8
    plain, clean, found = (errors(params, data, usual(1) * scales) for data in (None, usual() * scales, spoilt))
    assert (clean < 0.6 * plain).all() and (found - clean < 0.25 * (plain - clean)).all()


@pytest.mark.parametrize(
    "start", [robustlr.factorize, functools.partial(robustlr.adapt, KEY)], ids=["factorize", "adapt"]
)
def test_a_row_that_overflows_in_float16_is_left_out_and_counted(start):
    def half(w, x):
        return (200 * x.astype("float16")) @ w.astype("float16")

    w, x = normal(8, 9) / 9, normal(40, 8) * 0.6 ** jnp.arange(8)
    run = functools.partial(start, half, w, x[:1], rank=2, where=everything)
    with pytest.warns(RuntimeWarning, match="not finite: 2 at ''"):
        found = run(calibration=x.at[:2].set(1e3))
    assert_close(found, run(calibration=x.at[:2].set(0)), 0)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))


def test_an_adapter_that_no_row_reaches_starts_from_its_random_rows():
    run = functools.partial(robustlr.adapt, KEY, lambda w, x: x @ w, normal(8, 9), normal(1, 8), rank=2, where="")
    A, random = run(calibration=jnp.zeros((3, 8))).A, run().A
    assert_close(random @ A.T @ A, random)
