"""A finished run's model, with the inputs and the description that its exported files have."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from robustlr._tree import PyTree
from robustlr.data import unpack
from robustlr.deploy._finished_run import FinishedRun, example_input
from robustlr.deploy._formats import Program
from robustlr.deploy._tracing import BATCH
from robustlr.models import TextModel
from robustlr.options import MODEL_OPTIONS
from robustlr.store import digest, export_file
from robustlr.weights import fold, survey

_DATA_FACTS = "input_shape", "bounds", "preprocessing", "task", "classes", "target"
_TOKENS = {"input_ids": "ids", "attention_mask": "mask", "token_type_ids": "types"}  # Transformers' names, and ours.
_EXAMPLE_TOKENS = 24


def program_of(run: FinishedRun) -> Program:
    description, network, params, state, text = run
    example = example_input(description["data"])
    folded = fold(params, survey(network.infer, params, (state, example)))
    if text is None:
        examples = {"x": np.random.default_rng(0).random((3, *example.shape[1:]), np.float32)}
        apply_fn, free = network.infer, {0: BATCH}
    else:
        examples = _example_tokens(text)
        apply_fn, free = functools.partial(_on_tokens, text), {0: BATCH, 1: "length"}
    card = {
        "format_version": export_file.FORMAT_VERSION,
        "architecture": description["architecture"],
        "model_seed": description["model_seed"],
        "config": {name: description["config"].get(name) for name in MODEL_OPTIONS},
        "data": {name: description["data"][name] for name in _DATA_FACTS},  # Nothing about where the data was.
        "inputs": list(examples),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(folded)),
        "weights_sha256": digest([params, state]),
    }
    axes, beside = dict.fromkeys(examples, free), text.files() if text else {}
    card |= {"reading": description["reading"], "text_files": sorted(beside)} if text else {}
    restore = functools.partial(export_file.fill, network, example)
    return Program(apply_fn, params, folded, state, examples, axes, card, restore, beside)


def file_inputs(run: FinishedRun, names: list[str], x: Any) -> list[np.ndarray]:
    """An exported file's inputs of these names, from the input of the run's `Network`."""
    if run.text is None:
        return [np.asarray(x)]
    tokens = unpack(np.asarray(x), run.text.parse_architecture.padding_id)
    return [tokens[_TOKENS[name]] for name in names]


def _on_tokens(text: TextModel, params: PyTree, state: PyTree, *inputs: jax.Array) -> jax.Array:
    return text.apply(params, dict(zip(_TOKENS.values(), inputs, strict=False)))


def _example_tokens(text: TextModel) -> dict[str, np.ndarray]:
    """Three texts of different lengths, in int64 as transformers' tokenizers give them."""
    a = text.parse_architecture
    length = min(_EXAMPLE_TOKENS, a.most_tokens)
    lengths, tokenize = np.maximum(length - np.arange(3) * 2, 1), dataclasses.replace(text, max_tokens=length).tokenize
    mask, empty = np.arange(length) < lengths[:, None], tokenize([""])
    ids = np.where(mask, np.random.default_rng(0).integers(a.vocabulary, size=mask.shape), a.padding_id)
    markers = empty["ids"][empty["mask"] > 0]  # Their activations are the largest, which matters to int8.
    for place, marker in zip((0 * lengths, lengths - 1), markers, strict=False):
        ids[np.arange(3), place] = marker
    tokens = [ids, mask]
    if a.types > 1 and tokenize(["a"], ["a"])["types"].any():
        tokens.append(mask & (np.arange(length) > 2))
    return {name: array.astype(np.int64) for name, array in zip(_TOKENS, tokens, strict=False)}
