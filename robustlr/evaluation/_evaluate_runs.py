"""Attacks finished runs on their test splits, and adds the figures to their reports."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from robustlr import data
from robustlr.attacks import LABELS, NORMS, VERDICT_DRAWS, EnsembleResult, oversized_radius
from robustlr.data import default_radii, exists
from robustlr.deploy import Trained, load
from robustlr.evaluation._evaluate import evaluate
from robustlr.models import drawn_logits, is_import_path
from robustlr.options import DataOptions, EvaluateOptions
from robustlr.reports import ATTACK_NAMES, MOST_PICTURES, interval, pictures, threat
from robustlr.runtime import Progress
from robustlr.store import EVALUATIONS, RunFolder, publish, read_evaluation, write_whole
from robustlr.tasks import data_digest, load_for_model, load_task, readable, task_of

Path = str | os.PathLike[str]

_RAND_NOTE = {
    "name": "random",
    "message": "The model is random, so its figure is the expected accuracy under AutoAttack (rand).",
}


@dataclasses.dataclass(frozen=True)
class _Run:
    folder: RunFolder
    config: dict[str, Any]
    model: Trained
    examples: data.Split
    bounds: tuple[float, float] | None
    default_radii: dict[str, tuple[float, ...]]


def evaluate_runs(
    runs: Path | Sequence[Path],
    *,
    eps: float | Sequence[float] | None = None,
    norm: str | None = None,
    ensemble: str = EvaluateOptions.ensemble,
    limit: int = EvaluateOptions.limit,
    seed: int = EvaluateOptions.seed,
    data: Path | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> list[list[dict[str, Any]]]:
    """Attacks each run's model and adds the figures to its report: `robustlr evaluate` in Python.

    The same call again resumes, and repeats nothing that is finished. Every run is checked before any is attacked.

    Args:
        runs: One finished run folder, or several.
        eps: One radius or several. By default the middle one of the first run's (the lower, of two).
        norm: By default the first run's.
        ensemble: `"standard"`, `"plus"` or `"quick"`; see `attacks.autoattack`. A model that draws noise in
            inference mode gets its expected accuracy, and `"rand"` in place of `"standard"`.
        limit: How many random test examples to attack.
        seed: Decides those examples and the attacks' draws. Runs with one test split get the same examples.
        data: Where the runs' data is, if it has moved.
        batch_size: As in `evaluate`.
        progress: Whether to show progress on standard error.

    Returns:
        For each run, a row of its report's `robust_accuracy` for each radius.

    Examples:
        >>> from robustlr import training
        >>> config = training.Config(model="convnet", method="dense", epochs=2, attack_examples=0)
        >>> report = training.train(config, "runs/digits", progress=False)
        >>> [[row]] = training.evaluate_runs("runs/digits", eps=0.45, ensemble="quick", limit=8, progress=False)
        >>> row["accuracy"]
        0.0
    """
    radii = None if eps is None else tuple(np.ravel(np.asarray(eps, object)))
    given = EvaluateOptions(
        eps=radii, norm=norm, ensemble=ensemble, limit=limit, seed=seed, batch_size=batch_size
    ).settled()
    opened = [
        _open(run, data, given.limit, given.seed) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)
    ]
    if not opened:
        raise ValueError("runs must name at least one run folder, got none.")
    norm = norm or opened[0].config.get("norm", "linf")
    radii = _radii(opened, norm, given.eps)
    options = {"norm": norm, "ensemble": given.ensemble, "batch_size": batch_size, "progress": progress}
    return [[_evaluate(run, radius, given.seed, options) for radius in radii] for run in opened]


def _open(path: Path, source: Path | None, limit: int, seed: int) -> _Run:
    folder = RunFolder(path)
    description = folder.read_json("run.json")
    if description is None:
        raise ValueError(f"{str(path)!r} is not a run folder. Name the --out of a `robustlr train` command.")
    if description["command"] in ("federate", "coordinate"):
        raise ValueError(
            f"{str(path)!r} is a federated run. Attack an image model in Python, with training.evaluate. Text has no "
            "attacks."
        )
    if folder.read_json("report.json") is None:
        raise ValueError(f"{str(path)!r} is not a finished run. Run its `robustlr train` command to the end.")
    task_of(description["data"]).require_attackable(f"Attacking {str(path)!r}")
    config = description["config"]
    options = DataOptions.among(config if source is None else config | {"data": source})
    if not exists(options.data):
        raise ValueError(f"The data of {str(path)!r} is not at {options.data!r}. Say where it is with --data.")
    if description["command"] == "compress":
        dataset = load_for_model(options, description["data"], description["label"])
    else:
        dataset, _ = load_task(options, description)
    if data_digest(dataset, options) != description["data"]["sha256"]:
        raise ValueError(f"{options.data!r} is not the data that {str(path)!r} was trained on. Name that with --data.")
    if not dataset.has_labels:
        raise ValueError(f"An attack needs labels, and {options.data!r} has none. Compress on labelled data for that.")
    examples = dataset.test.sample(seed, limit)
    radii = {norm: default_radii(readable(dataset, options), norm) for norm in NORMS}
    if own := tuple(eps for eps in config.get("eps", ()) if eps):
        radii[config["norm"]] = own
    return _Run(folder, config, load(path), examples, dataset.bounds, radii)


def _radii(runs: list[_Run], norm: str, radii: tuple[float, ...] | None) -> tuple[float, ...]:
    if radii is None:
        known = runs[0].default_radii[norm]
        radii = (known[(len(known) - 1) // 2],)
    if not radii:
        raise ValueError("--eps must hold at least one radius, got none.")
    for radius, run in itertools.product(radii, runs):
        if problem := oversized_radius(run.model.input_shape, norm, radius, run.bounds):
            raise ValueError(f"--eps {problem}")
    return radii


def _evaluate(run: _Run, eps: float, seed: int, options: dict[str, Any]) -> dict[str, Any]:
    folder, model, say = run.folder, run.model, Progress(options["progress"]).say
    if model.stochastic and options["ensemble"] == "standard":
        options = options | {"ensemble": "rand"}
    row = {"attack": LABELS[options["ensemble"]], "norm": options["norm"], "eps": eps}
    name = f"{EVALUATIONS}/{row['attack']}-{row['norm']}-{eps:.9g}-{len(run.examples)}-seed{seed}"
    if model.stochastic:
        name += "-expected"  # A folder without that judged the model by one draw.
    x, y, key = run.examples.inputs(), run.examples.y, jax.random.key(np.uint32(seed))
    options = options | {"eps": eps, "bounds": run.bounds, "channels_first": False, "folder": folder.path / name}
    options["stochastic"] = model.stochastic
    # A private run's folder is made to be shared, so it gets no copy of an example, however public.
    shows_inputs = run.config["epsilon"] is None
    attack = functools.partial(evaluate, key, model.apply_fn, model.params, x, y, save_points=shows_inputs, **options)
    if read_evaluation(folder, name) is None:
        say(f"{folder.path}: {ATTACK_NAMES[row['attack']]} at {threat(row)} on {len(run.examples):,} test examples.")
        result = attack()
        if shows_inputs and (shown := np.flatnonzero(_fooled(result))[:MOST_PICTURES]).size:
            points = result.adversarial[shown]
            truths, answers = (np.take(model.classes, c).tolist() for c in (y[shown], _answers(key, model, points)))
            write_whole(folder.path / name / "pictures.png", pictures(x[shown], points, truths, answers))
        folder.write_json(f"{name}/result.json", row | _figures(result) | {"seed": seed})
    elif is_import_path(run.config["model"]) and (folder.path / name / "progress.npz").exists():
        attack()  # Attacks nothing, but refuses the figure if the user has edited the model since.
    with folder.locked(wait=True):
        publish(folder, folder.read_json("report.json", as_stored=True) or {})
    return read_evaluation(folder, name)


def _fooled(result: EnsembleResult) -> np.ndarray:
    """The examples that an attack turned from right to wrong: for a random model, in most draws."""
    if result.shares is None:
        return (result.survived > 0) & ~result.robust
    return (result.shares[:, 0] > 0.5) & (result.shares[:, -1] < 0.5)


def _answers(key: jax.Array, model: Trained, x: jax.Array) -> np.ndarray:
    """Each input's class: for a random model, the commonest."""
    if not model.stochastic:
        return np.argmax(model(x), -1)
    logits = drawn_logits(functools.partial(model.apply_fn, model.params), key, x, VERDICT_DRAWS)
    return np.array([np.bincount(votes).argmax() for votes in np.argmax(logits, -1).T])


def _figures(result: EnsembleResult) -> dict[str, Any]:
    examples, notes = len(result.robust), [_RAND_NOTE] if result.attack == LABELS["rand"] else []
    return {
        "accuracy": result.accuracy,
        "examples": examples,
        "steps": None,
        "nonfinite_examples": int(np.count_nonzero(result.nonfinite_gradients)),
        "interval": interval(result.accuracy, examples),
        "stages": [{"name": name, "accuracy": accuracy} for name, accuracy in result.accuracies.items()],
        "largest_perturbation": float(result.perturbation.max()),
        "warnings": [dataclasses.asdict(finding) for finding in result.warnings] + notes,
    }
