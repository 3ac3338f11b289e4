"""Reads timm's checkpoints, from the Hugging Face hub or a folder."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from robustlr._tree import named_leaves, replace_leaves
from robustlr.models._hub import read_json, read_weights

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
    config = read_json(source, "config.json")
    try:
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
    tensors = read_weights(checkpoint.source)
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
