"""Reads text as a `Dataset` of packed tokens, and a checkpoint as the model for it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from robustlr import data
from robustlr.data import UNLABELLED, Columns, Dataset, Pool, Split
from robustlr.models import (
    READER_VERSION,
    TextModel,
    classes_of,
    default_head,
    is_import_path,
    is_pretrained,
    is_text_model,
    model_key,
    packed_texts,
    read_architecture,
    read_text_model,
    token_windows,
)
from robustlr.options import USUAL_TOKENS, DataOptions
from robustlr.tasks._classification import TextClassification
from robustlr.tasks._next_token import NextToken
from robustlr.tasks._own_classes import places_among, with_classes
from robustlr.tasks._task import Task

_LEAST_WINDOWS = 16  # A short text gets shorter windows, so that there are about this many, and some in each file.
_TOKEN_CHARACTERS = 4


def names_text_model(name: str) -> bool:
    """Whether `--model name` is a checkpoint for text."""
    return not is_import_path(name) and is_pretrained(name) and is_text_model(name)


def trained_text_model(name: str, options: DataOptions, reading: int = READER_VERSION) -> TextModel:
    """A checkpoint as it was trained: with its own classifier or, if it is a decoder with none, as a language model."""
    classifies = options.task != NextToken.name and bool(classes_of(name))
    if not classifies and (options.task == TextClassification.name or not read_architecture(name).is_decoder):
        raise ValueError(
            f"model {name!r} has no trained classifier. Fine-tune it with `robustlr train` first, and name that run."
        )
    return _read_model(name, options, "stock" if classifies else NextToken.name, None, reading)


def load_text(options: DataOptions, model: TextModel, *, labels_required: bool = True) -> tuple[Dataset, Task]:
    """The data for a model that keeps its head, and that model's task.

    A classifier's labels become its own classes; data with none, if that is allowed, has `UNLABELLED` in their place.
    A language model's `y` is `[examples, length]`, as `NextToken` takes it. Texts are cut at `options.max_tokens` or
    else at the model's own; `text_facts` gives what the dataset's `preprocessing` says.
    """
    task = NextToken() if model.head == NextToken.name else TextClassification(model.classes)
    if not task.generates and len(model.classes) < 2:
        raise ValueError(f"model {model.source!r} is neither a classifier nor a language model. Name one that is.")
    _check(options, task.name)
    model = _cutting_at(model, options.max_tokens or model.max_tokens)
    if task.generates:
        return _for_language_model(options, model), task
    labelled = labels_required or bool(options.label) or data.has_label_column(options.data, _columns(options))
    pool = data.read_texts(options.data, _columns(options), labelled=labelled)
    return with_classes(_for_classifier(options, model, pool), model.classes), task


def load_fine_tuning(
    options: DataOptions, name: str, reading: int = READER_VERSION, classes: Sequence[str] = ()
) -> tuple[Dataset, Task, TextModel]:
    """The data, its task, and the checkpoint `name` with a head for that. A trained classifier is kept if it fits.

    Unless the options name the task, a decoder becomes a language model on data that has no labels. A classifier gets
    `classes` if they are given, as a teacher's are, and the labels are put on those.
    """
    kind = options.task or (NextToken.name if _suits_language_model(options, name) else TextClassification.name)
    _check(options, kind)
    if kind == NextToken.name:
        model = _read_model(name, options, kind, None, reading)
        return *load_text(options, model), model
    pool = data.read_texts(options.data, _columns(options), labelled=True)
    labels, own = data.label_numbers(pool)[1], classes_of(name)
    classes = classes or (own if len(own) == len(labels) and places_among(own, labels) else labels)
    model = _read_model(name, options, default_head(name, classes), classes, reading)
    data.check_learnable(options.data, dataset := _for_classifier(options, model, pool))
    return with_classes(dataset, model.classes), TextClassification(model.classes), model


def text_facts(model: TextModel, names: dict[str, str]) -> dict[str, Any]:
    """The `preprocessing` of text. `names` are as in `Pool`; plain text has no `columns`."""
    columns = [names[role] for role in ("text", "pair") if role in names]
    return {"kind": "text", "head": model.head, "max_tokens": model.max_tokens, "columns": columns}


def next_token_targets(tokens: dict[str, Any]) -> Any:
    """`y` for `NextToken`, from tokens that have the type 1 wherever they are to be predicted."""
    return tokens["types"] * (tokens["ids"] - UNLABELLED) + UNLABELLED


def next_token_inputs(model: TextModel, texts: list[str], pairs: list[str] | None, *, end: bool) -> dict[str, Any]:
    """Tokens whose type is 1 wherever they are to be predicted: on a pair's second text, or on all of a lone one."""
    tokens = model.tokenize(texts, pairs, end=end)
    return tokens if pairs is not None else tokens | {"types": tokens["mask"]}


def _check(options: DataOptions, task: str) -> None:
    if task not in (TextClassification.name, NextToken.name):
        raise ValueError(f"For a text model, --task must be classification or language-model; got {task!r}.")
    if options.task not in (None, task):
        raise ValueError(f"--task is {options.task}, but the model's is {task}. Leave it out.")
    options.refuse(["epsilon"], "is not offered for text here. Use `robustlr federate --clients 1` with it.")
    options.refuse(["image_size", "stream", "ignore", "include", "decimal"], "has no meaning for text. Leave it out.")
    if task == NextToken.name:
        options.refuse(["label"], "has no meaning for a language model, which predicts the text itself. Leave it out.")


def _suits_language_model(options: DataOptions, name: str) -> bool:
    if not read_architecture(name).is_decoder or options.label:
        return False
    return not (data.exists(options.data) and data.has_label_column(options.data, _columns(options)))


def _columns(options: DataOptions) -> Columns:
    return Columns(text=options.text, label=options.label, encoding=options.encoding, person=options.person_column)


def _read_model(name: str, options: DataOptions, head: str, classes: Sequence[str] | None, reading: int) -> TextModel:
    model = read_text_model(model_key(options.seed), name, head=head, classes=classes, max_tokens=None, reading=reading)
    # A language model that is cut to fit short windows falls apart at the positions beyond them.
    usual = model.max_tokens if head == NextToken.name else min(model.max_tokens, USUAL_TOKENS)
    return _cutting_at(model, options.max_tokens or usual)


def _cutting_at(model: TextModel, tokens: int) -> TextModel:
    return dataclasses.replace(model, max_tokens=min(tokens, model.parse_architecture.most_tokens))


def _texts(pool: Pool) -> tuple[list[str], list[str] | None]:
    return pool.columns["text"].tolist(), pool.columns["pair"].tolist() if "pair" in pool.columns else None


def _for_classifier(options: DataOptions, model: TextModel, pool: Pool) -> Dataset:
    """Its classes are the data's own labels."""
    y, labels = data.label_numbers(pool)
    return _of_rows(options, model, pool, Split(packed_texts(model, *_texts(pool)), y), labels)


def _for_language_model(options: DataOptions, model: TextModel) -> Dataset:
    if not (texts := data.read_running_text(options.data, _columns(options))):
        pool = data.read_texts(options.data, _columns(options), labelled=False)
        tokens = next_token_inputs(model, *_texts(pool), end=True)
        return _of_rows(options, model, pool, Split(data.pack(tokens), next_token_targets(tokens)), ())
    if options.max_tokens is None:
        lengths = [len(text) // _TOKEN_CHARACTERS for text in texts.values()]
        room = min(sum(lengths) // _LEAST_WINDOWS, min(lengths) // 2)
        model = _cutting_at(model, min(model.max_tokens, max(room, USUAL_TOKENS)))
    windows = {part: token_windows(model, text) for part, text in texts.items()}
    train, validation, test = (Split(x, x) for x in data.divided_windows(options.data, windows, options.validation))
    note = f"Each example is a window of {model.max_tokens} tokens of running text."
    return Dataset(train, validation, test, (), None, text_facts(model, {}), (note,))


def _of_rows(options: DataOptions, model: TextModel, pool: Pool, rows: Split, classes: tuple[str, ...]) -> Dataset:
    rows = dataclasses.replace(rows, people=pool.people())
    train, held, test = data.divided_rows(options.data, rows, pool.columns["part"], options.validation, options.seed)
    facts = text_facts(model, pool.names)
    where = f"the column{'s' * (len(facts['columns']) > 1)} {' and '.join(facts['columns'])}"
    note = f"The text is in {where}." if facts["columns"] else "Each line is one text."
    if full := np.count_nonzero(data.text_lengths(rows.x) >= model.max_tokens):
        note += f" {full:,} of {len(rows):,} texts reach the limit of {model.max_tokens} tokens, and are cut there."
    return Dataset(train, held, test, classes, None, facts, (note,))
