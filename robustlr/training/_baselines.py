"""The optimizers of the baselines that RobustDLRT's paper compares with."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import optax

from robustlr import optim, regularizers
from robustlr._compile import jit
from robustlr._linalg import orthonormalize, precise, project
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.options import LowRankOptions
from robustlr.weights import Factors, Usage, factors_in, is_structured

_RETRACTIONS = {"cayley": "cayley", "projected": "qr"}


def check_kernels(method: str, kernels: Iterable[Usage]) -> None:
    if method in ("full-rank", *_RETRACTIONS) and (stacks := [k.stack for k in kernels if k.stack is not None]):
        raise ValueError(f"--method {method} cannot reach the layers of {stacks[0]!r}, which a scan slices.")


def baseline_optimizer(
    options: LowRankOptions, inner: Callable[..., optax.GradientTransformation], kernels: Sequence[str]
) -> optax.GradientTransformation:
    """That of any method but the adaptive ones. `inner` is `inner_optimizer` with its options and steps given."""
    if options.method == "condlr":
        return inner(functools.partial(optim.condlr, band=options.band))
    if options.method in _RETRACTIONS:

        def mask(params: PyTree) -> PyTree:
            return replace_leaves(params, {path: path in kernels[1:-1] for path in named_leaves(params)})

        rule = functools.partial(optim.stiefel, retraction=_RETRACTIONS[options.method], mask=mask)
        return inner(rule)
    if options.method == "svd-prune":
        return _penalized(inner(), functools.partial(regularizers.svd_prune, sparsity=options.sparsity), factors_in)
    if options.method == "simultaneous" and options.beta:
        return _penalized(inner(), lambda weight: options.beta * regularizers.spectral(weight.S), factors_in)
    if options.method == "full-rank":

        def chosen(params: PyTree) -> dict[str, jax.Array]:
            return {path: leaf for path, leaf in named_leaves(params).items() if path in kernels}

        return _penalized(inner(), lambda kernel: options.beta * regularizers.spectral(kernel), chosen)
    return inner()


@functools.partial(jit, static_argnums=1)
@precise
def with_orthonormal_bases(params: PyTree, paths: frozenset[str]) -> PyTree:
    """The same kernels, in the form whose cores have their singular values."""

    def again(weight: Factors) -> Factors:
        U, V = orthonormalize(weight.U), orthonormalize(weight.V)
        return dataclasses.replace(weight, U=U, S=project(weight.S, weight.U.T @ U, weight.V.T @ V), V=V)

    return replace_leaves(params, {path: again(factors_in(params)[path]) for path in paths}, is_structured)


def _penalized(
    inner: optax.GradientTransformation,
    penalty: Callable[[Any], jax.Array],
    weights: Callable[[PyTree], dict[str, Any]],
) -> optax.GradientTransformation:
    gradient = jax.grad(lambda params: sum(map(penalty, weights(params).values()), 0.0))
    return optax.chain(optax.stateless(lambda grads, params: optax.tree.add(grads, gradient(params))), inner)
