"""What the rewriter needs from a structured weight."""

import abc
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from robustlr._checks import is_concrete
from robustlr._linalg import fit_to
from robustlr._sharding import axes_of, place, sharding_of, split
from robustlr._tree import (
    EVERY_LAYER,
    PyTree,
    by_layer,
    is_array,
    layer_axes,
    path_name,
    stacked,
    stored_leaves,
    unstacked,
)
from robustlr.weights._site import Site


class Structured(abc.ABC):
    """A small pytree that stands in for one kernel among a model's parameters."""

    @abc.abstractmethod
    def dense(self) -> jax.Array:
        """The kernel as a plain array, in the shape that the model declared."""

    @abc.abstractmethod
    def _apply(self, site: Site, x: jax.Array) -> jax.Array:
        """What `site` would compute from `x` and the dense kernel, without forming that kernel."""

    def _sharding(self) -> NamedSharding | None:
        """That of the dense kernel, if it is known."""
        return None

    def __jax_array__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} weight is not an array. Run the model through robustlr.factored (in NNX, call "
            "the Factored module or its methods, not a submodule), or on robustlr.densify(params)."
        )

    def __getitem__(self, index: Any) -> NoReturn:
        self.__jax_array__()


@jax.tree_util.register_pytree_with_keys_class
class Stacked:
    """The layers that a `scan` takes from one array, or the experts of a batched product, each as a weight of its own.

    Each layer has its own rank, and the paths `PATH/0`, `PATH/1` and so on name them.

    A stack that is built from `layers`, or by `compact` or `compress`, has arrays for each layer. One from `factorize`
    or `initialize` has one U, S and V with a leading axis of layers, at the path `PATH/*`, so that a step compiles as
    quickly at any depth.

    Attributes:
        layers: A tuple of weights of one kind. For the experts of scanned layers, each is a `Stacked` itself.
        axis: The axis of the model's array that runs over them.

    Examples:
        >>> weight = robustlr.LowRank(U=jnp.eye(3, 1), S=jnp.array([[2.0]]), V=jnp.eye(2, 1))
        >>> robustlr.Stacked([weight] * 5).dense().shape
        (5, 3, 2)
    """

    def __init__(self, layers: Iterable[Any], *, axis: int = 0) -> None:
        self._parts, self.axis = tuple(layers), axis

    def __repr__(self) -> str:
        return f"Stacked({self.layers!r}{f', axis={self.axis}' if self.axis else ''})"

    @property
    def layers(self) -> tuple[Any, ...]:
        return self._parts

    def dense(self) -> jax.Array:
        """The array that the model declared."""
        return jnp.stack(densify(self.layers), self.axis)

    def _scanned(self) -> Any:
        """One weight whose arrays have a leading axis of layers. Zeros pad the lower ranks."""

        def stack(*arrays: Any) -> jax.Array:
            shape = tuple(map(max, zip(*map(jnp.shape, arrays), strict=True)))
            return jnp.stack([a if jnp.shape(a) == shape else fit_to(a, shape) for a in arrays])

        return jax.tree.map(stack, *self.layers)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], int]:
        return [(jax.tree_util.SequenceKey(index), layer) for index, layer in enumerate(self._parts)], self.axis

    @classmethod
    def tree_unflatten(cls, axis: int, parts: Iterable[Any]) -> "Stacked":
        stack = object.__new__(cls)
        Stacked.__init__(stack, parts, axis=axis)
        return stack


@jax.tree_util.register_pytree_with_keys_class
class Joined(Stacked):
    """A stack whose one part is a weight with a leading axis of layers."""

    def __init__(self, layers: Iterable[Any], *, axis: int = 0) -> None:
        super().__init__([stacked(list(layers))], axis=axis)

    def __repr__(self) -> str:
        return f"<Stacked along axis {self.axis}, with the layers first in {self._scanned()!r}>"

    @property
    def layers(self) -> tuple[Any, ...]:
        return tuple(unstacked(self._scanned()))

    def dense(self) -> jax.Array:
        if is_concrete(self):  # `vmap` would hide the shardings of an Auto mesh.
            return super().dense()
        return jax.vmap(densify, out_axes=self.axis)(self._scanned())

    def _scanned(self) -> Any:
        return self._parts[0]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], int]:
        return [(jax.tree_util.DictKey(EVERY_LAYER), self._scanned())], self.axis


def is_structured(node: Any) -> bool:
    return isinstance(node, Structured)


def stands_in(node: Any) -> bool:
    """Whether the model sees `node` as one array."""
    return isinstance(node, Structured | Stacked)


def kernel_sharding_of(weight: Any) -> NamedSharding | None:
    return weight._sharding() if is_structured(weight) else sharding_of(weight)


def slice_path(path: str, index: int) -> str:
    return f"{path}/{index}".lstrip("/")


def joined(params: PyTree) -> PyTree:
    """`params` with each stack `Joined`, if all of its layers have arrays of the same shapes."""

    def join(node: Any) -> Any:
        if type(node) is not Stacked:
            return node
        layers = joined(node.layers)
        forms = {(jax.tree.structure(layer), *map(jnp.shape, jax.tree.leaves(layer))) for layer in layers}
        alike = len(forms) == 1 and type(layers[0]) is not Stacked
        return Joined(layers, axis=node.axis) if alike else node

    return jax.tree.map(join, params, is_leaf=stands_in)


def apart(tree: PyTree, but: Collection[str] = ()) -> PyTree:
    """Parameters, or an optimizer's state for them, with arrays of its own for each layer.

    Stacks that hold the leaves at the paths `but` stay joined.
    """

    def has_layers(node: Any) -> bool:
        keyed = type(node) is dict and any(isinstance(path, str) and layer_axes(path) for path in node)
        return keyed or isinstance(node, Joined)

    def part(path: jax.tree_util.KeyPath, node: Any) -> Any:
        if not has_layers(node) or any(f"{path_name(path)}/{name}".lstrip("/") in but for name in stored_leaves(node)):
            return node
        return Stacked(apart(node.layers), axis=node.axis) if isinstance(node, Joined) else by_layer(node)

    return jax.tree.map_with_path(part, tree, is_leaf=has_layers)


def sliced(params: PyTree, axes: Mapping[str, Sequence[int]]) -> PyTree:
    """`params`, or their shapes, with the array at each of these paths made a `Stacked` along its axes, in turn."""

    def stack(leaf: Any, axes: Sequence[int]) -> Any:
        if not axes or not is_array(leaf):
            return leaf
        return Stacked((stack(each, axes[1:]) for each in _slices(leaf, axes[0])), axis=axes[0])

    return jax.tree.map_with_path(
        lambda path, leaf: stack(leaf, axes.get(path_name(path), ())), apart(params), is_leaf=stands_in
    )


def _slices(leaf: Any, axis: int) -> list[Any]:
    """Each keeps the sharding of the other axes. A mesh axis that split the stack then holds every slice."""
    own = whole = None
    if sharding := sharding_of(leaf):
        axes = axes_of(sharding, leaf.ndim)
        own, whole = (split(sharding, *axes[:axis], *kept, *axes[axis + 1 :]) for kept in ([], [()]))
    if isinstance(leaf, jax.ShapeDtypeStruct):
        shape = leaf.shape[:axis] + leaf.shape[axis + 1 :]
        return [jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=own)] * leaf.shape[axis]
    leaf = place(leaf, whole)
    return [place(leaf[(slice(None),) * axis + (index,)], own) for index in range(leaf.shape[axis])]


def densify(params: PyTree) -> PyTree:
    """Replaces each structured weight by its plain kernel, so that the model runs without `factored`.

    Args:
        params: Any parameters. Factors are multiplied out, and adapters are merged into their bases.

    Returns:
        Plain arrays, in the shapes and types that the model declared.

    Examples:
        >>> weight = robustlr.LowRank(U=jnp.eye(3, 1), S=jnp.array([[2.0]]), V=jnp.eye(2, 1))
        >>> jax.tree.map(jnp.shape, robustlr.densify({"bias": jnp.zeros(2), "kernel": weight}))
        {'bias': (2,), 'kernel': (3, 2)}
    """
    return jax.tree.map(lambda w: w.dense() if stands_in(w) else w, params, is_leaf=stands_in)


def misuse(path: str | None, what: str) -> ValueError:
    return ValueError(
        f"The factorised weight {path!r} {what}, which needs the dense kernel. Leave it out with "
        "factorize(..., where=...), or call the model on robustlr.densify(params)."
    )
