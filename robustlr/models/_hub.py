"""A model's files, from the Hugging Face hub or a folder."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
import safetensors.numpy

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def fetch(source: str, filename: str) -> Path:
    if Path(source).is_dir():
        if not (path := Path(source, filename)).is_file():
            raise ValueError(f"The model folder {source!r} has no {filename}. Save the model there with safetensors.")
        return path
    try:
        return Path(huggingface_hub.hf_hub_download(source, filename))
    except Exception as error:  # The hub's client raises its own errors, and those of its HTTP library.
        raise ValueError(
            f"model {source!r} is not a folder, and its {filename} could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the id and the connection."
        ) from None


def has_file(source: str, filename: str) -> bool:
    try:
        return fetch(source, filename).is_file()
    except ValueError:
        return False


def read_json(source: str, filename: str) -> dict[str, Any]:
    path = fetch(source, filename)
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"The {filename} of model {source!r} is damaged: {error}.") from None


def read_tensors(source: str, filename: str) -> dict[str, np.ndarray]:
    path = fetch(source, filename)
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(f"The weights of model {source!r} are damaged: {error}. Fetch them again.") from None


def read_weights(source: str) -> dict[str, np.ndarray]:
    """All tensors of a checkpoint, which may be in several files."""
    sharded = not has_file(source, _WEIGHTS) and has_file(source, _INDEX)
    files = set(read_json(source, _INDEX).get("weight_map", {}).values()) if sharded else {_WEIGHTS}
    return {name: tensor for file in sorted(files) for name, tensor in read_tensors(source, file).items()}
