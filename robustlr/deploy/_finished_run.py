"""Opens a finished run of any command, or its export."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from robustlr._tree import PyTree
from robustlr.models import (
    Network,
    TextModel,
    build,
    load_adapter,
    model_key,
    pretrained_input_shape,
    text_model_from_files,
    text_network,
)
from robustlr.options import MODEL_OPTIONS, SolverOptions
from robustlr.store import RunFolder, checkpoints, export_file, read_text_files
from robustlr.tasks import NextToken, Task, task_of, text_facts
from robustlr.weights import densify, initialize


class FinishedRun(NamedTuple):
    """A run's model, as it was stored.

    Attributes:
        description: Its run.json. Whatever the command, `data` has the keys that `train` writes.
        network: Its functions. The `params` there are dense, and tell only their shapes.
        params, state: The stored ones.
        text: For text, the model with its tokenizer and with `params`.
    """

    description: dict[str, Any]
    network: Network
    params: PyTree
    state: PyTree
    text: TextModel | None = None

    @property
    def task(self) -> Task:
        return task_of(self.description["data"])


def open_run(run: str | os.PathLike[str], solver: dict[str, Any] | None = None) -> FinishedRun:
    """Nothing is downloaded, but for the pretrained model into which a federated text run's adapter is merged."""
    folder = RunFolder(run)
    description, adapter = folder.read_json("run.json"), folder.path / "adapter"
    if description is None or not (folder.model.exists() or adapter.exists()):
        raise ValueError(f"{str(run)!r} is not a finished run. Run the command that made it to the end.")
    description["config"] = dict.fromkeys(MODEL_OPTIONS) | description["config"]  # `federate` has only the first.
    if not folder.model.exists():
        return _merged(description, load_adapter(adapter))
    checkpoint, facts = checkpoints.read(folder.model), description["data"]
    text = text_model_of(description, read_text_files(folder)) if task_of(facts).reads_text else None
    network = text_network(text) if text else network_of(description, solver)
    params, state = stored_model(checkpoint, network, facts)
    return FinishedRun(description, network, params, state, text and dataclasses.replace(text, params=params))


def open_export(file: Path, solver: dict[str, Any] | None = None) -> FinishedRun:
    """The model in a run's model.safetensors. Its `description` is the export's model.json."""
    card, arrays = export_file.read(file)
    if "layouts" in card:
        raise ValueError(f"{str(file)!r} holds the parameters of your own model. Read it with training.load_params.")
    text = None
    if "text_files" in card:
        paths = [file.with_name(name) for name in card["text_files"]]
        if missing := [path for path in paths if not path.is_file()]:
            raise ValueError(f"{str(missing[0])!r} is missing. A text model needs all the small files of its export.")
        text = text_model_of(card, {path.name: path.read_bytes() for path in paths})
    network = text_network(text) if text else network_of(card, solver)
    params, state = export_file.fill(network, example_input(card["data"]), arrays)
    return FinishedRun(card, network, params, state, text and dataclasses.replace(text, params=params))


def stored_model(checkpoint: checkpoints.Checkpoint, network: Network, facts: dict[str, Any]) -> tuple[PyTree, PyTree]:
    """A checkpoint's parameters and state, with whichever kernels it has factorised."""

    def template() -> PyTree:
        model = jax.random.key(0), network.infer, network.params, network.state, example_input(facts)
        return initialize(*model, rank=lambda _: 1, where=lambda layer: f"params/{layer.path}" in checkpoint.layouts)

    like = jax.eval_shape(template) if checkpoint.layouts else network.params
    stored = checkpoints.fill({"params": like, "state": network.state}, checkpoint)
    return stored["params"], stored["state"]


def example_input(facts: dict[str, Any]) -> jax.ShapeDtypeStruct:
    """A batch of one, from the `data` of a description."""
    return jax.ShapeDtypeStruct((1, *facts["input_shape"]), "int32" if task_of(facts).reads_text else "float32")


def text_model_of(description: dict[str, Any], files: Mapping[str, bytes]) -> TextModel:
    """The text model of a description and of its `TextModel.files`, with only the shapes of its parameters."""
    facts = description["data"]
    return text_model_from_files(
        files,
        head=facts["preprocessing"]["head"],
        classes=facts["classes"],
        max_tokens=facts["preprocessing"]["max_tokens"],
        reading=description["reading"],
        source=description["architecture"],
    )


def network_of(description: dict[str, Any], solver: dict[str, Any] | None) -> Network:
    """The network of a description that is not of text, with random weights."""
    name, config, facts = description["architecture"], description["config"], description["data"]
    shape = tuple(facts["input_shape"])
    shape = shape if name == config["model"] else pretrained_input_shape(name, shape)
    if solver is None:
        solver = SolverOptions.among(config).solver_arguments()
    key, task = model_key(description["model_seed"]), task_of(facts)
    return build(key, name, shape, task.outputs, solver=solver, width=config["width"]).followed_by(task.last_layer)


def _merged(description: dict[str, Any], adapted: TextModel) -> FinishedRun:
    """A decoder that learnt multiple choice is a language model."""
    tokens = min(adapted.max_tokens, adapted.parse_architecture.most_tokens)
    text, facts = dataclasses.replace(adapted, params=densify(adapted.params), max_tokens=tokens), description["data"]
    facts |= {"input_shape": [tokens], "bounds": None, "preprocessing": text_facts(text, facts["columns"])}
    facts |= {"task": NextToken.name} if text.head == NextToken.name else {}
    return FinishedRun(description, text_network(text), text.params, {}, text)
