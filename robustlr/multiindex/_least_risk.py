"""The least adversarial risk that any predictor can have on a single-index target.

By the paper's Theorem 1 some best predictor is a function h of z = <u, x> alone. Let r(z) be its worst error within
eps of z. Two points at most 2 eps apart can be moved to one place, so r(z) + r(z') >= |g(z) - g(z')|. Conversely, any
such r belongs to a predictor, since intervals that meet in pairs have a common point. So the least risk is the least
E[r^2] under those constraints: a quadratic programme with a banded structure, which is solved here on a grid.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import check_number, is_concrete
from robustlr.multiindex._teachers import Link, link_function

_REACH = 7.0  # The grid covers this many standard deviations on each side.
_SPACING = 0.02
_LEAST_RADIUS = 1e-3  # Smaller radii would need finer grids.
_GAP = 1e-9
_MOST_ITERATIONS = 200


@dataclasses.dataclass(frozen=True)
class BestPredictor:
    """The most robust predictor of a single-index target, on a grid. Calling it on z = <u, x> interpolates it.

    Attributes:
        risk: Its adversarial risk.
        grid: Values of z.
        predictions: h at each of them.
        errors: The worst absolute error for an example at each of them.
    """

    risk: float
    grid: jax.Array
    predictions: jax.Array
    errors: jax.Array

    def __call__(self, z: jax.Array) -> jax.Array:
        return jnp.interp(z, self.grid, self.predictions)

    def risk_on(self, z: jax.Array) -> jax.Array:
        """Its adversarial risk on the examples with these projections: the floor, with a test set's sampling error."""
        if jnp.shape(z := jnp.asarray(z))[1:] not in ((), (1,)):
            raise ValueError(f"z must hold each example's projection x @ u, in the shape [examples]; got {z.shape}.")
        return jnp.mean(jnp.interp(z, self.grid, self.errors) ** 2)


def least_risk(link: Link, *, eps: float) -> float:
    """The least L2 adversarial risk, over all predictors, for y = link(<u, x>) with unit u and standard Gaussian x.

    It is the same in every dimension. Noise of variance v on y adds at least v. It does not run under `jit`.

    Args:
        link: A name, as in `teacher`, or a function that acts on each entry of an array.
        eps: The radius.

    Examples:
        >>> round(robustlr.multiindex.least_risk("he1", eps=0.1), 3)  # For y = z it is about eps^2.
        0.01

    References:
        Mousavi-Hosseini, Javanmard and Erdogdu, "Robust Feature Learning for Multi-Index Models in High Dimensions",
        ICLR 2025. Its Theorem 1 reduces the problem to one dimension. Solving that on a grid is our addition.
    """
    return best_predictor(link, eps=eps).risk


def best_predictor(link: Link, *, eps: float) -> BestPredictor:
    """The predictor that attains `least_risk`. It does not run under `jit`.

    The grid has a spacing of at most 0.02 and reaches 7 standard deviations, so the link should vary little within a
    cell and have no weight beyond. Below a radius of 0.001 errors are taken to be proportional to the radius.

    Args:
        link: As in `least_risk`.
        eps: The radius.

    Examples:
        >>> best = robustlr.multiindex.best_predictor("he1", eps=0.1)
        >>> round(float(best(1.0)), 1)  # For y = z and a small radius it is close to z.
        1.0
    """
    if not is_concrete(eps):
        raise TypeError("The radius decides the size of a grid, so eps must be concrete. Call this outside jit.")
    check_number("eps", eps)
    radius = min(max(float(eps), _LEAST_RADIUS), _REACH)
    half_window = max(math.ceil(radius / _SPACING), 2)
    spacing = radius / half_window
    z = spacing * np.arange(-math.ceil(_REACH / spacing), math.ceil(_REACH / spacing) + 1)
    g, weights = _tabulated(link, z), np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()

    r = _least_errors(g, weights, 2 * half_window)
    h = (_over_windows(np.max, g - r, half_window) + _over_windows(np.min, g + r, half_window)) / 2
    r = np.maximum(_over_windows(np.max, h, half_window) - g, g - _over_windows(np.min, h, half_window))
    shrink = min(float(eps) / _LEAST_RADIUS, 1)
    h, r = g + shrink * (h - g), shrink * r
    with jax.ensure_compile_time_eval():
        return BestPredictor(float(weights @ r**2), jnp.asarray(z), jnp.asarray(h), jnp.asarray(r))


def _tabulated(link: Link, z: np.ndarray) -> np.ndarray:
    with jax.ensure_compile_time_eval(), jax.enable_x64():
        g = np.asarray(link_function(link)(jnp.asarray(z)), np.float64)
    if g.shape != z.shape:
        raise ValueError(f"link must act on each entry of an array, but it maps the shape {z.shape} to {g.shape}.")
    if not np.isfinite(g).all():
        raise ValueError(f"link must be finite, got {g[~np.isfinite(g)][0]} at {z[~np.isfinite(g)][0]:.3g}.")
    return g


def _over_windows(extreme: Callable[..., np.ndarray], values: np.ndarray, half: int) -> np.ndarray:
    return extreme(np.lib.stride_tricks.sliding_window_view(np.pad(values, half, "edge"), 2 * half + 1), axis=-1)


def _least_errors(g: np.ndarray, weights: np.ndarray, window: int) -> np.ndarray:
    """Minimises the sum of weights r^2, with r_i + r_j >= |g_i - g_j| for j - i up to `window`.

    A primal-dual interior-point method. Each iterate is feasible, and each Newton system is banded.
    """
    from scipy.linalg import solveh_banded

    count, window = len(g), min(window, len(g) - 1)
    offsets, i = np.nonzero(np.add.outer(np.arange(window + 1), np.arange(count)) < count)
    j = i + offsets  # The pairs with j = i say that r is not negative.
    needs = np.abs(g[i] - g[j])
    if not (scale := math.sqrt(weights[i] @ needs**2 / (window + 1))):
        return np.zeros(count)
    needs /= scale

    def summed(values: np.ndarray) -> np.ndarray:
        return np.bincount(i, values, count) + np.bincount(j, values, count)

    r = np.ones(count)
    for ends in (i, j):
        np.maximum.at(r, ends, needs + 1)
    slack = r[i] + r[j] - needs
    importance = (weights[i] + weights[j]) / (2 * window + 2)  # Makes the tails converge as fast as the centre.
    prices = importance.copy()
    for _ in range(_MOST_ITERATIONS):
        risk = weights @ r**2
        if risk - (prices @ needs - np.sum(summed(prices) ** 2 / weights) / 4) <= _GAP * risk:  # Minus the dual bound.
            return scale * r
        stiffness, pull = prices / slack, 0.2 * (prices @ slack) * importance / importance.sum() / slack
        system = np.zeros((window + 1, count))
        system[offsets, i] = stiffness
        system[0] += system[0] + summed(stiffness) + 2 * weights
        move = solveh_banded(system, summed(pull) - 2 * weights * r, lower=True)
        slack_move = move[i] + move[j]
        price_move = pull - prices - stiffness * slack_move
        length = 1 / max(1, -1.02 * min((slack_move / slack).min(), (price_move / prices).min()))
        r, slack, prices = r + length * move, slack + length * slack_move, prices + length * price_move
    raise FloatingPointError("The least risk did not converge. Is the link's variance finite?")
