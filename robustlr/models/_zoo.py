"""Models by name."""

import difflib
import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from robustlr._checks import check_integer, check_number
from robustlr.models._image_config import Checkpoint, find_checkpoint
from robustlr.models._ode import ODECNN, ODEMLP
from robustlr.models._preactivation import preact_resnet18, wide_resnet
from robustlr.models._pretrained import load_weights
from robustlr.models._resnet import USUAL_STAGES, ResNet, stages_of
from robustlr.models._size import check_depth, check_input, check_parameters
from robustlr.models._small import CNN, MLP, ConvNet, SmoothCNN
from robustlr.models._vgg import VGG
from robustlr.models._vit import ViT, sizes_of


class _Entry(NamedTuple):
    build: Callable[..., Any]
    least_side: int | None  # The smallest image it takes; None for a model of any input.
    takes_width: bool = False
    depth: int = 0  # These two are known from the name of a family's member, whose shapes may be slow to trace.
    least_parameters: int = 0  # At width 1.


ZOO = {
    "mlp": _Entry(MLP, None, takes_width=True),
    "cnn": _Entry(CNN, 8, takes_width=True),
    "smooth-cnn": _Entry(SmoothCNN, 8, takes_width=True),
    "vgg11": _Entry(functools.partial(VGG, depth=11, large_head=False), 32),
    "vgg16": _Entry(functools.partial(VGG, depth=16, large_head=False), 32),
    "vgg11-large": _Entry(functools.partial(VGG, depth=11, large_head=True), 32),
    "vgg16-large": _Entry(functools.partial(VGG, depth=16, large_head=True), 32),
    "resnet18": _Entry(functools.partial(ResNet, stages=USUAL_STAGES["resnet18"]), 1),
    "resnet50": _Entry(functools.partial(ResNet, stages=USUAL_STAGES["resnet50"]), 1),
    "convnet": _Entry(ConvNet, 4, takes_width=True),
    "preact-resnet18": _Entry(preact_resnet18, 1, takes_width=True),
    "ode-mlp": _Entry(ODEMLP, None, takes_width=True),
    "ode-cnn": _Entry(ODECNN, 6, takes_width=True),
}


def create(
    key: jax.Array,
    name: str,
    input_shape: Sequence[int],
    num_classes: int,
    *,
    mean: jax.typing.ArrayLike = 0.0,
    std: jax.typing.ArrayLike = 1.0,
    width: float | None = None,
    classes: Sequence[str] | None = None,
) -> nnx.Module:
    """A classifier that normalises its own inputs, in training mode.

    Args:
        key: A random key.
        name: `mlp`, `cnn`, `smooth-cnn`, `convnet`, `vgg11`, `vgg16`, `vgg11-large`, `vgg16-large`, `resnet18`,
            `resnet50`, `preact-resnet18`, `ode-mlp`, `ode-cnn`, a WideResNet by its depth and widening factor, such as
            `wrn-28-10`, or a ViT by its size and patch, such as `vit-b16` or `dinov2-s14`. For pretrained weights, the
            Hugging Face id or the folder of a ResNet-18, ResNet-50, VGG11, VGG16 or ViT of timm, or of a ResNet, ViT or
            DINOv2 of transformers.
        input_shape: The shape of one example, channels last.
        num_classes: The number of logits.
        mean: Each channel's mean, which the model subtracts. A pretrained model keeps its own, for pixels in [0, 1].
        std: Each channel's standard deviation, which it divides by. A pretrained model keeps this too.
        width: A multiplier on every layer's channels, for `mlp`, the CNNs, `preact-resnet18`, ODEs and WideResNets.
        classes: The name of each logit. A class keeps the weights that a pretrained classifier has under its name.
            Without names, that classifier is kept in its own order if it has `num_classes` logits.

    Returns:
        An NNX module from inputs `[batch, *input_shape]` to logits `[batch, num_classes]`.

    Raises:
        ValueError: For a model past 2 billion parameters or the machine's memory, before any of it is built; and for a
            checkpoint with a setting that we do not compute.

    Examples:
        >>> model = robustlr.models.create(jax.random.key(0), "mlp", (8, 8, 1), num_classes=10)
        >>> model(jnp.zeros((2, 8, 8, 1))).shape
        (2, 10)
    """
    check_integer("num_classes", num_classes)
    check_width(name, width)
    if classes is not None and (isinstance(classes, str) or len(classes) != num_classes):
        raise ValueError(f"classes must be a list of {num_classes} names, one for each logit; got {classes!r:.80}.")
    if is_pretrained(name):
        wanted = int(num_classes) if classes is None else tuple(map(str, classes))
        return from_checkpoint(key, find_checkpoint(name), input_shape, wanted)
    check_size(name, input_shape, num_classes, width)
    return untrained(key, name, input_shape, num_classes, mean=mean, std=std, width=width)


def untrained(
    key: jax.Array,
    name: str,
    input_shape: Sequence[int],
    num_classes: int,
    *,
    mean: jax.typing.ArrayLike = 0.0,
    std: jax.typing.ArrayLike = 1.0,
    width: float | None = None,
) -> nnx.Module:
    """A zoo model, once `check_size` has passed it."""
    model = _build(key, name, tuple(input_shape), num_classes, width)
    model.normalize.mean[...] = jnp.full(input_shape[-1], mean, jnp.float32)
    model.normalize.std[...] = jnp.full(input_shape[-1], std, jnp.float32)
    return model


def from_checkpoint(
    key: jax.Array, checkpoint: Checkpoint, input_shape: Sequence[int], classes: int | Sequence[str]
) -> nnx.Module:
    shape = pretrained_input_shape(checkpoint.source, input_shape)
    count = classes if isinstance(classes, int) else len(classes)
    _check_bounds(checkpoint.architecture, shape, count, None)
    skeleton = nnx.eval_shape(lambda: _build(key, checkpoint.architecture, shape, count))
    check_parameters(checkpoint.source, _count(skeleton))
    return load_weights(key, skeleton, checkpoint, classes)


def check_size(name: str, input_shape: Sequence[int], num_classes: int, width: float | None, copies: int = 2) -> None:
    """Refuses a zoo model that is past the limits, or of whose weights the memory cannot hold that many `copies`."""
    _check_bounds(name, input_shape, num_classes, width)
    count = _parameters(name, tuple(map(int, input_shape)), int(num_classes), width and float(width))
    check_parameters(name, count, copies=copies)


def _check_bounds(name: str, input_shape: Sequence[int], num_classes: int, width: float | None) -> None:
    """The limits that need no tracing, which absurd sizes would hold up or break."""
    for side in input_shape:
        check_integer("Each size in input_shape", side)
    check_input(input_shape)
    entry, percent = _family_member(name) or ZOO[name], int(100 * min(width or 1, 1e9))
    check_depth(name, entry.depth)
    least = max(entry.least_parameters, 16 * 16)  # No model lacks a kernel of 16 by 16 channels at width 1.
    check_parameters(name, max(least * percent**2 // 100**2, int(num_classes)))


@functools.cache
def _parameters(name: str, input_shape: tuple[int, ...], num_classes: int, width: float | None) -> int:
    return _count(nnx.eval_shape(lambda: _build(jax.random.key(0), name, input_shape, num_classes, width)))


def _count(skeleton: nnx.Module) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(nnx.state(skeleton, nnx.Param)))


def check_width(name: str, width: float | None) -> None:
    if width is not None:
        check_number("width", width, positive=True)
        if not ((entry := _entry(name)) and entry.takes_width):
            takers = ", ".join(other for other, entry in ZOO.items() if entry.takes_width)
            raise ValueError(f"Only {takers} and wrn-DEPTH-FACTOR take a width; got the model {name!r}.")


def is_zoo_name(name: str) -> bool:
    return _entry(name) is not None


def is_pretrained(name: str) -> bool:
    """Whether `name` is a checkpoint and not a zoo name; it raises if it is neither."""
    if is_zoo_name(name):
        return False
    if (name and Path(name).is_dir()) or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return True
    close = difflib.get_close_matches(name, ZOO, n=1)
    raise ValueError(
        f"model must be one of {', '.join(ZOO)}, wrn-DEPTH-FACTOR, vit-b16, a Hugging Face id, a folder or "
        f"package.module:function; got {name!r}." + (f" Did you mean {close[0]}?" if close else "")
    )


def pretrained_input_shape(name: str, input_shape: Sequence[int]) -> tuple[int, ...]:
    """Grey images are spread over the three colours by the model's normalisation."""
    if len(input_shape) != 3 or input_shape[-1] not in (1, 3):
        raise ValueError(f"model {name!r} needs grey or colour images [height, width, 1 or 3], got {input_shape}.")
    return (*input_shape[:2], 3)


def _entry(name: str) -> _Entry | None:
    if name in ZOO or Path(name, "config.json").is_file():
        return ZOO.get(name)
    return _family_member(name)


def _family_member(name: str) -> _Entry | None:
    if vit := sizes_of(name):
        least = vit.width * (vit.depth * (4 * vit.width + 2 * vit.hidden) + vit.patch**2)
        return _Entry(functools.partial(ViT, sizes=vit), vit.patch, depth=vit.depth, least_parameters=least)
    if stages := stages_of(name):
        least = sum(depth * (width // 4) ** 2 for width, depth in zip(stages.widths, stages.depths, strict=True))
        return _Entry(functools.partial(ResNet, stages=stages), 1, depth=sum(stages.depths), least_parameters=least)
    if not (sizes := re.fullmatch(r"wrn-(\d+)-([1-9]\d*)", name)):
        return None
    depth, factor = map(int, sizes.groups())
    if depth < 10 or depth % 6 != 4:
        raise ValueError(f"A WideResNet's depth must be 10, 16, 22, 28 and so on; got the model {name!r}.")
    least = ((depth - 4) // 3 - 1) * 9 * (16**2 + 32**2 + 64**2) * factor**2  # Each stage's kernels but its first.
    build = functools.partial(wide_resnet, depth=depth, factor=factor)
    return _Entry(build, 1, takes_width=True, depth=depth, least_parameters=least)


def _build(
    key: jax.Array, name: str, input_shape: tuple[int, ...], num_classes: int, width: float | None = None
) -> Any:
    build, side, takes_width, *_ = _family_member(name) or ZOO[name]
    if not num_classes and getattr(build, "func", None) not in (ResNet, VGG, ViT):
        raise ValueError(f"model {name} needs at least one class. ResNets, VGGs and ViTs can give their features.")
    if takes_width:
        build = functools.partial(build, width=width or 1.0)
    if side is not None and (len(input_shape) != 3 or min(input_shape[:2]) < side):
        raise ValueError(
            f"model {name} needs images [height, width, channels] of at least {side} x {side} pixels, "
            f"got examples of shape {input_shape}. The model mlp takes any shape."
        )
    return build(input_shape, num_classes, rngs=nnx.Rngs(key))
