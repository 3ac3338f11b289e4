import types

import jax
import numpy as np
import pytest

from robustlr.data import PADDING, text_lengths
from robustlr.training import compressing
from robustlr.training._compress._blending import blend_numbers, blend_texts
from tests.helpers import KEY


def texts(count, width=24):
    """Token j of text i is 100 i + j."""
    lengths = np.random.default_rng(0).integers(1, width + 1, (count, 1))
    return np.where(np.arange(width) < lengths, 100 * np.arange(count)[:, None] + np.arange(width), PADDING).astype(
        "i4"
    )


def test_a_blended_text_keeps_its_length_and_ends_and_takes_one_stretch_from_its_neighbour():
    x = texts(500)
    blended, other = np.asarray(jax.jit(blend_texts)(KEY, x)), np.roll(x, 1, 0)
    changed, inner = blended != x, np.minimum(text_lengths(x), text_lengths(other)) - 2
    np.testing.assert_array_equal(text_lengths(blended), text_lengths(x))
    np.testing.assert_array_equal(blended[changed], other[changed])
    for row, most in zip(changed, inner, strict=True):
        places = np.flatnonzero(row)
        assert not len(places) or (places[0] >= 1 and places[-1] <= most and np.ptp(places) == len(places) - 1)
    assert changed.sum() / inner.clip(0).sum() == pytest.approx(0.25, abs=0.03)


def test_blended_numbers_lie_on_the_nearer_half_of_the_way_to_the_neighbour():
    x = np.random.default_rng(0).normal(size=(200, 3)).astype("f4")
    way, moved = np.roll(x, 1, 0) - x, blend_numbers(KEY, x) - x
    shares = np.sum(way * moved, 1, keepdims=True) / np.sum(way**2, 1, keepdims=True)
    np.testing.assert_allclose(moved, shares * way, atol=1e-5)
    assert 0 <= shares.min() < 0.05 and 0.45 < shares.max() <= 0.5


@pytest.mark.parametrize(("generates", "step", "blended"), [(False, 3, False), (False, 4, True), (True, 4, False)])
def test_only_a_classifiers_texts_are_blended_and_only_after_one_pass(generates, step, blended):
    fields, x = types.SimpleNamespace, texts(32)
    plan = fields(
        config=fields(augment="none", batch_size=32),
        dataset=fields(train=range(100)),
        task=fields(reads_text=True, generates=generates),
    )
    assert (compressing.varied(plan, KEY, step, x) != x).any() == blended
