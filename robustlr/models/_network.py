"""Gives zoo models and users' NNX or Linen modules one functional form for the trainer."""

import dataclasses
import functools
import importlib
import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, linen, nnx

from robustlr._checks import check_integer, draws_noise
from robustlr._compile import jit
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.models._bridge import split
from robustlr.models._image_config import find_checkpoint
from robustlr.models._noise import advancing, reseeded
from robustlr.models._ode import set_solver
from robustlr.models._settings import READER_VERSION
from robustlr.models._size import check_input
from robustlr.models._zoo import check_size, check_width, from_checkpoint, is_pretrained, untrained

# Names that a module's call may have for its mode, and their values in training.
_MODE_FLAGS = dict.fromkeys(("train", "training", "is_train", "is_training"), True) | dict.fromkeys(
    ("deterministic", "inference", "use_running_average"), False
)


@dataclasses.dataclass(frozen=True)
class Network:
    """A model as pure functions.

    Attributes:
        params: What is trained.
        state: Everything else, such as BatchNorm statistics.
        train: `train(params, state, x, key)` gives the logits and the new state.
        steady: `train` without dropout and with finer products, for penalties.
        infer: `infer(params, state, x)` gives the logits in inference mode. A random model's are of one fixed draw.
        draw: `draw(params, state, x, key)` is `infer` with noise from `key`. None unless the model is random.
    """

    params: PyTree
    state: PyTree
    train: Callable[[PyTree, PyTree, jax.Array, jax.Array], tuple[jax.Array, PyTree]]
    steady: Callable[[PyTree, PyTree, jax.Array, jax.Array], tuple[jax.Array, PyTree]]
    infer: Callable[[PyTree, PyTree, jax.Array], jax.Array]
    draw: Callable[[PyTree, PyTree, jax.Array, jax.Array], jax.Array] | None = None

    def followed_by(self, last: Callable[[jax.Array], jax.Array]) -> "Network":
        """The network with `last` applied to its outputs."""

        def plain(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
            return lambda *args: last(fn(*args))

        def with_state(fn: Callable[..., Any]) -> Callable[..., Any]:
            def wrapped(*args: Any) -> Any:
                outputs, state = fn(*args)
                return last(outputs), state

            return wrapped

        training = with_state(self.train), with_state(self.steady)
        return Network(self.params, self.state, *training, plain(self.infer), self.draw and plain(self.draw))


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d]\w*", name) is not None


def model_key(seed: int | None) -> jax.Array:
    """The key that builds a run's model. A user's function may draw constants from it, which no checkpoint holds."""
    return jax.random.key(0) if seed is None else jax.random.fold_in(jax.random.key(np.uint32(seed)), 0)


def build(
    key: jax.Array,
    name: str,
    input_shape: tuple[int, ...],
    num_classes: int,
    *,
    solver: Mapping[str, Any] | None = None,
    classes: Sequence[str] | None = None,
    reading: int = READER_VERSION,
    copies: int = 2,
    **options: Any,
) -> Network:
    """The network that `--model name` stands for. `options` are a zoo model's `mean`, `std` and `width`.

    A pretrained model is read at `reading`, and keeps its classifier for the `classes` that it knows by name. A zoo
    model is refused unless the memory can hold that many `copies` of its weights. With `num_classes` 0, a ResNet, VGG,
    ViT or DINOv2 has no classifier, and gives the features that one would see.
    """
    check_integer("num_classes", num_classes, low=0)
    check_input(input_shape)
    check_width(name, options.get("width"))
    if is_import_path(name):
        module = _import(name)(key, input_shape, num_classes)
    elif is_pretrained(name):
        module = from_checkpoint(key, find_checkpoint(name, reading), input_shape, classes or num_classes)
    else:
        check_size(name, input_shape, num_classes, options.get("width"), copies)
        module = untrained(key, name, input_shape, num_classes, **options)
    if solver:
        set_solver(module, **solver)
    return from_module(key, module, input_shape, num_classes)


def from_module(key: jax.Array, module: Any, input_shape: tuple[int, ...], num_classes: int) -> Network:
    x = jnp.zeros((2, *input_shape))
    if isinstance(module, nnx.Module):
        network = from_nnx(module, x)
    elif isinstance(module, linen.Module):
        network = _from_linen(key, module, x)
    else:
        raise TypeError(f"The model's function must return an NNX or Linen module, got {type(module).__name__}.")
    logits = jax.eval_shape(network.infer, network.params, network.state, x)
    shape: tuple[int, ...] = getattr(logits, "shape", ())
    if len(shape) != 2 or shape[0] != 2 or num_classes not in (0, shape[1]):
        raise ValueError(f"The model must map inputs {x.shape} to logits {(2, num_classes)}, got {logits}.")
    _check_training_mode(network, module, key, x)
    return dataclasses.replace(network, infer=_batched(network.infer), draw=network.draw and _batched(network.draw))


def _batched(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def wrapped(*args: Any) -> jax.Array:
        logits = fn(*args)
        return logits[None] if logits.ndim == 1 else logits  # A model's `squeeze()` drops a batch of one.

    return wrapped


def _import(name: str) -> Callable[..., Any]:
    module, function = name.split(":")
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"model {name!r} cannot be imported: {error}. Is its folder on PYTHONPATH?") from None


def _mode_arguments(module: Any, training: bool) -> dict[str, Any]:
    """The usual flags for training mode, as far as the module's call takes them."""
    names = inspect.signature(module.__call__).parameters
    return {name: value == training for name, value in _MODE_FLAGS.items() if name in names}


def _check_training_mode(network: Network, module: Any, key: jax.Array, x: jax.Array) -> None:
    """Traces a training call, and refuses statistics that a flag of an unknown name may be holding still."""
    parameters = inspect.signature(module.__call__).parameters
    unknown = [name for name, p in parameters.items() if isinstance(p.default, bool) and name not in _MODE_FLAGS]

    def trace(state: PyTree) -> None:
        before, after = (_statistics(s) for s in (state, network.train(network.params, state, x, key)[1]))
        if unknown and before and all(map(operator.is_, before, after)):
            raise ValueError(
                f"The model's BatchNorm statistics do not move in training, and its argument {unknown[0]!r} is never "
                f"set. Name the flag for its mode one of {', '.join(_MODE_FLAGS)}."
            )

    jax.eval_shape(trace, network.state)


def _statistics(state: PyTree) -> list[jax.Array]:
    nnx_state = isinstance(state, nnx.State)
    return jax.tree.leaves(nnx.filter_state(state, nnx.BatchStat) if nnx_state else state.get("batch_stats"))


def _advanced(state: PyTree, after: PyTree) -> PyTree:
    """`state` with the values of `after`, and without what the call added to it, as `sow` does."""
    return replace_leaves(state, named_leaves(after))


def _finely(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` without a TPU's bfloat16 products, whose rounding a penalty would count as curvature.

    The setting also keeps a jitted layer from reusing a trace that was made with its dropout.
    """

    def wrapped(*args: Any) -> Any:
        finest = jax.default_matmul_precision.value in ("highest", "float32")
        with jax.default_matmul_precision("float32" if finest else "tensorfloat32"):
            return fn(*args)

    return wrapped


def _drop_nothing(layer: Any) -> None:
    """Zeroes a dropout rate, which no flag of the model's call can undo."""
    if isinstance(layer, nnx.Dropout | linen.Dropout):
        object.__setattr__(layer, "rate", 0.0)
    elif isinstance(layer, nnx.MultiHeadAttention | linen.MultiHeadDotProductAttention):
        object.__setattr__(layer, "dropout_rate", 0.0)


def from_nnx(module: nnx.Module, x: jax.Array | None = None) -> Network:
    """It takes an example batch `x` to tell whether the model is random."""
    graphdef, params, state = split(module)

    def call(params: PyTree, state: PyTree, x: jax.Array, training: bool, dropout: bool = True) -> Any:
        copy: Any = nnx.merge(graphdef, params, state, copy=True)
        copy.train() if training else copy.eval()
        if not dropout:
            for _, node in nnx.iter_graph(copy):
                _drop_nothing(node)
        return copy(x, **_mode_arguments(copy, training)), _advanced(state, nnx.state(copy, nnx.Not(nnx.Param)))

    def infer(params: PyTree, state: PyTree, x: jax.Array) -> Any:
        return call(params, state, x, False)[0]

    def draw(params: PyTree, state: PyTree, x: jax.Array, key: jax.Array) -> Any:
        return infer(params, reseeded(state, streams, key), x)

    streams = []
    if x is not None and draws_noise(infer, params, state, x):
        streams = advancing(state, jit(functools.partial(call, training=False))(params, state, x)[1])
    return Network(
        params,
        state,
        train=lambda params, state, x, key: call(params, state, x, True),  # Its random streams are in `state`.
        steady=_finely(lambda params, state, x, key: call(params, state, x, True, dropout=False)),
        infer=infer,
        draw=draw if streams else None,
    )


def _from_linen(key: jax.Array, module: linen.Module, x: jax.Array) -> Network:
    state = dict(module.init(key, x, **_mode_arguments(module, False)))

    def train(params: PyTree, state: PyTree, x: jax.Array, key: jax.Array) -> Any:
        arguments = _mode_arguments(module, True)
        rngs = _linen_streams(key)
        logits, after = module.apply({"params": params, **state}, x, rngs=rngs, mutable=list(state), **arguments)
        return logits, _advanced(state, after)

    def without_dropout(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.module.scope is not None:  # Bound modules are this call's own copies.
            _drop_nothing(context.module)
        return method(*args, **kwargs)

    @_finely
    def steady(*args: Any) -> Any:
        with linen.intercept_methods(without_dropout):
            return train(*args)

    def draw(params: PyTree, state: PyTree, x: jax.Array, key: jax.Array | None = None) -> Any:
        rngs = None if key is None else _linen_streams(key)
        return module.apply({"params": params, **state}, x, rngs=rngs, **_mode_arguments(module, False))

    params = state.pop("params", {})
    try:
        jax.eval_shape(draw, params, state, x)
    except errors.InvalidRngError:  # It asks for a key in inference mode.
        return Network(params, state, train, steady, lambda p, s, x: draw(p, s, x, jax.random.key(0)), draw)
    return Network(params, state, train, steady, infer=draw)


def _linen_streams(key: jax.Array) -> dict[str, jax.Array]:
    return {"dropout": key, "params": jax.random.fold_in(key, 1)}  # Streams of other names draw on "params".
