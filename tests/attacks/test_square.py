import functools

import jax
import numpy as np
import pytest

from robustlr.attacks import square
from robustlr.attacks._problem import pose
from robustlr.attacks._square import Square
from robustlr.attacks._square_windows import Canvas, patterns
from tests.attacks.linear import ORDER, assert_honest, digits, linear
from tests.helpers import KEY, assert_close, optimized


def test_the_pattern_is_the_published_one():
    rows = [[0.1361, 0.6804, 0.1361], [-0.1291, -0.1291, -0.1291], [-0.1291, -0.6455, -0.1291]]
    assert_close(patterns(3, 3), np.stack([rows, np.transpose(rows)]))
    assert_close(np.square(patterns(1, 6)).sum((1, 2)), np.ones(2))


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((5, 7, 3), (None, None), (5, 7, 3)),
        ((3, 5, 7), (None, None), (5, 7, 3)),
        ((3, 5, 7), (None, False), (3, 5, 7)),
        ((5, 7), (None, None), (5, 7, 1)),
        ((35,), ((5, 7, 1), None), (5, 7, 1)),
        ((35,), (None, None), (1, 35, 1)),
        ((1, 1, 35), (None, False), (1, 35, 1)),
        ((2, 5, 7, 3), (None, None), (10, 7, 3)),
    ],
)
def test_any_input_is_seen_as_planes(shape, options, expected):
    canvas, x = Canvas.of(shape, *options), np.arange(2.0 * np.prod(shape)).reshape(2, *shape)
    assert (canvas.height, canvas.width, canvas.channels) == expected
    np.testing.assert_array_equal(canvas.from_planes(canvas.to_planes(x)), x)


def test_windows_reach_every_corner_equally():
    canvas, uniform = Canvas.of((4, 6, 1), None, None), np.random.default_rng(0).random((4000, 2))
    masks = np.asarray(jax.jit(canvas.place)(np.full((4000, 2), 3), uniform)[0])
    _, counts = np.unique(masks, axis=0, return_counts=True)
    assert np.all(masks.sum((1, 2, 3)) == 9) and len(counts) == 2 * 4 and counts.min() > 430


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.2)])
def test_the_best_margin_never_rises_and_points_lie_at_the_radius(norm, eps):
    params, x, y = digits()
    x = 0.25 + x / 2 if norm == "l2" else x

    @jax.jit
    def run(number, start):
        problem, keys = pose(KEY, linear, params, x, y, norm, eps, (0, 1), False), jax.random.split(KEY, 200)
        return Square()(problem, keys, np.zeros(200, int) + number, start, np.ones(200, bool))

    first = run(0, x)
    second = run(1, first.point)
    assert np.all(second.score >= first.score) and np.mean(second.score > first.score) > 0.5
    assert_close(np.linalg.norm((second.point - x).reshape(200, -1), ORDER[norm], axis=1), np.full(200, eps), 1e-6)
    if norm == "linf":
        assert np.minimum(*(abs(second.point - np.clip(x + end, 0, 1)) for end in (-eps, eps))).max() < 1e-7


@pytest.mark.parametrize(("norm", "eps", "published"), [("linf", 0.1, 0.635), ("l2", 0.5, 0.665)])
@pytest.mark.slow
def test_alone_it_is_as_strong_as_the_reference(norm, eps, published):
    params, x, y = digits()
    x = x.reshape(200, 64)
    result = optimized(functools.partial(square, KEY, linear, norm=norm, eps=eps, image_shape=(8, 8)))(params, x, y)
    assert result.robust.mean() <= published
    assert_honest(result, linear, params, x, y, norm, eps)
