"""Writes a text model's adapters as a folder that PEFT loads."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from robustlr._tree import PyTree, named_leaves
from robustlr.models._gpt2 import whole_module
from robustlr.models._text import TextModel
from robustlr.models._transformer import PREFIXES, module_name, tensor_name
from robustlr.runtime import as_path, in_bucket, is_taken, upload
from robustlr.weights import DoRA, LoRA, base_matrix, densify, is_structured

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
OWN_CONFIG, OWN_HEAD = "robustlr.json", "head.safetensors"
WRAPPER = "base_model.model."
TASKS = {"stock": "SEQ_CLS", "language-model": "CAUSAL_LM", "mean": "FEATURE_EXTRACTION", "none": "FEATURE_EXTRACTION"}


class _Change(NamedTuple):
    B: np.ndarray
    A: np.ndarray
    scale: float
    magnitude: np.ndarray | None


def save_adapter(folder: str | os.PathLike[str], model: TextModel, params: PyTree, *, dropout: float = 0.0) -> None:
    """Writes how `params` differ from the pretrained model, as a PEFT adapter. The folder appears whole or not at all.

    The stock head is part of the adapter, for transformers' `AutoModelForSequenceClassification`. With the head
    `"mean"` the adapter is for `AutoModel`, and head.safetensors holds that layer's `weight` and `bias`. Where a base
    has changed, as under PiSSA or FLoRA, the whole difference is factorised at the rank that it has.

    Args:
        folder: It must not exist.
        model: As `load_text_model` or `load_adapter` gave it.
        params: Its parameters, after `robustlr.adapt` and any training.
        dropout: Recorded for further training in PEFT.

    Raises:
        ValueError: If a kernel is factorised, or has changed without an adapter.
    """
    originals = _pretrained(model)
    for path, leaf in named_leaves(params, is_structured).items():
        if path in originals and not path.startswith("head/"):
            _check_is_adapted_or_unchanged(path, leaf, originals[path])
    save_difference(folder, model, params, dropout=dropout)


def save_difference(folder: str | os.PathLike[str], model: TextModel, params: PyTree, *, dropout: float = 0.0) -> None:
    """`save_adapter` for any change to the kernels. One of full rank takes more room than the kernel itself."""
    folder, family = as_path(folder), model.parse_architecture.family
    if is_taken(folder):
        raise ValueError(f"folder must be new, but {str(folder)!r} exists. Choose another, or remove it.")
    leaves, originals = named_leaves(params, is_structured), _pretrained(model)
    if leaves.keys() != originals.keys():
        raise ValueError("params must be all of this model's parameters. Join trained ones with robustlr.combine.")
    head = {path: densify(leaves.pop(path)) for path in originals if path.startswith("head/")}
    head = {path: np.asarray(leaf).T for path, leaf in head.items()}
    prefix = "" if TASKS[model.head] == "FEATURE_EXTRACTION" else PREFIXES[family]
    changed = {path: change for path, leaf in leaves.items() if (change := _change(path, leaf, originals[path]))}
    if not changed or len({change.magnitude is None for change in changed.values()}) > 1:
        raise ValueError("params must have adapters, all LoRA or all DoRA. Add them with robustlr.adapt.")
    modules: dict[str, dict[int, str]] = {}
    for path in filter(lambda path: path.endswith("/kernel"), leaves):
        name, part, _ = whole_module(module_name(family, path, prefix))
        modules.setdefault(name, {})[part] = path
    changes = {
        name: _side_by_side([(changed.get(paths[part]), originals[paths[part]]) for part in sorted(paths)])
        for name, paths in modules.items()
        if changed.keys() & paths.values()
    }

    rank, first = max(len(change.A) for change in changes.values()), next(iter(changes.values()))
    tensors = {}
    for name, (B, A, scale, magnitude) in changes.items():
        tensors[f"{name}.lora_A.weight"] = np.pad(A, [(0, rank - len(A)), (0, 0)])
        tensors[f"{name}.lora_B.weight"] = np.pad(B, [(0, 0), (0, rank - len(A))]) * (scale / first.scale)
        tensors |= {} if magnitude is None else {f"{name}.lora_magnitude_vector": magnitude}
    stock = {tensor_name(family, path, prefix): tensor for path, tensor in head.items() if model.head == "stock"}
    alpha = first.scale * rank
    config = {
        "peft_type": "LORA",
        "task_type": TASKS[model.head],
        "base_model_name_or_path": os.path.abspath(model.source) if os.path.isdir(model.source) else model.source,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": dropout,
        "use_dora": first.magnitude is not None,
        "target_modules": sorted(changes),
        "modules_to_save": sorted({name.split(".")[0] for name in stock}) or None,
        "bias": "none",
        "fan_in_fan_out": family == "gpt2",
    }
    files: dict[str, dict[str, Any]] = {
        CONFIG: config,
        WEIGHTS: {WRAPPER + name: tensor for name, tensor in (tensors | stock).items()},
        OWN_CONFIG: {
            "format_version": model._reading,
            "head": model.head,
            "classes": model.classes,
            "max_tokens": model.max_tokens,
        },
    }
    if model.head == "mean":
        files[OWN_HEAD] = {"weight": head["head/output/kernel"], "bias": head["head/output/bias"]}
    _write(folder, files)


def _pretrained(model: TextModel) -> dict[str, Any]:
    """The checkpoint's arrays, to which a reader will add the adapter, whatever `model.params` have become."""
    if model._pretrained is None:
        raise ValueError(
            "This model is a run's own, so there is no checkpoint that an adapter could be added to. Adapt one from "
            "load_text_model, or store the whole params with Orbax or flax.serialization."
        )
    return named_leaves(model._pretrained)


def _check_is_adapted_or_unchanged(path: str, leaf: Any, original: Any) -> None:
    factorised = is_structured(leaf.base if isinstance(leaf, LoRA) else leaf)
    if factorised or not (isinstance(leaf, LoRA) or _is_unchanged(leaf, original)):
        raise ValueError(
            f"params are no adapter: {path!r} {'is factorised' if factorised else 'has changed without one'}. Add LoRA "
            "or DoRA weights to the pretrained model with robustlr.adapt and train only those, or store the whole "
            "params with Orbax or flax.serialization."
        )


def _is_unchanged(leaf: Any, original: Any) -> bool:
    return not is_structured(leaf) and (leaf is original or np.array_equal(leaf, original))


def _change(path: str, leaf: Any, original: Any) -> _Change | None:
    if _is_unchanged(leaf, original):
        return None
    if not path.endswith("/kernel"):
        raise ValueError(f"{path!r} is adapted or has changed, but the file holds only linear layers and the head.")
    magnitude = np.asarray(leaf.magnitude) if isinstance(leaf, DoRA) else None
    if not isinstance(leaf, LoRA):
        return _difference(np.asarray(densify(leaf), float).T, original, magnitude)
    B, A = np.asarray(leaf.B), np.asarray(leaf.A)
    if _is_unchanged(leaf.base, original):
        return _Change(B, A, float(leaf.scale), magnitude)
    return _difference(np.asarray(base_matrix(leaf), float) + leaf.scale * B.astype(float) @ A, original, magnitude)


def _side_by_side(parts: list[tuple[_Change | None, Any]]) -> _Change:
    """One change for kernels that PEFT sees as one, from each one's change, if any, and its pretrained value.

    The As are stacked, equal ones only once, and each B reads its own.
    """
    changes = [change for change, _ in parts if change]
    if len(parts) == 1:
        return changes[0]
    stack, scale = {change.A.tobytes(): change.A for change in changes}, changes[0].scale
    rows, magnitudes = [], []
    for change, original in parts:
        kernel = np.asarray(original)
        blocks = {name: np.zeros((kernel.shape[1], len(A))) for name, A in stack.items()}
        if change:
            blocks[change.A.tobytes()] = change.B * (change.scale / scale)
        rows.append(np.hstack(list(blocks.values())))
        # Under DoRA, a kernel stays as it is if its magnitudes are its own norms.
        magnitudes.append(
            np.linalg.norm(kernel, axis=0) if not change or change.magnitude is None else change.magnitude
        )
    magnitude = None if changes[0].magnitude is None else np.concatenate(magnitudes)
    return _Change(np.vstack(rows), np.vstack(list(stack.values())), scale, magnitude)


def _difference(matrix: np.ndarray, original: Any, magnitude: np.ndarray | None) -> _Change:
    """Keeps every direction that stands above the rounding of the float32 kernel."""
    left, values, right_t = np.linalg.svd(matrix - np.asarray(original, float).T, full_matrices=False)
    rank = max(np.count_nonzero(values > np.finfo(np.float32).eps * np.linalg.norm(matrix)), 1)
    return _Change(left[:, :rank] * values[:rank], right_t[:rank], 1.0, magnitude)


def _write(folder: Path, files: dict[str, dict[str, Any]]) -> None:
    if beside := None if in_bucket(folder) else folder.parent:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=beside) as scratch:
        (partial := Path(scratch, "adapter")).mkdir()
        for name, content in files.items():
            if name.endswith(".json"):
                (partial / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
            else:
                arrays = {key: np.ascontiguousarray(array, np.float32) for key, array in content.items()}
                (partial / name).write_bytes(safetensors.numpy.save(arrays, {"format": "pt"}))
        if beside:
            partial.rename(folder)
        else:
            upload(partial, folder)
