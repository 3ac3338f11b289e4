"""The Square attack (Andriushchenko et al., ECCV 2020): random search over square windows, with no gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import check_integer, check_number
from robustlr._tree import PyTree
from robustlr.attacks._losses import negative_margin
from robustlr.attacks._precision import full_precision
from robustlr.attacks._problem import ApplyFn, AttackResult, Problem, pose
from robustlr.attacks._search import CLEAR, Best, Outcome, noise_key, until_broken
from robustlr.attacks._square_windows import Canvas, patterns
from robustlr.attacks._threat import Bounds, Threat, choose

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # The queries after which a window's area halves.
_FULL_SCHEDULE = 10_000
_RUN = 250  # The queries in one run. A caller can drop broken examples between runs.


@full_precision
def square(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str,
    eps: float | jax.Array,
    queries: int = 5000,
    first_share: float = 0.8,
    rescale: bool = True,
    image_shape: Sequence[int] | None = None,
    channels_first: bool | None = None,
    bounds: Bounds = (0.0, 1.0),
    stochastic: bool = False,
) -> AttackResult:
    """The Square attack: redraws one window of the image at a time, and keeps the change if the margin falls.

    A query costs one forward pass. The attack reads only the logits, so masked gradients do not stop it. The arguments
    that are not listed here are those of `pgd`.

    Args:
        queries: How many windows to try.
        first_share: The share of the pixels in the first windows.
        rescale: Whether to fit the schedule of window sizes, made for 10,000 queries, to `queries`.
            AutoAttack does not.
        image_shape: The shape of the images, if `x` holds them flattened. Without it, the windows of flat
            inputs are runs of neighbouring features.
        channels_first: By default true only if the first axis has 1 or 3 entries, and the last more than 4.

    Examples:
        >>> model = lambda w, x: jnp.round(100 * x) @ w  # Its gradient is zero.
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2], [0.55, 0.45]]), jnp.array([0, 0])
        >>> robustlr.attacks.square(key, model, w, x, y, norm="linf", eps=0.1, queries=100).robust.tolist()
        [True, False]

    References:
        Andriushchenko et al., "Square Attack: a query-efficient black-box adversarial attack via random search", ECCV
        2020. We follow the code of AutoAttack. The windows for flat inputs are ours.
    """
    shape = None if image_shape is None else tuple(image_shape)
    search = Square(queries, first_share, rescale, shape, channels_first)
    problem = pose(key, apply_fn, params, x, y, norm, eps, bounds, stochastic)
    return problem.concluded(key, until_broken(key, problem, search, problem.unattacked()))


@dataclasses.dataclass(frozen=True)
class Square:
    """A `Search`. Its whole state is the best point, whose margin each run first measures again."""

    queries: int = 5000
    first_share: float = 0.8
    rescale: bool = False
    image_shape: tuple[int, ...] | None = None
    channels_first: bool | None = None
    name = "square"
    chained = True

    def __post_init__(self) -> None:
        check_integer("queries", self.queries)
        check_number("first_share", self.first_share, positive=True)

    def runs(self, classes: int) -> int:
        return -(-self.queries // _RUN)

    def passes(self, classes: int) -> int:
        return min(self.queries, _RUN) + 1

    def canvas(self, shape: tuple[int, ...]) -> Canvas:
        return Canvas.of(shape, self.image_shape, self.channels_first)

    def __call__(
        self, problem: Problem, keys: jax.Array, run: jax.Array, start: jax.Array, active: jax.Array
    ) -> Outcome:
        problem = problem.redrawn(noise_key(problem, keys, -1))
        threat, canvas, count = problem.threat, self.canvas(start.shape[1:]), min(self.queries, _RUN)
        shares = self.first_share / 2 ** np.arange(len(_HALVINGS) + 1)
        windows = [canvas.window(share, odd=threat.norm == "l2") for share in shares]
        proposer = (_Linf if threat.norm == "linf" else _L2)(threat, canvas, windows)
        start_keys, query_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        # Draw all random numbers first: inside the loop, the generator would cost as much as a small model.
        draws = jax.vmap(lambda key: jax.random.uniform(key, (count, 5 + canvas.channels)), out_axes=1)(query_keys)
        stretch = _FULL_SCHEDULE if self.rescale else self.queries
        first_of_level = np.array([-(-(halving + 1) * self.queries // stretch) for halving in _HALVINGS])

        def advance(carry: tuple[Any, jax.Array, Best]) -> tuple[Any, jax.Array, Best]:
            step, u, best = carry
            logits = problem.answers(u)
            clearness, query = problem.clearness(logits), run * _RUN + step
            lead = problem.mean(lambda logits: negative_margin(logits, problem.y), logits)
            score = jnp.where(clearness == jnp.inf, jnp.inf, lead).astype(u.dtype)
            best = best.offer(u, score)
            clear = (clearness > CLEAR) & (score >= best.score) & (not problem.stochastic)
            best = best._replace(done=best.done | clear | (query >= self.queries))
            level = jnp.sum(query[:, None] >= first_of_level, -1)
            return step + 1, proposer.propose(best.point, level, draws[jnp.minimum(step, count - 1)]), best

        u = choose(run == 0, proposer.start(start_keys), start)
        _, _, best = jax.lax.while_loop(
            lambda carry: (carry[0] <= count) & ~carry[2].done.all(), advance, (0, u, Best.none(problem, active))
        )
        return Outcome(best.point, best.score, jnp.zeros_like(problem.y))


@dataclasses.dataclass(frozen=True)
class _Linf:
    """Every value sits at an end of its interval. A proposal moves one window's channels to random ends."""

    threat: Threat
    canvas: Canvas
    windows: list[tuple[int, int]]

    def start(self, keys: jax.Array) -> jax.Array:
        """Vertical stripes."""
        canvas, x = self.canvas, self.threat.x
        signs = jax.vmap(lambda key: jax.random.rademacher(key, (canvas.channels, 1, canvas.width), x.dtype))(keys)
        return self.threat.clip(x + self.threat.eps * canvas.from_planes(signs + jnp.zeros_like(canvas.to_planes(x))))

    def propose(self, best: jax.Array, level: jax.Array, draws: jax.Array) -> jax.Array:
        inside, _, _ = self.canvas.place(_pick(np.array(self.windows, np.int32), level), draws[:, :2])
        signs = self.canvas.from_planes(jnp.where(inside, _signs(draws, best.dtype), 0))
        return jnp.where(signs == 0, best, self.threat.clip(self.threat.x + self.threat.eps * signs))


@dataclasses.dataclass(frozen=True)
class _L2:
    """A proposal moves the perturbation's mass from two windows into a pattern on the first."""

    threat: Threat
    canvas: Canvas
    windows: list[tuple[int, int]]

    def start(self, keys: jax.Array) -> jax.Array:
        """A centred grid of patterns, each with its own orientation and signs."""
        canvas, (height, width) = self.canvas, self.canvas.tile()
        upright, turned = patterns(height, width).astype(self.threat.x.dtype)[:, :, None, :]
        rows, columns = canvas.height // height, canvas.width // width
        spare = canvas.height % height, canvas.width % width

        def tiling(key: jax.Array) -> jax.Array:
            signs = jax.random.rademacher(key, (1 + canvas.channels, rows, 1, columns, 1), upright.dtype)
            tiles = (signs[1:] * jnp.where(signs[0] > 0, upright, turned)).reshape(-1, rows * height, columns * width)
            return jnp.pad(tiles, [(0, 0), *((n // 2, n - n // 2) for n in spare)])

        return self._at_radius(jax.vmap(tiling)(keys))

    def propose(self, best: jax.Array, level: jax.Array, draws: jax.Array) -> jax.Array:
        canvas, sizes = self.canvas, _pick(np.array(self.windows, np.int32), level)
        delta = canvas.to_planes(best - self.threat.x)
        first, rows, columns = canvas.place(sizes, draws[:, :2])
        either = first | canvas.place(sizes, draws[:, 2:4])[0]
        pattern = self._pattern(2 * level + (draws[:, 4] < 0.5), rows, columns)

        old = jnp.where(first, delta, 0)
        fresh = _unit_planes(jnp.where(first, _signs(draws, best.dtype) * pattern, 0) + _unit_planes(old))
        unspent = jnp.maximum(self.threat.eps**2 - _energy(delta).sum(1, keepdims=True), 0)
        budget = jnp.sqrt(unspent / canvas.channels + _energy(jnp.where(either, delta, 0)))
        return self._at_radius(jnp.where(either, budget * fresh, delta))

    def _pattern(self, number: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
        """Each example's numbered pattern at those places in its window. Outside the window it is arbitrary."""
        height, width = self.windows[0]
        table = np.concatenate(
            [np.pad(patterns(h, w), [(0, 0), (0, height - h), (0, width - w)]) for h, w in self.windows]
        )
        index = (number[:, None, None, None] * height + rows) * width + columns
        return _pick(table.ravel().astype(self.threat.x.dtype), index)

    def _at_radius(self, planes: jax.Array) -> jax.Array:
        unit = planes / (jnp.sqrt(_energy(planes).sum(1, keepdims=True)) + 1e-12)
        return self.threat.clip(self.threat.x + self.threat.eps * self.canvas.from_planes(unit))


def _pick(table: np.ndarray, index: jax.Array) -> jax.Array:
    return jnp.asarray(table).at[index].get(mode="clip", out_sharding=_explicit_sharding(index))


def _explicit_sharding(x: jax.Array) -> Any:
    sharding = jax.typeof(x).sharding
    return sharding if any(sharding.spec) else None


def _signs(draws: jax.Array, dtype: Any) -> jax.Array:
    return jnp.where(draws[:, 5:, None, None] < 0.5, -1, 1).astype(dtype)


def _energy(planes: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(planes), (2, 3), keepdims=True)


def _unit_planes(planes: jax.Array) -> jax.Array:
    return planes / (jnp.sqrt(_energy(planes)) + 1e-12)
