"""A finished model's answers for files."""

import csv
import dataclasses
import io
import os
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from robustlr.data import Reading, as_inputs, in_order, printable, read_inputs, read_new_texts, scoring_batches, some
from robustlr.deploy._trained import Trained, load
from robustlr.options import PredictOptions
from robustlr.reports import csv_cell
from robustlr.tasks import Classification, Task

Path = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Predictions:
    """One row for each example.

    Attributes:
        names: A picture's path, a table's path and line, or an array's path and index. A line of text
            is named as a table's is.
        logits: The model's outputs, `[examples, classes]`. A language model has no classes.
        classes: The name of each logit.
        notes: What the readers filled in or left out.
        task: As in `Trained`.
        continuations: What a language model wrote after each prompt.
    """

    names: tuple[str, ...]
    logits: np.ndarray
    classes: tuple[str, ...]
    notes: tuple[str, ...] = ()
    task: Task | None = None
    continuations: tuple[str, ...] | None = None

    @property
    def values(self) -> np.ndarray:
        """Each example's answer: its likeliest class, its number for regression, or a language model's text."""
        return _task(self).decode(_outputs(self))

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
    text: str | Sequence[str] | None = None,
    tokens: int = PredictOptions.tokens,
) -> Predictions:
    """Reads `files` as the model's training data was read, and answers for each example: `robustlr predict` in Python.

    Args:
        model: A run folder or an export, or what `load` made of one.
        files: Pictures or folders of them; tables; or .npz files with the array `x`. For a text model, tables or .txt
            files with one text a line.
        batch_size: The examples that are read and answered at once.
        decimal: The tables' decimal mark, as in `robustlr.data.load`.
        encoding: Their encoding.
        text: The column of text or the two of a pair, if they are not named as in the training data.
        tokens: The most that a language model adds to each prompt.

    Examples:
        >>> from robustlr import training
        >>> config = training.Config(model="convnet", method="dense", epochs=2, attack_examples=0)
        >>> report = training.train(config, "runs/digits", progress=False)
        >>> np.savez("new.npz", x=np.zeros((2, 8, 8)))
        >>> training.predict("runs/digits", "new.npz").probabilities.shape
        (2, 10)
    """
    columns = None if text is None else (text,) if isinstance(text, str) else tuple(text)
    options = PredictOptions(batch_size=batch_size, decimal=decimal, encoding=encoding, text=columns, tokens=tokens)
    model = model if isinstance(model, Trained) else load(model)
    files = [files] if isinstance(files, str | os.PathLike) else files
    if not files:
        raise ValueError("files must name at least one file, got none.")
    if not (model.task and model.task.generates):
        options.refuse(["tokens"], "is for language models, and this is none. Leave it out.")
    answers = _for_texts(model, files, options) if model.text else _for_arrays(model, files, options)
    if answers.logits.size and (lost := np.flatnonzero(~np.isfinite(answers.logits.max(-1)))).size:
        raise ValueError(
            f"The model's logits are not finite for {some([repr(answers.names[row]) for row in lost])}. Are the "
            "inputs on the scale of the training data?"
        )
    return answers


def _for_texts(model: Trained, files: Sequence[Path], options: PredictOptions) -> Predictions:
    task, own = model.task or Classification(), (model.preprocessing or {})["columns"]
    if not task.generates and len(model.classes) < 2:
        raise ValueError("This model scores the endings of multiple choice. Call `training.load` of it on such pairs.")
    own = own[:1] if task.generates else own  # A pair's second text is what it is to write.
    if options.text and len(options.text) != (count := len(own) or 1):
        raise ValueError(f"--text must name {'two columns' if count > 1 else 'one column'} for this model.")
    entries = [read_new_texts(file, options.text or own, options.encoding) for file in files]
    names, size = tuple(name for entry in entries for name in entry.names), options.batch_size
    notes = tuple(note for entry in entries for note in entry.notes)
    if task.generates:
        prompts = [prompt for entry in entries for prompt in entry.x[0]]
        groups = (prompts[start : start + size] for start in range(0, len(prompts), size))
        room = model.text.parse_architecture.most_tokens if model.text else 0
        tokens = options.tokens if options.is_given("tokens") else min(options.tokens, room // 2)
        written = tuple(text for group in groups for text in model.generate(group, tokens=tokens))
        return Predictions(names, np.zeros((len(names), 0), np.float32), (), notes, task, written)
    logits = []
    for x in (model.tokenize(*entry.x) for entry in entries):
        batches = scoring_batches(x, min(size, len(x)))
        logits.append(in_order(batches, (model(batch.cut(x[batch.rows])) for batch in batches)))
    return Predictions(names, np.concatenate(logits), model.classes, notes, task)


def _for_arrays(model: Trained, files: Sequence[Path], options: PredictOptions) -> Predictions:
    options.refuse(["text"], "is for text models, and this is none. Leave it out.")
    reading = Reading(decimal=options.decimal, encoding=options.encoding, stored=model.preprocessing)
    entries = read_inputs(files, model.input_shape, reading, pixels=model.bounds is not None)
    size, logits = min(options.batch_size, max(len(entry.x) for entry in entries)), []
    for _, x, _ in entries:
        for start in range(0, len(x), size):
            batch = as_inputs(x[start : start + size])
            padded = batch[np.minimum(np.arange(size), len(batch) - 1)]  # So that one program serves.
            logits.append(np.asarray(model(padded), np.float32)[: len(batch)])
    names = tuple(name for entry in entries for name in entry.names)
    notes = tuple(note for entry in entries for note in entry.notes)
    return Predictions(names, np.concatenate(logits), model.classes, notes, model.task)


def as_csv(predictions: Predictions, top: int) -> str:
    """A table of the answers: for classes, each example's `top` likeliest, one a line."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_text, ["input", *_task(predictions).columns()]))
    for name, outputs in zip(predictions.names, _outputs(predictions), strict=True):
        writer.writerows(map(_as_text, [name, *cells]) for cells in _task(predictions).lines(outputs, top))
    return text.getvalue().removesuffix("\n")


def _outputs(predictions: Predictions) -> np.ndarray:
    return predictions.logits if predictions.continuations is None else np.array(predictions.continuations, object)


def _task(predictions: Predictions) -> Task:
    return predictions.task or Classification(predictions.classes)


def _as_text(cell: str) -> str:
    """A spreadsheet would end the row at a bare carriage return."""
    return printable(csv_cell(cell)).replace("\r", "\\r")
