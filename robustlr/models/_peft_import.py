"""Reads a PEFT adapter onto its text model."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.data import numbered
from robustlr.models._gpt2 import whole_module
from robustlr.models._heads import names_in, own_classes
from robustlr.models._hub import has_file, optional_json, read_json, read_tensors
from robustlr.models._peft_config import AdapterConfig
from robustlr.models._peft_export import OWN_CONFIG, OWN_HEAD, WEIGHTS, WRAPPER
from robustlr.models._settings import READER_VERSION, file_of, well_formed
from robustlr.models._text import TextModel, classes_of, read_text_model
from robustlr.models._text_weights import Tensors, backbone_prefix
from robustlr.models._transformer import PREFIXES, module_name, tensor_name
from robustlr.runtime import as_path, in_bucket, local_copy
from robustlr.weights import DoRA, LoRA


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
    config, own = AdapterConfig(adapter), _own_config(adapter)
    if (
        not isinstance(source := source or config.settings.get("base_model_name_or_path"), str | os.PathLike)
        or not source
    ):
        raise ValueError(f"The adapter {adapter!r} does not name its model. Pass source.")
    source = os.fspath(source)
    tensors = {name.removeprefix(WRAPPER): tensor for name, tensor in read_tensors(adapter, WEIGHTS).items()}
    with well_formed(config.where):
        head = own.get("head") or config.head(bare=not any(n.startswith(tuple(PREFIXES.values())) for n in tensors))
    classes = own.get("classes") or (_saved_classes(adapter, source, tensors) if head == "stock" else None)
    model = read_text_model(
        jax.random.key(0),
        source,
        head=head,
        classes=classes,
        max_tokens=own.get("max_tokens"),
        reading=own.get("format_version", READER_VERSION),
        adapter=adapter,
    )
    if head == "mean":
        layer = tensor_name(model.parse_architecture.family, "head/output/kernel", "").removesuffix("weight")
        tensors |= {layer + name: tensor for name, tensor in read_tensors(adapter, OWN_HEAD).items()}
    with well_formed(config.where):
        return dataclasses.replace(model, params=_adapted(adapter, model, config, tensors, own_head=bool(classes)))


def _own_config(adapter: str) -> dict[str, Any]:
    """Its format version is the reading of the base model on which the adapter was trained."""
    if not has_file(adapter, OWN_CONFIG):
        return {}
    own = read_json(adapter, OWN_CONFIG)
    if own.get("format_version") not in range(1, READER_VERSION + 1):
        raise ValueError(
            f"{adapter!r} has format version {own.get('format_version')!r:.20}; this release reads up to "
            f"{READER_VERSION}. Upgrade robustlr."
        )
    if not isinstance(names := own.get("classes", []), list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"The {OWN_CONFIG} of {adapter!r} is damaged: its classes must be a list of names.")
    return own


def _saved_classes(adapter: str, source: str, tensors: Tensors) -> Sequence[str] | None:
    """The classes of the classifier that PEFT saved, or None if the adapter relies on the base model's."""
    outputs = [
        t.shape[0] for n, t in tensors.items() if t.ndim and re.fullmatch(r"(classifier(.out_proj)?|score).weight", n)
    ]
    if not outputs:
        if classes_of(source):
            return None
        raise ValueError(
            f"Neither the adapter {adapter!r} nor its model {source!r} has a trained classifier. Save the adapter with "
            "task_type SEQ_CLS."
        )
    with well_formed(file_of(adapter, "config.json")):
        if names := names_in(optional_json(adapter, "config.json")):
            return own_classes(adapter, names, outputs[0])
    with well_formed(file_of(source, "config.json")):
        names = names_in(read_json(source, "config.json"))
    return names if len(names) == outputs[0] else numbered(outputs[0])


def _adapted(adapter: str, model: TextModel, config: AdapterConfig, tensors: Tensors, *, own_head: bool) -> PyTree:
    def take(name: str, shape: tuple[int, ...]) -> jax.Array:
        if name not in tensors or tensors[name].shape != shape:
            found = f"got {tensors[name].shape}" if name in tensors else "it is missing"
            raise ValueError(f"The adapter {adapter!r} needs the tensor {name} with {shape}; {found}.")
        taken.add(name)
        return jnp.asarray(np.asarray(tensors[name], np.float32))

    family = model.parse_architecture.family
    prefix = backbone_prefix(family, tensors)
    values: dict[str, Any] = {}
    taken: set[str] = set()
    for path, leaf in named_leaves(model.params).items():
        name, part, parts = whole_module(module_name(family, path, prefix))
        if path.startswith("head/") and own_head:
            values[path] = take(tensor_name(family, path, prefix), leaf.shape[::-1]).T
        elif path.endswith("/kernel") and config.targets(name):
            rank, scale = config.rank(name), config.scale(name)
            A = take(f"{name}.lora_A.weight", (rank, len(leaf)))
            B = jnp.split(take(f"{name}.lora_B.weight", (parts * leaf.shape[1], rank)), parts)[part]
            values[path] = LoRA(leaf, A, B, scale=scale)
            if config.settings.get("use_dora"):
                magnitudes = take(f"{name}.lora_magnitude_vector", (parts * leaf.shape[1],))
                values[path] = DoRA(leaf, A, B, jnp.split(magnitudes, parts)[part], scale=scale)
    # A model without a head has a pooler in transformers, which its states do not pass through.
    if left := [name for name in tensors.keys() - taken if not (model.head == "none" and name.startswith("pooler."))]:
        raise ValueError(f"The adapter {adapter!r} has the tensor {min(left)}, which has no place in {model.source!r}.")
    return replace_leaves(model.params, values)
