"""A trained model at a given size."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from robustlr._checks import check_choice, check_number, check_trainable, is_concrete
from robustlr._tree import PyTree, is_key, replace_leaves
from robustlr.compression._analysis import analyse
from robustlr.compression._batches import alike, read_batches
from robustlr.compression._ranks import MEASURES, Budget
from robustlr.compression._signals import OUTPUTS, Signal
from robustlr.weights import Usage, Where, check_dense, check_kernels, kernels, other_work, plan, survey, unstack


def compress(
    key: jax.Array,
    apply_fn: Callable[..., Any],
    params: PyTree,
    batches: Iterable[Any],
    *,
    compression: float,
    measure: str = "parameters",
    outputs: str | Callable[..., jax.Array] = "logits",
    where: Where = None,
) -> PyTree:
    """Makes a trained model small, from a few hundred of its inputs and no labels. Run the result with `factored`.

    Each kernel keeps the directions that its inputs take and that the outputs depend on, and each gets the rank that
    it is worth. That covers matrices, convolutions, embedding tables, scanned layers and experts. The result can be
    trained further, which wins back much of what was lost. This chooses shapes, so it does not run under `jit`.

    Args:
        key: A random key.
        apply_fn: The model in inference mode, `apply_fn(params, *inputs)`. Padding is ignored if the outputs do not
            depend on it, so multiply a language model's logits by its mask.
        params: Its trained parameters, and nothing else.
        batches: An iterable of inputs, in which a tuple stands for several arguments. Give them one shape if you can:
            each shape is compiled, and the last stage reads only those of the commonest.
        compression: The least share of the whole model to remove. A matrix counts as it ships, with its core
            folded into a basis.
        measure: What that is a share of: `"parameters"` or `"multiply_adds"`.
        outputs: What to keep. `"logits"` keeps the softmax along the last axis. `"values"` keeps the numbers
            themselves, as for features or regression, and also holds for a single output or several arrays. A
            function `outputs(result, *inputs)` is your own loss, to be summed.
        where: The kernels that may be factorised, as in `factorize`. By default all.

    Returns:
        `params` with `LowRank` and `Tucker` weights at exactly their ranks. Kernels that are worth keeping stay dense.

    Raises:
        ValueError: At once, if the model cannot get that small. The message gives the most that can be removed.

    Examples:
        The inputs vary in 4 of 64 directions, so little of the kernel is needed:

        >>> keys = jax.random.split(jax.random.key(0), 4)
        >>> model, params = lambda w, x: x @ w, jax.random.normal(keys[0], (64, 64))
        >>> x = jax.random.normal(keys[1], (512, 4)) @ jax.random.normal(keys[2], (4, 64))
        >>> small = robustlr.compress(keys[3], model, params, [x], compression=0.85, outputs="values")
        >>> small.S.shape, bool(jnp.linalg.norm(x @ small.dense() - x @ params) < 0.01 * jnp.linalg.norm(x @ params))
        ((4, 4), True)

    References:
        Wang, Grosse, Fidler and Zhang, "EigenDamage", ICML 2019, weighs a kernel by its Kronecker-factored Fisher
        matrix. Wang, Zheng, Wan and Zhang, "SVD-LLM", ICLR 2025, weighs the inputs alone. The gradients without
        labels, the choice of ranks, and the forms for tables and convolutions are ours.
    """
    if not is_key(key) and getattr(key, "shape", None) != (2,):
        raise TypeError(f"key must be a random key such as jax.random.key(0), got {type(key).__name__}.")
    check_number("compression", compression, below=1)
    check_choice("measure", measure, MEASURES)
    if not callable(outputs):
        check_choice("outputs", outputs, OUTPUTS)
    if isinstance(compression, jax.core.Tracer) or not is_concrete(key):
        raise TypeError("compress chooses shapes, so it needs concrete values. Call it outside jit.")
    check_trainable(params)
    taken = read_batches(batches)
    inputs = alike(taken)[0].inputs
    budget = candidates(apply_fn, params, inputs, measure=measure, where=where)
    budget.check_reaches(compression)
    if (size := (1 - compression) * budget.dense) >= budget.dense:
        return params
    analysis = analyse(key, Signal(apply_fn, outputs), params, taken, budget.usages)
    factors = analysis.factors(budget.ranks(analysis.worths(), size))
    return replace_leaves(unstack(params, map(budget.usages.__getitem__, factors)), factors)


def candidates(
    apply_fn: Callable[..., Any],
    params: PyTree,
    inputs: Sequence[Any],
    *,
    measure: str = "parameters",
    where: Where = None,
) -> Budget:
    """The kernels that `compress` may factorise, and the sizes that the model can then have."""
    check_dense(params)
    usages = survey(apply_fn, params, inputs)
    by_path: dict[str, Usage] = kernels(usages)
    layers = plan(usages, None, (lambda layer: True) if where is None else where)
    chosen = {layer.path: by_path[layer.path] for layer in layers if layer.reason is None}
    chosen = {path: usage for path, usage in chosen.items() if not usage.in_while}  # No gradient could weigh them.
    check_kernels(params, chosen.values())
    if measure == "parameters":
        dense = sum(math.prod(usage.shape) for usage in usages)
    else:
        dense = sum(layer.dense_multiply_adds for layer in layers) + other_work(apply_fn, params, inputs)
    return Budget(chosen, dense, measure)
