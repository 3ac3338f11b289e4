"""Reads image checkpoints of timm and transformers, from the Hugging Face hub or a folder."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from robustlr._tree import named_leaves, replace_leaves
from robustlr.models._heads import Names, Rows, kept_rows, own_classes, with_rows
from robustlr.models._hub import read_shapes, read_weights, weight_files
from robustlr.models._image_config import Checkpoint, find_checkpoint
from robustlr.models._renaming import Tensors, resnet_tensors, vgg_tensors, vit_tensors
from robustlr.models._vgg import VGG
from robustlr.models._vit import ViT

__all__ = ["Checkpoint", "find_checkpoint", "image_classes", "load_weights"]

_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_CLASSIFIERS = "fc", "head", "head.fc", "classifier", "classifier.1"  # As timm and transformers name them.


def image_classes(checkpoint: Checkpoint) -> Names:
    """Those of its trained classifier, numbered if it names none; none if it has no classifier."""
    shapes = read_shapes(checkpoint.source, *weight_files(checkpoint.source))
    shape = next((shapes[f"{name}.weight"] for name in _CLASSIFIERS if f"{name}.weight" in shapes), ())
    return own_classes(checkpoint.source, checkpoint.classes, shape[0]) if shape else ()


def load_weights(
    key: jax.Array, skeleton: nnx.Module, checkpoint: Checkpoint, classes: int | Sequence[str]
) -> nnx.Module:
    """Fills a module of shapes. Each of the `classes` keeps its part of a trained classifier."""
    tensors = read_weights(checkpoint.source)
    if isinstance(skeleton, ViT):
        tensors = vit_tensors(tensors, skeleton.grid, checkpoint.grid, sharp=checkpoint.sharp)
    elif isinstance(skeleton, VGG):
        tensors = vgg_tensors(tensors)
    else:
        tensors = resnet_tensors(tensors)
    graphdef, state = nnx.split(skeleton)
    given = {"normalize/mean": checkpoint.mean, "normalize/std": checkpoint.std, "epsilon": checkpoint.epsilon}
    trained, rows = _classifier(checkpoint, tensors, classes)

    def value(index: int, path: str, leaf: Any) -> Any:
        *module, attribute = path.split("/")
        if "rngs" in module:  # Dropout's.
            return jax.random.fold_in(key, index) if attribute == "key" else jnp.zeros(leaf.shape, leaf.dtype)
        if path in given:
            return jnp.asarray(given[path], jnp.float32)
        name, shape = ".".join([*module, _TORCH_NAMES.get(attribute, attribute)]), leaf.shape
        if (tensor := tensors.pop(name, None)) is not None:
            tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        if classifies := module in (["fc"], ["head"]):
            new = 0.01 * jax.random.normal(key, shape) if attribute == "kernel" else np.zeros(shape)
            if all(row is None for row in rows):
                return jnp.asarray(new, jnp.float32)
            shape = (*shape[:-1], trained)
        if tensor is None or tensor.shape != shape:
            found = "it is missing" if tensor is None else f"got {tensor.shape}"
            raise ValueError(f"model {checkpoint.source!r} needs the tensor {name} with {shape}; {found}.")
        return jnp.asarray(with_rows(new, tensor, rows) if classifies else tensor, jnp.float32)

    values = {path: value(index, path, leaf) for index, (path, leaf) in enumerate(named_leaves(state).items())}
    spare = () if classes else ("fc.", "head.")
    left = [name for name in tensors if not (name.endswith("num_batches_tracked") or name.startswith(spare))]
    if left and checkpoint.reading > 1:
        raise ValueError(f"model {checkpoint.source!r} is no plain {type(skeleton).__name__}: it also has {min(left)}.")
    return nnx.merge(graphdef, replace_leaves(state, values))


def _classifier(checkpoint: Checkpoint, tensors: Tensors, classes: int | Sequence[str]) -> tuple[int, Rows]:
    """How many classes the checkpoint was trained on, and which of its rows to keep."""
    kernel = tensors.get("fc.weight", tensors.get("head.weight"))
    if kernel is None or not kernel.ndim:
        return 0, []
    if checkpoint.reading == 1:  # By place, whatever the names.
        count = classes if isinstance(classes, int) else len(classes)
        return len(kernel), list(range(count)) if count == len(kernel) else []
    own = own_classes(checkpoint.source, checkpoint.classes, len(kernel))
    return len(own), kept_rows(checkpoint.source, own, classes)
