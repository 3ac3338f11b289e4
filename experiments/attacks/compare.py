"""Sets robustlr's attacks beside pyautoattack and foolbox, in strength and time. It needs the `peers` extra.

    python -m experiments.attacks.compare --data mnist.npz --out runs/attacks/mnist

It trains a small network adversarially, and has each side attack the same weights in a fresh process. One judge
scores both sides' points. Run it while nothing else runs. The same command again keeps what it has finished, and a
network.npz in --out is used as it is.
"""

import concurrent.futures
import functools
import importlib
import multiprocessing
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from experiments.attacks.subjects import SCALES, Weights, subject_for
from experiments.harness import plots
from experiments.harness.arguments import count, parsed, script_parser
from experiments.harness.logbook import Logbook
from experiments.harness.tables import percentages, write_table
from experiments.harness.timing import in_turns

ATTACKS = {
    "standard": "AutoAttack",
    "apgd-ce": "APGD-CE",
    "apgd-t": "APGD-T",
    "fab-t": "FAB-T",
    "square": "Square",
    "pgd": "PGD, beside foolbox",
}
HEADER = ["Attack", "Radius", "Images", "Seeds", "Clean %", "Ours %", "Peer %", "Ours, s", "Peer, s", "Times faster"]
_SIDES = "ours", "peers"
_PGD_ROUNDS = 5


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/attacks")
    parser.add_argument("--data", default="digits", help="grey or colour images; the first test images are attacked")
    parser.add_argument("--attacks", nargs="*", choices=ATTACKS, default=list(ATTACKS), help="none only trains")
    parser.add_argument("--seeds", type=count, default=1, help="how many times each side attacks, with new draws")
    with parsed(parser, argv) as arguments:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share an accelerator.
        from experiments.attacks import ours  # Not at the top, where every worker would load JAX.
        from experiments.harness.trainer import device
        from robustlr import data

        dataset, scale, out = data.load(arguments.data, validation=0), SCALES[arguments.scale], arguments.out
        if dataset.bounds is None:
            raise ValueError(f"--data must hold images, got examples of shape {dataset.input_shape}")
        settings = {"scale": arguments.scale, "input_shape": list(dataset.input_shape), "device": device()}
        logbook = Logbook(out / "comparison.json", settings, ("jax", "torch", "pyautoattack", "foolbox"))
    if not (out / "network.npz").exists():
        trained = ours.train(arguments.data, dataset, scale.training_steps, out / "run")
        np.savez(out / "partial.npz", allow_pickle=False, **trained)
        (out / "partial.npz").replace(out / "network.npz")
    weights = dict(np.load(out / "network.npz"))

    for attack in arguments.attacks:
        test = dataset.test.take(slice(scale.ensemble_examples if attack == "standard" else scale.single_examples))
        for norm, eps in subject_for(test.x).threats:
            problem = arguments.seeds, weights, test.inputs(), test.y, norm, eps
            logbook.recorded(f"{attack}, {norm}", functools.partial(_measure, attack, *problem))
    results = list(logbook.results.values())
    print(write_table(out / "comparison", HEADER, list(map(_row, results))))
    if results:
        _plot(out / "comparison.png", results)


def _measure(attack: str, seeds: int, weights: Weights, x: np.ndarray, y: np.ndarray, norm: str, eps: float) -> Any:
    import jax

    from experiments.attacks.ours import network

    def correct(points: np.ndarray) -> np.ndarray:
        with jax.default_matmul_precision("highest"):
            return np.asarray(network(weights, points)).argmax(-1) == y

    def attempt(side: str, seed: int) -> tuple[float, float]:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            points, seconds = worker.submit(_attack, side, attack, seed, weights, x, y, norm, eps).result()
        lengths = np.linalg.norm((points - x).reshape(len(x), -1), np.inf if norm == "linf" else 2, axis=1)
        if lengths.max() > eps * (1 + 1e-4) or not 0 <= points.min() <= points.max() <= 1:
            raise RuntimeError(f"The points of {side} are not feasible: the largest change is {lengths.max()}.")
        return np.mean(correct(x) & correct(points)), round(seconds, 4)

    print(f"Measuring {attack}, {norm}", flush=True)
    result = {"attack": attack, "norm": norm, "eps": eps, "examples": len(y), "clean": correct(x).mean()}
    # The sides take turns, so that a machine whose speed drifts favours neither.
    figures = np.array([[attempt(side, seed) for side in _SIDES] for seed in range(seeds)])
    for side, (accuracies, seconds) in zip(_SIDES, figures.transpose(1, 2, 0), strict=True):
        result[side] = {"accuracy": accuracies.mean(), "seconds": np.median(seconds), "by_seed": accuracies.tolist()}
    return result


def _attack(side: str, attack: str, *problem: Any) -> tuple[np.ndarray, float]:
    """The time is that of a first call, compilation included. PGD's is the median of later calls."""
    call = importlib.import_module(f"experiments.attacks.{side}").prepare(attack, *problem)
    points: list[np.ndarray] = []
    (seconds,) = in_turns([lambda: points.append(call())], 1 + _PGD_ROUNDS * (attack == "pgd")).tolist()
    return points[-1], statistics.median(seconds[1:] or seconds)


def _row(result: dict[str, Any]) -> list[str]:
    from robustlr.reports import threat

    ours, peer = result["ours"], result["peers"]
    by_seed = [side.get("by_seed", [side["accuracy"]]) for side in (ours, peer)]
    counts = str(result["examples"]), str(len(by_seed[0]))
    accuracies = map(percentages, ([result["clean"]], *by_seed))
    times = (f"{seconds:.3g}" for seconds in (ours["seconds"], peer["seconds"], peer["seconds"] / ours["seconds"]))
    return [ATTACKS[result["attack"]], threat(result), *counts, *accuracies, *times]


def _plot(path: Path, results: list[dict[str, Any]]) -> None:
    figure, (strength, times) = plots.panels(2, size=(10, 1.2 + 0.45 * len(results)), sharey=True)
    places = np.arange(len(results))
    for side, label, shift, colour in (("ours", "robustlr", -0.2, plots.OURS), ("peers", "peer", 0.2, plots.PEERS)):
        for axes, key, factor in ((strength, "accuracy", 100), (times, "seconds", 1)):
            values = [factor * result[side][key] for result in results]
            axes.bar_label(axes.barh(places + shift, values, 0.4, color=colour, label=label), fmt="%.3g", padding=2)
    strength.set_yticks(places, [", ".join(_row(result)[:2]) for result in results])
    strength.set(xlabel="Accuracy under attack, % (lower is stronger)", xlim=(0, 100))
    strength.invert_yaxis()
    times.set(xlabel="Seconds")
    plots.save(figure, path)


if __name__ == "__main__":
    main()
