"""What the rewriter needs from a structured weight."""

import abc
from typing import Any, NoReturn

import jax

from robustlr._tree import PyTree
from robustlr.weights._site import Site


class Structured(abc.ABC):
    """A small pytree that stands in for one kernel among a model's parameters."""

    @abc.abstractmethod
    def dense(self) -> jax.Array:
        """The kernel as a plain array, in the shape that the model declared."""

    @abc.abstractmethod
    def _apply(self, site: Site, x: jax.Array) -> jax.Array:
        """What `site` would compute from `x` and the dense kernel, without forming that kernel."""

    def __jax_array__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} weight is not an array. Run the model through robustlr.factored (in NNX, call "
            "the Factored module or its methods, not a submodule), or on robustlr.densify(params)."
        )

    def __getitem__(self, index: Any) -> NoReturn:
        self.__jax_array__()


def is_structured(node: Any) -> bool:
    return isinstance(node, Structured)


def densify(params: PyTree) -> PyTree:
    """Replaces each structured weight by its plain kernel, so that the model runs without `factored`."""
    return jax.tree.map(lambda w: w.dense() if is_structured(w) else w, params, is_leaf=is_structured)


def misuse(path: str | None, what: str) -> ValueError:
    return ValueError(
        f"The factorised weight {path!r} {what}, which needs the dense kernel. Leave it out with "
        "factorize(..., where=...), or call the model on robustlr.densify(params)."
    )
