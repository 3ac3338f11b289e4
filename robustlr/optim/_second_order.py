"""SNOpt and GTSONO: two rules for a step in the eigenbasis of each layer's Kronecker factors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_number, check_trainable
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.optim._curvature import Curvature
from robustlr.optim._eigenbasis import LayerState
from robustlr.optim._game import Game, check_players_in_step, check_rate, rate_at
from robustlr.optim._layer_matrices import Block, Mask, find_blocks, masked_paths
from robustlr.weights import factors_in

# A rule takes a layer's state, its gradient in the eigenbasis and its weights. It gives the direction for w, and the
# direction for the adversary v or None.
Rule = Callable[[LayerState, jax.Array, jax.Array], tuple[jax.Array, jax.Array | None]]


class KroneckerState(NamedTuple):
    """The state of `snopt` and `gtsono`.

    Attributes:
        count: The steps so far.
        layers: For each kernel's path its bases, curvature and adversary, in a form that is not public.
        batch_size: The batch size at the last refresh.
        failures: How often a layer's refresh was not finite, and its old basis was kept.
        nonconcave: The share of the adversary's directions whose curvature exceeds r_v + eps_v. There the game is
            not concave in v, which the paper's proof assumes and training does not need.
    """

    count: jax.Array  # type: ignore[assignment]
    layers: dict[str, LayerState]
    batch_size: jax.Array
    failures: jax.Array
    nonconcave: jax.Array


def snopt(
    learning_rate: optax.ScalarOrSchedule,
    *,
    damping: Scalar = 0.05,
    weight_decay: Scalar = 0.0,
    coupled_decay: bool = False,
    alpha: Scalar = 0.75,
) -> optax.GradientTransformationExtraArgs:
    """SNOpt, a second-order optimizer that was made for neural ODEs and suits any network.

    In the eigenbasis of a layer's curvature the step is -learning_rate G / (S + damping), entry by entry. G is the
    gradient, and S a running mean of N G^2 for batches of N examples.

    `update(grads, state, params, *, curvature=None)` refreshes the bases from a `grad_and_curvature`; None keeps them.
    Pass one at the first step, and then every hundred or so. Parameters that have had none take plain gradient steps,
    as norms' scales, embeddings and the biases of factorised kernels always do. To train factorised weights, wrap this
    in `dlrt`.

    Args:
        learning_rate: A number or a schedule; the paper's are 0.01 to 0.02.
        damping: Added to the curvature.
        weight_decay: Of each layer's kernel and bias.
        coupled_decay: Whether the decay is preconditioned with the gradient. The authors add it afterwards.
        alpha: The share of S that each step keeps.

    Examples:
        >>> params, loss = {"kernel": jnp.zeros((1, 1))}, lambda params: (jnp.ones((1, 1)) @ params["kernel"]).mean()
        >>> grads, curvature = robustlr.optim.grad_and_curvature(loss, batch_size=1)(params)
        >>> optimizer = robustlr.optim.snopt(1.0, damping=0.25)
        >>> updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params, curvature=curvature)
        >>> print(np.array(updates["kernel"]).round(3))  # G = S = 1
        [[-0.8]]

    References:
        Liu, Chen and Theodorou, "Second-Order Neural ODE Optimizer", NeurIPS 2021. We follow the authors' code.
    """
    check_number("damping", damping, positive=True)
    check_number("weight_decay", weight_decay)
    return _kronecker(learning_rate, alpha, _one_player(damping, weight_decay, coupled_decay))


def gtsono(
    learning_rate: optax.ScalarOrSchedule,
    *,
    r_u: Scalar = Game.r_u,
    r_v: Scalar = Game.r_v,
    eps_u: Scalar = Game.eps_u,
    eps_v: Scalar = Game.eps_v,
    alpha: Scalar = 0.75,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """GTSONO, a second-order optimizer in which an adversary v plays against the weights u.

    It takes Newton steps towards the saddle of loss(u + v) + r_u |u|^2 / 2 - r_v |v|^2 / 2, minimised over u and
    maximised over v. The parameters hold w = u + v, and the state holds v; see `adversary`. Use it as you would
    `snopt`, and put it last in a chain: a later transform that changes its updates is refused.

    With the default damping, w follows `snopt(learning_rate, **matched_snopt())` exactly, so the game alone adds no
    robustness.

    Args:
        learning_rate: A number or a schedule, for both players.
        r_u: The regularisation of the weights u.
        r_v: That of the adversary v. It must be the larger, unless both are 0.
        eps_u: The damping of u.
        eps_v: The damping of v, such that r_v + eps_v > r_u + eps_u > 0.
        alpha: As in `snopt`.
        mask: As in Optax, booleans like the parameters or a function that gives them: the kernels that, with their
            biases, get an adversary. By default all. For c-GTSONO, choose the convolutions.

    Examples:
        >>> params, loss = {"kernel": jnp.zeros((1, 1))}, lambda params: (jnp.ones((1, 1)) @ params["kernel"]).mean()
        >>> grads, curvature = robustlr.optim.grad_and_curvature(loss, batch_size=1)(params)
        >>> optimizer = robustlr.optim.gtsono(1.0)
        >>> updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params, curvature=curvature)
        >>> print(np.array(updates["kernel"]).round(3))  # The step of snopt with a damping of 0.05.
        [[-0.952]]

    References:
        Theodoropoulos, Liu, Chen, Saravanos and Theodorou, "A Robust Differential Neural ODE Optimizer", ICLR 2024. Its
        equations and code were not available, so every formula here is our reconstruction.
    """
    game = Game(r_u, r_v, eps_u, eps_v)
    alone = _one_player(game.a, r_u, coupled=True)

    def rule(layer: LayerState, gradient: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        if layer.adversary is None:
            return alone(layer, gradient, weights)
        u, v = layer.rotate_in(weights - layer.adversary), layer.rotate_in(layer.adversary)
        dw, dv = game.newton_step(layer.table, gradient, u, v)
        return layer.rotate_out(dw), layer.rotate_out(dv)

    return _kronecker(learning_rate, alpha, rule, lambda params, blocks: masked_paths(mask, params, blocks), game.b)


def matched_snopt(
    *, r_u: Scalar = Game.r_u, r_v: Scalar = Game.r_v, eps_u: Scalar = Game.eps_u, eps_v: Scalar = Game.eps_v
) -> dict[str, Any]:
    """The options at which `snopt` has the same fixed points as `gtsono` has with these arguments.

    With a = r_u + eps_u and b = r_v + eps_v, the damping is a b / (b - a) and the coupled weight decay is r_u r_v /
    (r_v - r_u). If eps_u / r_u = eps_v / r_v and there is no mask, the two also take the same steps. This is our own
    derivation.

    Returns:
        Keyword arguments for `snopt`.

    Examples:
        >>> robustlr.optim.matched_snopt(r_u=1.0, r_v=2.0, eps_u=1.0, eps_v=2.0)
        {'damping': 4.0, 'weight_decay': 2.0, 'coupled_decay': True}
    """
    game = Game(r_u, r_v, eps_u, eps_v)
    decay = r_u * r_v / (r_v - r_u + (r_v == 0))
    return {"damping": game.a * game.b / (game.b - game.a), "weight_decay": decay, "coupled_decay": True}


def _one_player(damping: Scalar, decay: Scalar, coupled: bool) -> Rule:
    def rule(layer: LayerState, gradient: jax.Array, weights: jax.Array) -> tuple[jax.Array, None]:
        inside, outside = (layer.rotate_in(weights), 0) if coupled else (0, weights)
        return -layer.rotate_out((gradient + decay * inside) / (layer.table + damping)) - decay * outside, None

    return rule


def _kronecker(
    learning_rate: optax.ScalarOrSchedule,
    alpha: Scalar,
    rule: Rule,
    opposed: Callable[[PyTree, dict[str, Block]], list[str]] = lambda params, blocks: [],
    concave_below: Scalar = jnp.inf,
) -> optax.GradientTransformationExtraArgs:
    check_rate(learning_rate)
    check_number("alpha", alpha, below=1)

    def init(params: PyTree) -> KroneckerState:
        check_trainable(params)
        if factors_in(params):
            raise ValueError("params has factorised weights. To train their cores, wrap the optimizer in optim.dlrt.")
        if not (blocks := find_blocks(params)):
            raise ValueError("params has no kernel, an array of two or more axes, so there is no curvature to use.")
        leaves, with_adversary = named_leaves(params), opposed(params, blocks)

        def first(block: Block) -> LayerState:
            table, adversary = (jnp.zeros_like(block.matrix(leaves)) for _ in range(2))
            return LayerState.first(table, adversary if block.kernel in with_adversary else None)

        count, batch_size, failures, nonconcave = (jnp.zeros((), dtype) for dtype in ["int32", "float32"] * 2)
        return KroneckerState(count, {path: first(b) for path, b in blocks.items()}, batch_size, failures, nonconcave)

    def update(
        grads: PyTree, state: KroneckerState, params: PyTree = None, *, curvature: Curvature | None = None, **_: Any
    ) -> tuple[PyTree, KroneckerState]:
        if params is None:
            raise ValueError("snopt and gtsono need the parameters: call update(grads, state, params).")
        blocks, weights, gradients = find_blocks(params), named_leaves(params), named_leaves(grads)
        _check_fits("state", {path: layer.table.shape for path, layer in state.layers.items()}, blocks)
        if with_adversary := [path for path, layer in state.layers.items() if layer.adversary is not None]:
            check_players_in_step("gtsono", with_adversary)
        if curvature is not None:
            state = _refresh(state, curvature, blocks)
        rate, layers = rate_at(learning_rate, state.count), {}
        updates = {path: (-rate * gradient).astype(gradient.dtype) for path, gradient in gradients.items()}
        for path, block in blocks.items():
            layer, gradient = state.layers[path], block.matrix(gradients)
            rotated = layer.rotate_in(layer.known * gradient)
            table = alpha * layer.table + (1 - alpha) * state.batch_size * jnp.square(rotated)
            layer = layer._replace(table=table.astype(layer.table.dtype))
            dw, dv = rule(layer, rotated, layer.known * block.matrix(weights))
            updates |= block.leaves(rate * jnp.where(layer.known, dw, -gradient), gradients)
            if dv is not None:
                layer = layer._replace(adversary=layer.adversary + (rate * layer.known * dv).astype(dv.dtype))
            layers[path] = layer
        beyond = [layer.table > concave_below for layer in layers.values() if layer.adversary is not None]
        share = sum(part.sum(dtype="float32") for part in beyond) / max(sum(part.size for part in beyond), 1)
        count = optax.safe_increment(state.count)
        return replace_leaves(grads, updates), state._replace(count=count, layers=layers, nonconcave=jnp.float32(share))

    return optax.GradientTransformationExtraArgs(init, update)


def _refresh(state: KroneckerState, curvature: Curvature, blocks: dict[str, Block]) -> KroneckerState:
    if not isinstance(curvature, Curvature):
        raise TypeError(f"curvature must come from optim.grad_and_curvature, got {type(curvature).__name__}.")
    _check_fits("curvature", {p: (len(A), len(curvature.outputs[p])) for p, A in curvature.inputs.items()}, blocks)
    layers, failures = {}, state.failures
    for path, layer in state.layers.items():
        layers[path], failed = layer.refreshed(curvature.inputs[path], curvature.outputs[path], curvature.rows[path])
        failures += failed
    return state._replace(layers=layers, batch_size=curvature.batch_size, failures=failures)


def _check_fits(name: str, shapes: dict[str, tuple[int, ...]], blocks: dict[str, Block]) -> None:
    for path in sorted({*shapes, *blocks}):
        expected = (blocks[path].n_in + 1, blocks[path].n_out) if path in blocks else None
        if shapes.get(path) != expected:
            raise ValueError(
                f"{name} was made for other parameters: at {path!r} it has {shapes.get(path)}, where the kernel and "
                f"its bias need {expected}."
            )
