"""Reads timm's checkpoints, from the Hugging Face hub or a folder."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from robustlr._tree import named_leaves, replace_leaves

ARCHITECTURES = ("resnet18", "resnet50")
_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    source: str
    architecture: str
    mean: tuple[float, ...]
    std: tuple[float, ...]


def find_checkpoint(source: str) -> Checkpoint:
    """Reads only the small configuration file."""
    path = _fetch(source, "config.json")
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
        architecture = config.get("architecture") or config.get("model_type")
        if architecture in ARCHITECTURES:
            preprocessing = config["pretrained_cfg"]
            return Checkpoint(source, architecture, tuple(preprocessing["mean"]), tuple(preprocessing["std"]))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The config.json of model {source!r} is damaged or not timm's: {error!r}.") from None
    raise ValueError(
        f"model {source!r} has the architecture {architecture!r}; pretrained weights load for timm's "
        f"{' and '.join(ARCHITECTURES)}. Try timm/resnet18.a1_in1k."
    )


def load_weights(key: jax.Array, skeleton: nnx.Module, checkpoint: Checkpoint) -> nnx.Module:
    """Fills a module of shapes. The classifier is new unless the checkpoint has as many classes."""
    try:
        tensors = safetensors.numpy.load_file(_fetch(checkpoint.source, "model.safetensors"))
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(
            f"The weights of model {checkpoint.source!r} are damaged: {error}. Fetch them again."
        ) from None
    graphdef, state = nnx.split(skeleton)
    values: dict[str, Any] = {"normalize/mean": checkpoint.mean, "normalize/std": checkpoint.std}
    for path, leaf in named_leaves(state).items():
        if path in values:
            continue
        *module, attribute = path.split("/")
        name = ".".join([*module, _TORCH_NAMES.get(attribute, attribute)])
        tensor = tensors.get(name)
        if tensor is not None:
            tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        if tensor is not None and tensor.shape == leaf.shape:
            values[path] = tensor
        elif module == ["fc"]:
            values[path] = 0.01 * jax.random.normal(key, leaf.shape) if attribute == "kernel" else np.zeros(leaf.shape)
        else:
            found = "it is missing" if tensor is None else f"got {tensor.shape}"
            raise ValueError(f"model {checkpoint.source!r} needs the tensor {name} with {leaf.shape}; {found}.")
    return nnx.merge(graphdef, replace_leaves(state, {p: jnp.asarray(v, jnp.float32) for p, v in values.items()}))


def _fetch(source: str, filename: str) -> Path:
    if Path(source).is_dir():
        if not (path := Path(source, filename)).is_file():
            raise ValueError(f"The model folder {source!r} must hold config.json and model.safetensors; no {filename}.")
        return path
    try:
        return Path(huggingface_hub.hf_hub_download(source, filename))
    except Exception as error:  # The hub's client raises its own errors, and those of its HTTP library.
        raise ValueError(
            f"model {source!r} is not a folder, and its {filename} could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the id and the connection."
        ) from None
