"""A finished model's answers for files."""

import csv
import dataclasses
import io
import os
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from robustlr.data import Reading, as_inputs, printable, read_inputs, some
from robustlr.deploy._trained import Trained, load
from robustlr.options import PredictOptions
from robustlr.reports import csv_cell
from robustlr.tasks import Classification, Task

Path = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Predictions:
    """One row for each example.

    Attributes:
        names: A picture's path, a table's path and line, or an array's path and index.
        logits: The model's outputs, `[examples, classes]`.
        classes: The name of each logit.
        notes: What the readers filled in or left out.
        task: As in `Trained`.
    """

    names: tuple[str, ...]
    logits: np.ndarray
    classes: tuple[str, ...]
    notes: tuple[str, ...] = ()
    task: Task | None = None

    @property
    def values(self) -> np.ndarray:
        """Each example's answer: its likeliest class or, for regression, its number."""
        return _task(self).decode(self.logits)

    @property
    def probabilities(self) -> np.ndarray:
        _task(self).require_classes("Predictions.probabilities")
        return softmax(self.logits, -1)

    @property
    def labels(self) -> tuple[str, ...]:
        """Each example's likeliest class."""
        _task(self).require_classes("Predictions.labels")
        return tuple(self.values)


def predict(
    model: Path | Trained,
    files: Path | Sequence[Path],
    *,
    batch_size: int = PredictOptions.batch_size,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Predictions:
    """Reads `files` as the model's training data was read, and answers for each example: `robustlr predict` in Python.

    Args:
        model: A run folder or an export, or what `load` made of one.
        files: Pictures or folders of them; tables; or .npz files with the array `x`.
        batch_size: The examples that are read and answered at once.
        decimal: The tables' decimal mark, as in `robustlr.data.load`.
        encoding: Their encoding.

    Examples:
        >>> from robustlr import training
        >>> config = training.Config(model="convnet", method="dense", epochs=2, attack_examples=0)
        >>> report = training.train(config, "runs/digits", progress=False)
        >>> np.savez("new.npz", x=np.zeros((2, 8, 8)))
        >>> training.predict("runs/digits", "new.npz").probabilities.shape
        (2, 10)
    """
    PredictOptions(batch_size=batch_size, decimal=decimal, encoding=encoding)  # Checks them.
    model = model if isinstance(model, Trained) else load(model)
    files = [files] if isinstance(files, str | os.PathLike) else files
    reading = Reading(decimal=decimal, encoding=encoding, stored=model.preprocessing)
    entries = read_inputs(files, model.input_shape, reading, pixels=model.bounds is not None)
    if not entries:
        raise ValueError("files must name at least one file, got none.")
    size, logits = min(batch_size, max(len(entry.x) for entry in entries)), []
    for _, x, _ in entries:
        for start in range(0, len(x), size):
            batch = as_inputs(x[start : start + size])
            padded = batch[np.minimum(np.arange(size), len(batch) - 1)]  # So that one program serves.
            logits.append(np.asarray(model(padded), np.float32)[: len(batch)])
    names = tuple(name for entry in entries for name in entry.names)
    notes = tuple(note for entry in entries for note in entry.notes)
    answers = Predictions(names, np.concatenate(logits), model.classes, notes, model.task)
    if (lost := np.flatnonzero(~np.isfinite(answers.logits.max(-1)))).size:
        raise ValueError(
            f"The model's logits are not finite for {some([repr(names[row]) for row in lost])}. Are the "
            "inputs on the scale of the training data?"
        )
    return answers


def as_csv(predictions: Predictions, top: int) -> str:
    """A table of the answers: for classes, each example's `top` likeliest, one a line."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_text, ["input", *_task(predictions).columns()]))
    for name, outputs in zip(predictions.names, predictions.logits, strict=True):
        writer.writerows(map(_as_text, [name, *cells]) for cells in _task(predictions).lines(outputs, top))
    return text.getvalue().removesuffix("\n")


def _task(predictions: Predictions) -> Task:
    return predictions.task or Classification(predictions.classes)


def _as_text(cell: str) -> str:
    """A spreadsheet would end the row at a bare carriage return."""
    return printable(csv_cell(cell)).replace("\r", "\\r")
