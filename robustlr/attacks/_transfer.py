"""The black-box attack by transfer from another model."""

import dataclasses
from collections.abc import Callable

import jax

from robustlr._tree import PyTree
from robustlr.attacks._precision import full_precision
from robustlr.attacks._problem import ApplyFn, AttackResult, pose
from robustlr.attacks._robustdlrt import max_normalized_fgsm
from robustlr.attacks._threat import Bounds


@full_precision
def transfer(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str,
    eps: float | jax.Array,
    source: tuple[ApplyFn, PyTree],
    attack: Callable[..., AttackResult] | None = None,
    bounds: Bounds = (0.0, 1.0),
    stochastic: bool = False,
) -> AttackResult:
    """Attacks another model, and shows the results to this one, which needs no gradient.

    If it breaks more than a white-box attack does, this model's gradients mislead.

    The arguments that are not listed here are those of `pgd`.

    Args:
        source: The other model's `(apply_fn, params)`. The RobustDLRT paper takes the dense baseline.
        attack: Any attack, with its options bound by `functools.partial`. Those that go on past the first wrong
            point transfer best, such as `pgd` with `keep="last"`. By default the paper's `max_normalized_fgsm`.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2], [0.55, 0.45]]), jnp.array([0, 0])
        >>> rounding = lambda w, x: jnp.round(100 * x) @ w  # Its gradient is zero.
        >>> robustlr.attacks.transfer(key, rounding, w, x, y, norm="linf", eps=0.1, source=(model, w)).robust.tolist()
        [True, False]
    """
    if not isinstance(source, tuple | list) or len(source) != 2 or not callable(source[0]):
        raise TypeError(f"source must be another model's (apply_fn, params), got {type(source).__name__}.")
    clean_key, attack_key, verdict_key = jax.random.split(key, 3)
    problem = pose(clean_key, apply_fn, params, x, y, norm, eps, bounds, stochastic)
    arguments = attack_key, source[0], source[1], x, y
    if attack is None:
        crafted = max_normalized_fgsm(*arguments, norm=norm, eps=eps, bounds=bounds, keep="last")
    else:
        crafted = attack(*arguments, norm=norm, eps=eps, bounds=bounds)
    logits = problem.answers(crafted.adversarial)
    result = problem.note(problem.unattacked(), crafted.adversarial, logits, "misclassified")
    return problem.concluded(verdict_key, dataclasses.replace(result, nonfinite_gradients=crafted.nonfinite_gradients))
