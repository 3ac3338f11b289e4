"""Models by name."""

import difflib
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from robustlr._checks import check_integer
from robustlr.models._pretrained import find_checkpoint, load_weights
from robustlr.models._resnet import ResNet
from robustlr.models._small import CNN, MLP
from robustlr.models._vgg import VGG


class _Entry(NamedTuple):
    build: Callable[..., Any]
    least_side: int | None  # The smallest image it takes; None for a model of any input.


ZOO = {
    "mlp": _Entry(MLP, None),
    "cnn": _Entry(CNN, 8),
    "vgg11": _Entry(functools.partial(VGG, depth=11, large_head=False), 32),
    "vgg16": _Entry(functools.partial(VGG, depth=16, large_head=False), 32),
    "vgg11-large": _Entry(functools.partial(VGG, depth=11, large_head=True), 32),
    "vgg16-large": _Entry(functools.partial(VGG, depth=16, large_head=True), 32),
    "resnet18": _Entry(functools.partial(ResNet, depth=18), 1),
    "resnet50": _Entry(functools.partial(ResNet, depth=50), 1),
}


def create(
    key: jax.Array,
    name: str,
    input_shape: Sequence[int],
    num_classes: int,
    *,
    mean: jax.typing.ArrayLike = 0.0,
    std: jax.typing.ArrayLike = 1.0,
) -> nnx.Module:
    """A classifier that normalises its own inputs, in training mode.

    Args:
        key: A random key.
        name: `mlp`, `cnn`, `vgg11`, `vgg16`, `vgg11-large`, `vgg16-large`, `resnet18` or `resnet50`. For
            pretrained weights, the Hugging Face id or the folder of one of timm's ResNet-18 or ResNet-50
            checkpoints; its classifier is new unless `num_classes` is the checkpoint's own.
        input_shape: The shape of one example, channels last.
        num_classes: The number of logits.
        mean, std: Each channel's statistics. A pretrained model keeps its own, for pixels in [0, 1].
    """
    check_integer("num_classes", num_classes, low=2)
    if is_pretrained(name):
        checkpoint = find_checkpoint(name)
        shape = pretrained_input_shape(name, input_shape)
        return load_weights(
            key, nnx.eval_shape(lambda: _build(key, checkpoint.architecture, shape, num_classes)), checkpoint
        )
    model = _build(key, name, tuple(input_shape), num_classes)
    model.normalize.mean[...] = jnp.full(input_shape[-1], mean, jnp.float32)
    model.normalize.std[...] = jnp.full(input_shape[-1], std, jnp.float32)
    return model


def is_pretrained(name: str) -> bool:
    """Whether `name` is a checkpoint and not a zoo name; it raises if it is neither."""
    if name in ZOO:
        return False
    if (name and Path(name).is_dir()) or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return True
    close = difflib.get_close_matches(name, ZOO, n=1)
    raise ValueError(
        f"model must be one of {', '.join(ZOO)}, a Hugging Face id, a folder or package.module:function; "
        f"got {name!r}." + (f" Did you mean {close[0]}?" if close else "")
    )


def pretrained_input_shape(name: str, input_shape: Sequence[int]) -> tuple[int, ...]:
    """Grey images are spread over the three colours by the model's normalisation."""
    if len(input_shape) != 3 or input_shape[-1] not in (1, 3):
        raise ValueError(f"model {name!r} needs grey or colour images [height, width, 1 or 3], got {input_shape}.")
    return (*input_shape[:2], 3)


def _build(key: jax.Array, name: str, input_shape: tuple[int, ...], num_classes: int) -> Any:
    build, side = ZOO[name]
    if side is not None and (len(input_shape) != 3 or min(input_shape[:2]) < side):
        raise ValueError(
            f"model {name} needs images [height, width, channels] of at least {side} x {side} pixels, "
            f"got examples of shape {input_shape}. The model mlp takes any shape."
        )
    return build(input_shape, num_classes, rngs=nnx.Rngs(key))
