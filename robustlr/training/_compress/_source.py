"""Opens the model that is to be compressed, and reads the data as its inputs."""

import dataclasses
import os
from typing import Any, NamedTuple

import jax

from robustlr._tree import PyTree
from robustlr.data import (
    PADDING,
    READING,
    Columns,
    Dataset,
    Reading,
    exists,
    for_pixels,
    has_label_column,
    holds_pictures,
    numbered,
)
from robustlr.deploy import FinishedRun, example_input, open_run
from robustlr.models import (
    READER_VERSION,
    Network,
    TextModel,
    build,
    find_checkpoint,
    image_classes,
    is_import_path,
    is_pretrained,
    model_key,
    text_network,
)
from robustlr.options import MODEL_OPTIONS, TEXT_READING, CompressConfig, flag
from robustlr.runtime import as_path
from robustlr.store import RunFolder
from robustlr.tasks import (
    Classification,
    Features,
    Regression,
    Task,
    load_for_model,
    load_text,
    names_text_model,
    trained_text_model,
)
from robustlr.training._compress._private import Protection, check_public
from robustlr.weights import densify, factors_in, fold, survey

_UNKNOWN = dict.fromkeys(("preprocessing", "input_shape", "bounds", "classes", "target"))


class Source(NamedTuple):
    """A dense model and its data.

    Attributes:
        config: With what a finished run decides.
        built: What run.json needs to build the model and to read its data again.
        protection: Set if the model was trained under a privacy budget.
        folded: The parameters that it ships with, if it came as factors.
    """

    config: CompressConfig
    dataset: Dataset
    task: Task
    network: Network
    built: dict[str, Any]
    text: TextModel | None = None
    protection: Protection | None = None
    folded: int | None = None

    def outputs(self, params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        """The model's, in float32. A language model's are zero for padding."""
        outputs = self.network.infer(params, state, x).astype("float32")
        return outputs * (x != PADDING)[..., None] if self.task.generates else outputs


def is_run(name: str) -> bool:
    return not is_import_path(name) and (as_path(name) / "run.json").is_file()


def open_source(config: CompressConfig, stored: dict[str, Any] | None) -> Source:
    """`stored` is the run.json of a run that has begun, whose model and texts are read as they were then."""
    reading = stored["reading"] if stored else READER_VERSION
    if not (config.run or is_import_path(config.model)) and not _is_checkpoint(config.model):
        raise ValueError(f"model {config.model!r} is untrained. Train it with `robustlr train`, and name that run.")
    if not is_import_path(config.model or "") or config.run:
        config.refuse(["classes"], "is for package.module:function; this model has its own. Leave it out.")
    if config.run:
        return _of_run(config, open_run(config.run))
    config.refuse(["public_data"], "is for a run that was trained with --epsilon. Leave it out.")
    if not config.data:
        raise ValueError("compress needs --data: a few hundred inputs like those that the model will get, or more.")
    built = {"architecture": config.model, "reading": reading, "model_seed": config.seed, "label": None}
    if is_import_path(config.model):
        return _of_function(config, built)
    if names_text_model(config.model):
        model = trained_text_model(config.model, config, reading)
        tokens = stored["data"]["preprocessing"]["max_tokens"] if stored else model.max_tokens
        return _of_text(config, dataclasses.replace(model, max_tokens=tokens), built)
    return _of_image_checkpoint(config, built)


def _is_checkpoint(name: str) -> bool:
    try:
        return is_pretrained(name)
    except ValueError:
        raise ValueError(
            f"--model must be a Hugging Face id, a folder, package.module:function or a finished run; got {name!r}."
        ) from None


def _of_text(config: CompressConfig, model: TextModel, built: dict[str, Any]) -> Source:
    dataset, task = load_text(config, model, labels_required=False)
    model = dataclasses.replace(model, max_tokens=(dataset.preprocessing or {})["max_tokens"])
    return Source(config, dataset, task, text_network(model), built, model)


def _of_function(config: CompressConfig, built: dict[str, Any]) -> Source:
    """Its outputs are left as they are, so a regression's are in the target's units."""
    classes = numbered(config.classes) if config.classes and config.classes > 1 else None
    dataset = load_for_model(config, _UNKNOWN | {"classes": classes})
    if not dataset.has_labels and not config.classes:
        raise ValueError("--data has no labels, so say how many outputs the model has, as with --classes 10.")
    task = Classification(dataset.classes) if dataset.classes else Regression(target=dataset.target or "y")
    network = build(model_key(config.seed), config.model, dataset.input_shape, task.outputs)
    return Source(config, dataset, task, network, built)


def _of_image_checkpoint(config: CompressConfig, built: dict[str, Any]) -> Source:
    """Picture files are brought to its own size, and arrays keep theirs."""
    checkpoint = find_checkpoint(config.model, built["reading"])
    classes = image_classes(checkpoint)
    facts: dict[str, Any] = _UNKNOWN | {"bounds": (0, 1), "classes": classes}
    if (
        exists(config.data)
        and as_path(config.data).exists()
        and holds_pictures(config.data, Reading(label=config.label, person_column=config.person_column))
    ):
        size = (config.image_size,) * 2 if config.image_size else checkpoint.size
        facts["preprocessing"] = for_pixels((*size, 3), facts["bounds"])
    dataset, task = load_for_model(config, facts), Classification(classes) if classes else Features()
    network = build(model_key(config.seed), config.model, dataset.input_shape, task.outputs, reading=built["reading"])
    return Source(config, dataset, task, network, built | {"architecture": checkpoint.architecture})


def _of_run(config: CompressConfig, run: FinishedRun) -> Source:
    """Its own data is split as it was in training, so that the test examples stay unseen."""
    description, before = run.description, run.description["config"]
    sources = [before["data"]] if isinstance(before["data"], str) else before["data"]
    protection = check_public(config, RunFolder(config.run or ""), sources)
    if not config.data and (len(sources) > 1 or not exists(sources[0])):
        raise ValueError(f"The data of {config.run!r} was {', '.join(sources)}. Name inputs that are here with --data.")
    config = config.filled({"data": sources[0]})
    split = {name: before[name] for name in ("seed", "validation") if name in before}
    if own := os.path.realpath(config.data) in map(os.path.realpath, sources):
        kept = split | {"person_column": before["person_column"]}
        for name in (name for name in kept if config.is_given(name) and getattr(config, name) != kept[name]):
            raise ValueError(
                f"{flag(name)} would split the data of {config.run!r} anew, and test on what it learnt from."
            )
    reading = {name: before.get(name) for name in (*READING, *TEXT_READING)} if own else {}
    config = config.filled(split | reading | {name: before[name] for name in MODEL_OPTIONS})
    config = config.filled(_threat_of(description, config))
    built = {name: description[name] for name in ("architecture", "reading", "model_seed")}
    built["label"] = before.get("label") or description.get("label")  # A table need not have that column.
    params, extra = densify(run.params), dict[str, Any](protection=protection, folded=_folded_size(run))
    if run.text:
        columns = description["data"]["preprocessing"]["columns"]
        config = config.filled(_columns_at_hand(config, columns, built["label"]))
        source = _of_text(config, dataclasses.replace(run.text, params=params), built)
        recipe = source.dataset.preprocessing or {}
        dataset = dataclasses.replace(source.dataset, preprocessing=recipe | {"columns": recipe["columns"] or columns})
        return source._replace(dataset=dataset, **extra)
    if config.task not in (None, run.task.name):
        raise ValueError(f"--task is {config.task}, but that of {config.run!r} is {run.task.name}. Leave it out.")
    dataset = load_for_model(config, description["data"], built["label"])
    network = dataclasses.replace(run.network, params=params, state=run.state)
    return Source(config, dataset, run.task, network, built)._replace(**extra)


def _threat_of(description: dict[str, Any], config: CompressConfig) -> dict[str, Any]:
    """The attack that a run was made to withstand, so that compressing it does not undo that unasked."""
    before = description["config"]
    defended = description["command"] == "compress" or before.get("adversarial") not in (None, "clean")
    if not (defended and any(before["eps"])):
        return {}
    if config.eps is None and config.is_given("norm") and config.norm != before["norm"]:
        raise ValueError(
            f"{config.run!r} has a radius in the norm {before['norm']}. Give --eps for --norm {config.norm}."
        )
    return {"eps": before["eps"], "norm": before["norm"]}


def _folded_size(run: FinishedRun) -> int | None:
    if not factors_in(run.params):
        return None
    usages = survey(run.network.infer, run.params, (run.state, example_input(run.description["data"])))
    return sum(leaf.size for leaf in jax.tree.leaves(fold(run.params, usages)))


def _columns_at_hand(config: CompressConfig, texts: list[str], label: str | None) -> dict[str, Any]:
    """A text run's own columns, as far as the data has them."""

    def has(name: str) -> bool:
        return exists(config.data) and has_label_column(config.data, Columns(label=name, encoding=config.encoding))

    return {"text": texts if texts and all(map(has, texts)) else None, "label": label if label and has(label) else None}
