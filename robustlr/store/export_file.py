"""An exported model as one safetensors file: its arrays by their paths, and its description in the metadata."""

import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from robustlr._tree import PyTree, is_key, named_leaves, replace_leaves
from robustlr.models import Network
from robustlr.runtime import local_copy
from robustlr.store._upgrade import upgraded
from robustlr.store.checkpoints import check_version
from robustlr.weights import Folded, Layout, kernels, sliced, survey, unstack

FORMAT_VERSION = 1
METADATA_KEY = "robustlr"


def encode(card: dict[str, Any], params: PyTree, state: PyTree) -> bytes:
    leaves = named_leaves({"params": params, "state": state})
    arrays = {name: np.array(leaf, order="C") for name, leaf in leaves.items() if not is_key(leaf)}
    return safetensors.numpy.save(arrays, {METADATA_KEY: json.dumps(card)})


def decode(content: bytes) -> dict[str, np.ndarray]:
    """As `read` would give them. The library reads fewer types from bytes than from a file."""
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "model.safetensors")).write_bytes(content)
        return read(path)[1]


def read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with local_copy(path) as copy, safetensors.safe_open(copy, "numpy") as file:
            card = json.loads(file.metadata()[METADATA_KEY])
            check_version(card["format_version"], FORMAT_VERSION, path)
            return upgraded("model.json", card), safetensors.numpy.load_file(copy)
    except ConnectionError:
        raise
    except (safetensors.SafetensorError, json.JSONDecodeError, OSError, KeyError, TypeError):
        raise ValueError(f"{str(path)!r} is damaged, or is no file of `robustlr export`.") from None


def fill(network: Network, example: jax.ShapeDtypeStruct, arrays: dict[str, np.ndarray]) -> tuple[PyTree, PyTree]:
    """The parameters and the state of `network`, which takes inputs like `example`, from a file's arrays."""
    usages = survey(network.infer, network.params, (network.state, example))
    found = {f"params/{path}": usage for path, usage in kernels(usages).items()}
    params = unstack(network.params, (usage for name, usage in found.items() if f"{name}/core" in arrays))
    tree = filled({"params": params, "state": network.state}, {name: u.layout for name, u in found.items()}, arrays)
    return tree["params"], tree["state"]


def stored_layouts(card: dict[str, Any]) -> dict[str, Layout]:
    """Those of the factorised kernels, which the file of a user's own model carries."""

    def hashable(value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    return {path: Layout(**{k: hashable(v) for k, v in fields.items()}) for path, fields in card["layouts"].items()}


def with_stacks(like: PyTree, card: dict[str, Any]) -> PyTree:
    """`like` with a leaf for each factorised kernel of that file. Stacks that it does not list run along axis 0."""
    slicing = {}
    for whole in named_leaves(like):
        if layer := next((path for path in card["layouts"] if path.startswith(f"{whole}/")), None):
            slicing[whole] = card.get("slicing", {}).get(whole, [0] * layer.removeprefix(whole).count("/"))
    return sliced(like, slicing)


def filled(like: PyTree, layouts: dict[str, Layout], arrays: dict[str, np.ndarray]) -> PyTree:
    """`like`, which has each dense kernel as a leaf and may be shapes, with a file's arrays. Its random keys stay."""

    def value(name: str, leaf: Any) -> Any:
        if name in layouts and f"{name}/core" in arrays and layouts[name].shape == jnp.shape(leaf):
            first, core, last = jax.device_put([arrays.get(f"{name}/{part}") for part in ("first", "core", "last")])
            return Folded(first, core, last, layouts[name], str(leaf.dtype))
        if name not in arrays or arrays[name].shape != jnp.shape(leaf):
            raise ValueError(f"The export has no {name} of shape {jnp.shape(leaf)}. Has the model's code changed?")
        return jnp.asarray(arrays[name])

    return replace_leaves(like, {n: value(n, leaf) for n, leaf in named_leaves(like).items() if not is_key(leaf)})
