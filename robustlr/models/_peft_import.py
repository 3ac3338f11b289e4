"""Reads a PEFT adapter onto its text model."""

import dataclasses
import math
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._tree import named_leaves, replace_leaves
from robustlr.data._bucket import in_bucket
from robustlr.data._paths import as_path, local_copy
from robustlr.models._hub import has_file, read_json, read_tensors
from robustlr.models._peft_export import CONFIG, FORMAT_VERSION, OWN_CONFIG, OWN_HEAD, WEIGHTS, WRAPPER
from robustlr.models._text import TextModel, load_text_model
from robustlr.models._transformer import PREFIXES, module_name, tensor_name
from robustlr.weights._adapters import DoRA, LoRA

_HEADS = {"SEQ_CLS": "stock", "CAUSAL_LM": "language-model", "FEATURE_EXTRACTION": "none", None: "none"}
_HONOURED = [
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "use_dora",
    "target_modules",
    "modules_to_save",
]
_HARMLESS = [
    "base_model_name_or_path",
    "lora_dropout",
    "inference_mode",
    "auto_mapping",
    "peft_version",
    "megatron_core",
    "qalora_group_size",
]
# Other starts change the base model.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": tuple(_HEADS),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "orthogonal"),
}


def load_adapter(adapter: str | os.PathLike[str], *, source: str | os.PathLike[str] | None = None) -> TextModel:
    """The text model with a LoRA or DoRA adapter that `save_adapter` or PEFT wrote. Nothing is unpickled.

    Args:
        adapter: Its folder or Hugging Face id.
        source: The pretrained model, if it is not where the adapter says.

    Raises:
        ValueError: For a setting that we do not compute, or a tensor that is missing or has no place.
    """
    if in_bucket(adapter):
        with local_copy(as_path(adapter)) as copy:
            if not copy.is_dir():
                raise ValueError(f"The adapter {str(adapter)!r} is missing, or still being written.")
            return load_adapter(copy, source=source)
    adapter = os.path.expanduser(adapter)
    config, own = _checked(adapter, read_json(adapter, CONFIG)), {}
    if has_file(adapter, OWN_CONFIG):
        own = read_json(adapter, OWN_CONFIG)
        if own.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"{adapter!r} has format version {own.get('format_version')}; this release reads {FORMAT_VERSION}. "
                "Upgrade robustlr."
            )
    if not (source := source or config.get("base_model_name_or_path")):
        raise ValueError(f"The adapter {adapter!r} does not name its model. Pass source.")
    tensors = {name.removeprefix(WRAPPER): tensor for name, tensor in read_tensors(adapter, WEIGHTS).items()}
    head = own.get("head") or _HEADS[config.get("task_type")]
    outputs = [len(t) for name, t in tensors.items() if re.fullmatch(r"(classifier(.out_proj)?|score).weight", name)]
    model = load_text_model(jax.random.key(0), source, head=head, classes=own.get("classes") or max(outputs, default=2))
    model = dataclasses.replace(model, max_tokens=own.get("max_tokens", model.max_tokens))
    family = model._architecture.family
    prefix = PREFIXES[family] if any(name.startswith(PREFIXES[family]) for name in tensors) else ""
    if head == "mean":
        layer = tensor_name(family, "head/output/kernel", prefix).removesuffix("weight")
        tensors |= {layer + name: tensor for name, tensor in read_tensors(adapter, OWN_HEAD).items()}

    def take(name: str, shape: tuple[int, ...]) -> jax.Array:
        if name not in tensors or tensors[name].shape != shape:
            found = f"got {tensors[name].shape}" if name in tensors else "it is missing"
            raise ValueError(f"The adapter {adapter!r} needs the tensor {name} with {shape}; {found}.")
        return jnp.asarray(np.asarray(tensors.pop(name), np.float32))

    values: dict[str, Any] = {}
    for path, leaf in named_leaves(model.params).items():
        name = module_name(family, path, prefix)
        if path.startswith("head/"):
            values[path] = take(tensor_name(family, path, prefix), leaf.shape[::-1]).T
        elif path.endswith("/kernel") and _targets(config["target_modules"], name):
            rank, alpha = (_setting(config, *keys, name) for keys in (("r", "rank"), ("lora_alpha", "alpha")))
            A, B = (
                take(f"{name}.lora_A.weight", (rank, len(leaf))),
                take(f"{name}.lora_B.weight", (leaf.shape[1], rank)),
            )
            scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
            values[path] = LoRA(leaf, A, B, scale=scale)
            if config.get("use_dora"):
                values[path] = DoRA(leaf, A, B, take(f"{name}.lora_magnitude_vector", leaf.shape[1:]), scale=scale)
    if tensors:
        raise ValueError(f"The adapter {adapter!r} has the tensor {min(tensors)}, which has no place in {source!r}.")
    return dataclasses.replace(model, params=replace_leaves(model.params, values))


def _checked(adapter: str, config: dict[str, Any]) -> dict[str, Any]:
    for name, value in config.items():
        if value not in _CHOICES[name] if name in _CHOICES else value and name not in _HONOURED + _HARMLESS:
            raise ValueError(f"The adapter {adapter!r} has {name} = {value!r}, which is not supported.")
    if missing := [name for name in ("peft_type", "r", "lora_alpha", "target_modules") if not config.get(name)]:
        raise ValueError(f"The {CONFIG} of {adapter!r} lacks {missing[0]}.")
    return config


def _targets(modules: str | list[str], name: str) -> bool:
    """PEFT's rule: a string is a regular expression for the whole name, and a list holds its endings."""
    if isinstance(modules, str):
        return re.fullmatch(modules, name) is not None
    return any(name == ending or name.endswith(f".{ending}") for ending in modules)


def _setting(config: dict[str, Any], key: str, kind: str, name: str) -> Any:
    patterns = config.get(f"{kind}_pattern") or {}
    return next((value for ending, value in patterns.items() if re.fullmatch(rf"(.*\.)?({ending})", name)), config[key])
