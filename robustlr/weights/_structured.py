"""What the rewriter needs from a structured weight."""

import abc
from collections.abc import Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from robustlr._linalg import fit_to
from robustlr._sharding import axes_of, place, sharding_of, split
from robustlr._tree import PyTree, is_array, path_name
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

    Only `factored` and `densify` see the stack. Everything else treats the layers as separate weights, with the paths
    `PATH/0`, `PATH/1` and so on, and each has its own rank.

    Attributes:
        layers: A tuple of weights of one kind. For the experts of scanned layers, each is a `Stacked` itself.

    Examples:
        >>> weight = robustlr.LowRank(U=jnp.eye(3, 1), S=jnp.array([[2.0]]), V=jnp.eye(2, 1))
        >>> robustlr.Stacked([weight] * 5).dense().shape
        (5, 3, 2)
    """

    def __init__(self, layers: Iterable[Any]) -> None:
        self.layers: tuple[Any, ...] = tuple(layers)

    def __repr__(self) -> str:
        return f"Stacked({self.layers!r})"

    def dense(self) -> jax.Array:
        """The array that the model declared."""
        return jnp.stack(densify(self.layers))

    def _scanned(self) -> Any:
        """One weight whose arrays have a leading axis of layers. Zeros pad the lower ranks."""

        def stack(*arrays: Any) -> jax.Array:
            shape = tuple(map(max, zip(*map(jnp.shape, arrays), strict=True)))
            return jnp.stack([a if jnp.shape(a) == shape else fit_to(a, shape) for a in arrays])

        return jax.tree.map(stack, *self.layers)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.SequenceKey(index), layer) for index, layer in enumerate(self.layers)], None

    @classmethod
    def tree_unflatten(cls, _: None, layers: Iterable[Any]) -> "Stacked":
        return cls(layers)


def is_structured(node: Any) -> bool:
    return isinstance(node, Structured)


def stands_in(node: Any) -> bool:
    """Whether the model sees `node` as one array."""
    return isinstance(node, Structured | Stacked)


def kernel_sharding_of(weight: Any) -> NamedSharding | None:
    return weight._sharding() if is_structured(weight) else sharding_of(weight)


def slice_path(path: str, index: int) -> str:
    return f"{path}/{index}".lstrip("/")


def unstack(params: PyTree, paths: Iterable[str]) -> PyTree:
    """`params`, or their shapes, with every array made a `Stacked` if `paths` names a slice of it."""
    wholes = {"/".join(parts[:n]) for parts in (path.split("/") for path in paths if path) for n in range(len(parts))}

    def sliced(path: str, leaf: Any) -> Any:
        if path not in wholes or not is_array(leaf):
            return leaf
        return Stacked(sliced(slice_path(path, index), each) for index, each in enumerate(_slices(leaf)))

    return jax.tree.map_with_path(lambda path, leaf: sliced(path_name(path), leaf), params, is_leaf=is_structured)


def _slices(leaf: Any) -> list[Any]:
    """Each keeps the sharding of the other axes. A mesh axis that split the stack then holds every slice."""
    own = None
    if sharding := sharding_of(leaf):
        own = split(sharding, *axes_of(sharding, leaf.ndim)[1:])
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return [jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype, sharding=own)] * leaf.shape[0]
    leaf = place(leaf, own and split(own, (), *axes_of(own, leaf.ndim - 1)))
    return [place(leaf[index], own) for index in range(len(leaf))]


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
