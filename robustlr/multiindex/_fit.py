"""Trains chosen parts of a two-layer network on the squared error, under attack or not."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_choice, check_integer, check_number, is_concrete
from robustlr.multiindex._arrays import examples
from robustlr.multiindex._attacks import check_attack, perturbation
from robustlr.multiindex._network import TwoLayer

Examples = tuple[jax.Array, jax.Array]

TRAINED = {"output": ("a",), "biases": ("a", "b"), "all": ("a", "b", "W")}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fit:
    """A trained network.

    Attributes:
        network: After the last step.
        losses: `[steps]`: each batch's mean squared error under the training attack, before its step.
        optimizer_state: To go on with.
        skipped: How many steps changed nothing, as their loss or update was not finite.
    """

    network: TwoLayer
    losses: jax.Array
    optimizer_state: optax.OptState
    skipped: jax.Array


def fit(
    key: jax.Array,
    network: TwoLayer,
    data: Examples | Callable[[jax.Array, int], Examples],
    *,
    eps: Scalar,
    optimizer: optax.GradientTransformation,
    steps: int,
    batch_size: int = 256,
    train: str = "output",
    bound: Scalar | None = None,
    attack: str = "strong",
    attack_steps: int = 5,
    optimizer_state: optax.OptState | None = None,
) -> Fit:
    """Minimises the L2 adversarial risk from a given start. `two_phase` chooses the start and the optimizer too.

    A step finds each example's worst perturbation, holds it fixed, applies `optimizer`, and projects a on its ball.
    With `train="output"` and the exact attack the problem is convex.

    Args:
        key: Decides the batches.
        network: The start.
        data: A pair of x `[examples, d]` and y `[examples]`, or a function `data(key, count)` that draws a fresh pair
            for each step, such as a teacher's `sample`.
        eps: The radius. At 0 this is standard training.
        optimizer: Any Optax transform. It sees a dict of the trained arrays, and its `update` is offered the batch's
            `value`, `grad` and `value_fn` at the fixed perturbations.
        steps: The number of steps.
        batch_size: Batches are drawn with replacement. If `data` has no more examples than this, each step uses them
            all.
        train: `"output"` trains a alone, `"biases"` a and b, and `"all"` W too. The rest stay bit for bit.
        bound: The paper's r_a: a stays within the norm `bound / sqrt(neurons)`.
        attack: See `worst_case`.
        attack_steps: The steps of each of its searches.
        optimizer_state: That of an earlier `Fit`, to go on from it with a new key.

    Examples:
        >>> network = robustlr.multiindex.TwoLayer(W=jnp.array([[1.0, 0.0]]), b=jnp.zeros(1), a=jnp.ones(1))
        >>> data, sgd = (jnp.array([[1.0, 0.0]]), jnp.array([3.0])), optax.sgd(0.25)
        >>> result = robustlr.multiindex.fit(jax.random.key(0), network, data, eps=0.0, optimizer=sgd, steps=20)
        >>> print(np.array(result.network.a).round(2))
        [3.]
    """
    if not isinstance(network, TwoLayer):
        raise TypeError(f"network must be a TwoLayer, got {type(network).__name__}.")
    check_fit(optimizer, steps, batch_size, train, bound, attack)
    check_integer("attack_steps", attack_steps)
    draw = _batches(data, batch_size)
    check_attack(network, jax.eval_shape(draw, key)[0], eps=eps, norm="l2", attack=attack, steps=attack_steps)
    perturb = functools.partial(perturbation, eps=eps, norm="l2", attack=attack, steps=attack_steps)
    transform, attacked = optax.with_extra_args_support(optimizer), not is_concrete(eps) or eps > 0

    def within_bound(params: dict[str, jax.Array]) -> dict[str, jax.Array]:
        if bound is None:
            return params
        return params | {"a": optax.projections.projection_l2_ball(params["a"], bound / len(network.a) ** 0.5)}

    def step(carry: tuple[dict[str, jax.Array], Any], key: jax.Array) -> tuple[Any, Any]:
        (params, state), (batch_key, attack_key) = carry, jax.random.split(key)
        x, y = draw(batch_key)
        if attacked:
            x = x + perturb(attack_key, dataclasses.replace(network, **params), x, y)

        def loss(params: dict[str, jax.Array]) -> jax.Array:
            return jnp.mean((dataclasses.replace(network, **params)(x) - y) ** 2)

        value, grads = jax.value_and_grad(loss)(params)
        updates, state = transform.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        finite = jnp.isfinite(value + optax.tree.norm(updates))
        after = within_bound(optax.apply_updates(params, updates)), state
        return optax.tree.where(finite, after, carry), (value, finite)

    params = within_bound({name: getattr(network, name) for name in TRAINED[train]})
    state = transform.init(params) if optimizer_state is None else optimizer_state
    end: Any = jax.lax.scan(step, (params, state), jax.random.split(key, steps))
    (params, state), (losses, finite) = end
    return Fit(dataclasses.replace(network, **params), losses, state, jnp.sum(~finite))


def check_fit(optimizer: Any, steps: int, batch_size: int, train: str, bound: Scalar | None, attack: str) -> None:
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be an Optax optimizer such as optax.adam(1e-2), got {optimizer!r}.")
    check_integer("steps", steps)
    check_integer("batch_size", batch_size)
    check_choice("train", train, TRAINED)
    if bound is not None:
        check_number("bound", bound, positive=True)
    if attack == "exact" and train == "all":
        raise ValueError("The exact attack needs parallel features, and train='all' moves them. Use attack='strong'.")


def _batches(data: Any, size: int) -> Callable[[jax.Array], Examples]:
    if callable(data):
        return lambda key: examples(*data(key, size))
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"data must be a pair (x, y) or a function such as teacher.sample, got {type(data).__name__}.")
    x, y = examples(*data)

    def draw(key: jax.Array) -> Examples:
        rows = jax.random.randint(key, (size,), 0, len(x)) if size < len(x) else slice(None)
        return x[rows], y[rows]

    return draw
