"""The model as the file that ships, and how long that takes to answer."""

import time
import warnings
from collections.abc import Sequence

import numpy as np

from robustlr._tree import PyTree
from robustlr.data import is_text, text_lengths
from robustlr.deploy import Shipment, ship
from robustlr.ode import is_fixed
from robustlr.training._compress._plan import Plan

_SECONDS, _MOST_SECONDS = 1.0, 5.0
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 100
_LONG_CALL = 0.1  # Seconds. A call of this length does not notice whose threads and caches it finds.


def shipped(plan: Plan, params: PyTree, quantize: str | None = None, format: str | None = None) -> Shipment:
    """ONNX where its extra is installed. A model that ONNX cannot hold ships as safetensors, unless it is quantised."""
    run, quantize = plan.as_run(params), quantize or plan.config.quantize
    if not is_fixed(plan.config.solver or "rk4"):
        if quantize != "none":
            raise ValueError("--quantize needs ONNX, which cannot hold an adaptive ODE solver. Leave it out.")
        format = "safetensors"
    try:
        return ship(run, quantize=quantize, format=format)
    except ValueError as error:
        reason = str(error).partition(" Nothing was")[0]
        if quantize != "none" or format == "safetensors":
            raise ValueError(reason + " Leave out --quantize, which needs ONNX." * (quantize != "none")) from error
        warnings.warn(f"{reason} It ships as safetensors.", stacklevel=2)
        return ship(run, format="safetensors")


def usual_inputs(plan: Plan, count: int) -> np.ndarray:
    """`count` copies of a test example. A text is one of the median length, with no padding."""
    test = plan.dataset.test
    if not is_text(test.x):
        return test.take(slice(1)).inputs().repeat(count, 0)
    lengths = text_lengths(test.x)
    row = np.argsort(lengths)[len(lengths) // 2]
    return np.asarray(test.x[row : row + 1, : lengths[row]]).repeat(count, 0)


def milliseconds(models: Sequence[Shipment], x: np.ndarray) -> list[float]:
    """Each model's median time for the batch. They take turns, so that a busy machine slows them alike."""

    def timed(model: Shipment) -> float:
        began = time.perf_counter()
        model.apply(x)
        return time.perf_counter() - began

    def warm(model: Shipment, last: float) -> float:
        if last < _LONG_CALL:
            model.apply(x)
        return timed(model)

    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS and np.sum(rounds) < (_MOST_SECONDS if len(rounds) < _LEAST_ROUNDS else _SECONDS):
        rounds.append(list(map(warm, models, rounds[-1] if rounds else [0.0] * len(models))))
    return [round(1e3 * seconds, 4) for seconds in np.median(rounds, 0).tolist()]
