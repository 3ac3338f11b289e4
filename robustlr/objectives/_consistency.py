"""Methods that add to the clean loss a distance between the answers on clean and on adversarial inputs."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from robustlr._checks import Scalar, check_choice, check_integer, check_number
from robustlr.attacks import check_logits
from robustlr.objectives._method import Method, Scheduled, Step, Terms, at, check_scheduled

# Takes the clean and the adversarial logits, and gives their distance summed over the batch.
Distance = Callable[[jax.Array, jax.Array], jax.Array]

_NUDGE = 0.001  # The noise on TRADES's starting point. At the clean input the KL divergence's gradient is zero.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TRADES(Method):
    """The clean loss plus beta KL(p(x) | p(u)), where p is the softmax and u maximises that divergence.

    Attributes:
        beta: A number or a schedule. The paper has 6 on CIFAR-10 and 1 on MNIST.
        steps: The attack's steps; `"fast-trades"` has one.
        step: Their length in radii. By default 2.5 / steps, and at most 1.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> objective = robustlr.objectives.Objective(robustlr.objectives.TRADES(beta=6.0), eps=0.1)
        >>> _, _, info = objective.grad(key, model, w, objective.init(x), x, y)
        >>> print(np.abs(info.adversarial - x).round(2))
        [[0.1 0.1]]

    References:
        Zhang et al., "Theoretically Principled Trade-off between Robustness and Accuracy", 2019. We follow the authors'
        code. The single-step form is ours.
    """

    beta: Scheduled = 6.0
    steps: int = 10
    step: Scalar | None = None

    def __post_init__(self) -> None:
        check_scheduled("beta", self.beta)
        check_integer("steps", self.steps)
        if self.step is not None:
            check_number("step", self.step)

    def _terms(self, step: Step) -> Terms:
        x = step.threat.x
        clean, start = step.probe(x), x + _NUDGE * jax.random.normal(step.key, x.shape, x.dtype)
        size = min(2.5 / self.steps, 1) if self.step is None else self.step
        u = step.climb(lambda logits: _divergence(clean, logits), start, size, self.steps)
        return _consistent(step, u, _divergence, at(self.beta, step.count))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GAT(Method):
    """Guided adversarial training: the clean loss plus weight |p(u) - p(x)|^2, where p is the softmax.

    u starts half a radius from x, in the direction of random signs. It takes one step up the loss plus that same term.

    Attributes:
        weight: A number or a schedule. The paper has 10 on CIFAR-10 and 15 on MNIST.
        alternate: Whether the attack has the term on every other step only, as on CIFAR-10.
        variant: `"original"`, or `"elle"` for the version in ELLE's code: signs of a whole radius, the term in every
            attack, no projection (so it reaches two radii), and the loss at u in place of the clean one.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> objective = robustlr.objectives.Objective(robustlr.objectives.GAT(weight=0.0), eps=0.1)
        >>> _, _, info = objective.grad(key, model, w, objective.init(x), x, y)
        >>> round(float(info.loss), 3)  # Only the clean loss is left, log(1 + exp(-0.6)).
        0.437

    References:
        Sriramanan et al., "Guided Adversarial Attack for Evaluating and Enhancing Adversarial Defenses", 2020. We
        follow the authors' code.
    """

    weight: Scheduled = 10.0
    alternate: bool = True
    variant: str = "original"

    def __post_init__(self) -> None:
        check_scheduled("weight", self.weight)
        check_choice("variant", self.variant, ("original", "elle"))

    def _terms(self, step: Step) -> Terms:
        weight = at(self.weight, step.count)
        if self.variant == "elle":
            u = step.threat.clip(_guided(step, _squared_distance, weight, noise=1))
            return _consistent(step, u, _squared_distance, weight, loss_at_u=True)
        u = _guided(step, _squared_distance, weight * _guides(step, self.alternate), noise=0.5)
        return _consistent(step, step.threat.project(u), _squared_distance, weight)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NuAT(Method):
    """`GAT` with another distance: the nuclear norm of the logits' changes `[batch, classes]`, over the batch size.

    That norm couples the examples, so under `pmap` or `shard_map` each device has a norm of its own.

    Attributes:
        weight: A number or a schedule. The paper's rises from 0 to 4.5 over nine tenths of a run.
        alternate: As in `GAT`.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> objective = robustlr.objectives.Objective(robustlr.objectives.NuAT(weight=1.0), eps=0.1)
        >>> _, _, info = objective.grad(key, model, w, objective.init(x), x, y)
        >>> round(float(info.loss - jnp.linalg.norm(info.logits - model(w, x))), 3)  # The clean loss.
        0.437

    References:
        Sriramanan et al., "Towards Efficient and Effective Adversarial Training", 2021. We follow the authors' code.
    """

    weight: Scheduled = 4.5
    alternate: bool = True

    def __post_init__(self) -> None:
        check_scheduled("weight", self.weight)

    def _terms(self, step: Step) -> Terms:
        weight = at(self.weight, step.count)
        u = _guided(step, _nuclear_distance, weight * _guides(step, self.alternate), noise=0.5)
        return _consistent(step, step.threat.project(u), _nuclear_distance, weight)


def _consistent(step: Step, u: jax.Array, distance: Distance, weight: Scalar, *, loss_at_u: bool = False) -> Terms:
    clean, (logits, model_state) = step.train(step.threat.x)[0], step.train(u)
    check_logits(logits, len(u))  # Needed even with a custom loss: the softmax of a single logit is constant.
    loss = step.losses(logits if loss_at_u else clean).mean() + weight * distance(clean, logits) / len(u)
    return Terms(loss, logits, model_state, u)


def _guides(step: Step, alternate: bool) -> jax.Array | bool:
    return step.count % 2 == 0 if alternate else True


def _guided(step: Step, distance: Distance, weight: Scalar, *, noise: float) -> jax.Array:
    threat, clean = step.threat, step.probe(step.threat.x)
    signs = threat.steepest(jax.random.rademacher(step.key, threat.x.shape, threat.x.dtype))
    start = threat.clip(threat.x + noise * threat.eps * signs)
    return step.ascend(lambda logits: step.losses(logits).sum() + weight * distance(clean, logits), start, 1)


def _divergence(clean: jax.Array, logits: jax.Array) -> jax.Array:
    log_p = jax.nn.log_softmax(clean)
    return jnp.sum(jnp.exp(log_p) * (log_p - jax.nn.log_softmax(logits)))


def _squared_distance(clean: jax.Array, logits: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(jax.nn.softmax(logits) - jax.nn.softmax(clean)))


def _nuclear_distance(clean: jax.Array, logits: jax.Array) -> jax.Array:
    """Only singular values are differentiated: the derivative of the vectors is not finite where two coincide."""
    difference = logits - clean
    if any(jax.typeof(difference).sharding.spec):
        difference = jax.sharding.reshard(difference, PartitionSpec())
    return jnp.linalg.svd(difference, compute_uv=False).sum()
