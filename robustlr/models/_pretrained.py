"""Reads image checkpoints of timm and transformers, from the Hugging Face hub or a folder."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from robustlr._tree import named_leaves, replace_leaves
from robustlr.models._hub import has_file, read_json, read_weights
from robustlr.models._renaming import vgg_tensors, vit_tensors
from robustlr.models._vgg import VGG
from robustlr.models._vit import Sizes, ViT

_TIMM = {"resnet18": "resnet18", "resnet50": "resnet50", "vgg11": "vgg11-large", "vgg16": "vgg16-large"}
_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_VIT_SIZES = "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "patch_size"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`architecture` is a zoo name, and `epsilon` that of a ViT's normalisation."""

    source: str
    architecture: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    epsilon: float = 1e-6


def find_checkpoint(source: str) -> Checkpoint:
    """Reads only the small configuration files."""
    config = read_json(source, "config.json")
    try:
        architecture = config.get("architecture") or config.get("model_type")
        if architecture == "vit":
            return _transformers_vit(source, config)
        vit = re.fullmatch(r"vit_(tiny|small|base|large)_patch(\d+)_\d+", str(architecture))
        if vit and config.get("global_pool", "token") == "token":
            return _timm(source, f"vit-{vit[1][0]}{vit[2]}", config)
        if architecture in _TIMM:
            return _timm(source, _TIMM[architecture], config)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The config.json of model {source!r} is damaged or not timm's: {error!r}.") from None
    raise ValueError(
        f"model {source!r} has the architecture {architecture!r}; pretrained weights load for timm's "
        f"{', '.join(_TIMM)}, and for plain ViTs of timm or transformers. Try timm/resnet18.a1_in1k."
    )


def load_weights(key: jax.Array, skeleton: nnx.Module, checkpoint: Checkpoint) -> nnx.Module:
    """Fills a module of shapes. The classifier is new unless the checkpoint has as many classes."""
    tensors = read_weights(checkpoint.source)
    if isinstance(skeleton, ViT):
        tensors = vit_tensors(tensors, skeleton.grid)
    elif isinstance(skeleton, VGG):
        tensors = vgg_tensors(tensors)
    graphdef, state = nnx.split(skeleton)
    given = {"normalize/mean": checkpoint.mean, "normalize/std": checkpoint.std, "epsilon": checkpoint.epsilon}

    def value(index: int, path: str, leaf: Any) -> Any:
        *module, attribute = path.split("/")
        if "rngs" in module:  # Dropout's.
            return jax.random.fold_in(key, index) if attribute == "key" else jnp.zeros(leaf.shape, leaf.dtype)
        if path in given:
            return jnp.asarray(given[path], jnp.float32)
        name = ".".join([*module, _TORCH_NAMES.get(attribute, attribute)])
        if (tensor := tensors.pop(name, None)) is not None:
            tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        if tensor is not None and tensor.shape == leaf.shape:
            return jnp.asarray(tensor, jnp.float32)
        if module in (["fc"], ["head"]):
            new = 0.01 * jax.random.normal(key, leaf.shape) if attribute == "kernel" else np.zeros(leaf.shape)
            return jnp.asarray(new, jnp.float32)
        found = "it is missing" if tensor is None else f"got {tensor.shape}"
        raise ValueError(f"model {checkpoint.source!r} needs the tensor {name} with {leaf.shape}; {found}.")

    values = {path: value(index, path, leaf) for index, (path, leaf) in enumerate(named_leaves(state).items())}
    if isinstance(skeleton, ViT) and tensors:
        raise ValueError(f"model {checkpoint.source!r} is no plain ViT: it also has {min(tensors)}.")
    return nnx.merge(graphdef, replace_leaves(state, values))


def _timm(source: str, architecture: str, config: dict[str, Any]) -> Checkpoint:
    preprocessing = config["pretrained_cfg"]
    return Checkpoint(source, architecture, tuple(preprocessing["mean"]), tuple(preprocessing["std"]))


def _transformers_vit(source: str, config: dict[str, Any]) -> Checkpoint:
    if (activation := config.get("hidden_act", "gelu")) != "gelu":
        raise ValueError(f"model {source!r} has the hidden_act {activation!r}; a ViT loads only with 'gelu'.")
    file = "preprocessor_config.json"
    preprocessing = read_json(source, file) if has_file(source, file) else {}
    mean, std = (tuple(preprocessing.get(name, [0.5] * 3)) for name in ("image_mean", "image_std"))
    if not preprocessing.get("do_normalize", True):
        mean, std = (0.0,) * 3, (1.0,) * 3
    sizes = Sizes(*(config[name] for name in _VIT_SIZES))
    return Checkpoint(source, sizes.name, mean, std, config.get("layer_norm_eps", 1e-12))
