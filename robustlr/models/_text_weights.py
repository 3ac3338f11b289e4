"""Gives every tensor of a text checkpoint its place, or refuses it."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.models._attention import Architecture
from robustlr.models._heads import Names, Rows, names_in, own_classes, with_rows
from robustlr.models._settings import file_of, is_listed, well_formed, words
from robustlr.models._transformer import PREFIXES, tensor_name

Tensors = dict[str, np.ndarray]

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_HEAD_DEVIATION = 0.02
_UNEMBEDDING = "lm_head.weight"
# Buffers that follow from the sizes, and the heads other than the one that was asked for.
_SPARE = words("""
    *embeddings.position_ids *embeddings.token_type_ids *rotary_emb.inv_freq *.attn.bias *.attn.masked_bias
    *pooler.dense.* cls.* lm_head.* classifier.* score.* qa_outputs.* pre_classifier.* multiple_choice_head.*
    vocab_transform.* vocab_layer_norm.* vocab_projector.*
""")


def trained_classes(source: str, config: dict[str, Any], family: str, shapes: Mapping[str, tuple[int, ...]]) -> Names:
    """Those of the checkpoint's classifier of whole texts; none if it has no such head."""
    shape = shapes.get(tensor_name(family, "head/output/kernel", ""))
    with well_formed(file_of(source, "config.json")):
        if not shape or any(kind.endswith("ForTokenClassification") for kind in config.get("architectures") or ()):
            return ()
        return own_classes(source, names_in(config), shape[0])


def has_classifier(names: Collection[str]) -> bool:
    return any(name.startswith(("classifier.", "score.")) for name in names)


def backbone_prefix(family: str, names: Collection[str]) -> str:
    return PREFIXES[family] if any(name.startswith(PREFIXES[family]) for name in names) else ""


def settle_tying(a: Architecture, tensors: Tensors) -> Architecture:
    """As in transformers, tied embeddings may be stored under either name, and two that differ are not tied."""
    if not (a.tied and a.is_decoder and _UNEMBEDDING in tensors):
        return a
    words = tensor_name(a.family, "backbone/words/embedding", backbone_prefix(a.family, tensors))
    tensors.setdefault(words, tensors[_UNEMBEDDING])
    return dataclasses.replace(a, tied=np.array_equal(tensors[words], tensors[_UNEMBEDDING]))


def check_last_layer(source: str, a: Architecture, tensors: Tensors) -> None:
    """Spares the wait for the shapes of many layers that the file does not have."""
    name = tensor_name(a.family, f"backbone/layers/{a.depth - 1}/query/kernel", backbone_prefix(a.family, tensors))
    if name not in tensors:
        raise ValueError(f"model {source!r} needs the tensor {name}; it is missing.")


def fill(
    key: jax.Array, source: str, family: str, shapes: PyTree, tensors: Tensors, head: str, rows: Rows | None
) -> PyTree:
    """Moves `tensors` into `shapes`. `rows` are those to keep of a trained stock head, or None if there is none."""
    for old, new in _OLD_NAMES.items():
        for name in [name for name in tensors if old in name]:
            tensors[name.replace(old, new)] = tensors.pop(name)
    prefix, values = backbone_prefix(family, tensors), {}
    for index, (path, leaf) in enumerate(named_leaves(shapes).items()):
        name, fresh = tensor_name(family, path, prefix), None
        if path.startswith("head/"):
            deviation = _HEAD_DEVIATION if head == "stock" and path.endswith("/kernel") else 0.0
            fresh = deviation * jax.random.normal(jax.random.fold_in(key, index), leaf.shape, jnp.float32)
            if rows is None:
                values[path] = fresh
                continue
        tensor = tensors.pop(name, None)
        tensor = tensor.T if tensor is not None and path.endswith("/kernel") else tensor
        if tensor is not None and rows and path.startswith("head/output/") and _has_rows(tensor, leaf.shape, rows):
            tensor = with_rows(fresh, tensor, rows)
        if tensor is None or tensor.shape != leaf.shape:
            found = "it is missing" if tensor is None else f"got {tensor.shape}"
            remedy = " Use the head 'mean'." if path.startswith(("pooler", "head")) else ""
            raise ValueError(f"model {source!r} needs the tensor {name} with {leaf.shape}; {found}.{remedy}")
        values[path] = jnp.asarray(tensor, jnp.float32)
    return replace_leaves(shapes, values)


def check_nothing_left(source: str, tensors: Tensors, head: str, tied: bool) -> None:
    left = [name for name in tensors if not is_listed(name, _SPARE)]
    used = {"language-model": ("lm_head.",), "stock": ("score.bias",)}.get(head, ())
    left += [name for name in tensors if name.startswith(used) and not (tied and name == _UNEMBEDDING)]
    if left:
        raise ValueError(
            f"model {source!r} has the tensor {min(left)}, for which its config.json has no place. Correct the "
            "config.json, or use another checkpoint."
        )


def _has_rows(tensor: np.ndarray, shape: tuple[int, ...], rows: Rows) -> bool:
    return (
        tensor.ndim == len(shape) and tensor.shape[:-1] == shape[:-1] and max(r or 0 for r in rows) < tensor.shape[-1]
    )
