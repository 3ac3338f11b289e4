"""What each `--method` takes, and the optimizers of the baselines that RobustDLRT's paper compares with."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import optax

from robustlr import optim, regularizers
from robustlr._linalg import orthonormalize, precise, project
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.options import refuse
from robustlr.training._optimizers import FIRST_ORDER, inner_optimizer
from robustlr.weights import Factors, Usage, factors_in, is_structured

ADAPTIVE = "robust-dlrt", "dlrt"

_FACTORS = "rank", "compression", "start"
_CYCLES = "coefficient_steps", "settle", "moments", "idle_pass", "regularize_ends"
# Each method's own options.
OPTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(ADAPTIVE, (*_FACTORS, "tolerance", "beta", *_CYCLES)),
    "dense": (),
    "full-rank": ("beta",),
    "cayley": (),
    "projected": (),
    "simultaneous": (*_FACTORS, "beta"),
    "condlr": (*_FACTORS, "band"),
    "svd-prune": (*_FACTORS, "tolerance", "sparsity"),
}
_RETRACTIONS = {"cayley": "cayley", "projected": "qr"}


def has_factors(method: str) -> bool:
    return "rank" in OPTIONS[method]


def truncates(method: str) -> bool:
    return "tolerance" in OPTIONS[method]


def unused_options(method: str) -> list[str]:
    return list(dict.fromkeys(name for names in OPTIONS.values() for name in names if name not in OPTIONS[method]))


def check_options(config: Any) -> None:
    refuse(config, unused_options(config.method), f"has no meaning with --method {config.method}. Leave one out.")
    if config.method in ("condlr", *_RETRACTIONS) and config.optimizer != "sgd":
        raise ValueError(f"--method {config.method} is a form of momentum SGD. Give --optimizer sgd.")
    if config.method not in (*ADAPTIVE, "dense") and config.optimizer not in FIRST_ORDER:
        raise ValueError(f"--method {config.method} takes --optimizer adamw, muon or sgd, got {config.optimizer}.")


def check_kernels(method: str, kernels: Iterable[Usage]) -> None:
    if method in ("full-rank", *_RETRACTIONS) and (stacks := [k.stack for k in kernels if k.stack is not None]):
        raise ValueError(f"--method {method} cannot reach the layers of {stacks[0]!r}, which a scan slices.")


def baseline_optimizer(
    config: Any, steps: int, kernels: Sequence[str], hidden: Collection[str]
) -> optax.GradientTransformation:
    """That of any method but the adaptive ones. `hidden` is as in `inner_optimizer`."""
    if config.method == "condlr":
        return inner_optimizer(config, steps, functools.partial(optim.condlr, band=config.band))
    if config.method in _RETRACTIONS:

        def mask(params: PyTree) -> PyTree:
            return replace_leaves(params, {path: path in kernels[1:-1] for path in named_leaves(params)})

        rule = functools.partial(optim.stiefel, retraction=_RETRACTIONS[config.method], mask=mask)
        return inner_optimizer(config, steps, rule)
    inner = inner_optimizer(config, steps, hidden=hidden)
    if config.method == "svd-prune":
        return _penalized(inner, functools.partial(regularizers.svd_prune, sparsity=config.sparsity), factors_in)
    if config.method == "simultaneous" and config.beta:
        return _penalized(inner, lambda weight: config.beta * regularizers.spectral(weight.S), factors_in)
    if config.method == "full-rank":

        def chosen(params: PyTree) -> dict[str, jax.Array]:
            return {path: leaf for path, leaf in named_leaves(params).items() if path in kernels}

        return _penalized(inner, lambda kernel: config.beta * regularizers.spectral(kernel), chosen)
    return inner


@jax.jit(static_argnums=1)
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
