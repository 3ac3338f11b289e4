"""Methods that train on perturbed inputs. Sizes of steps and of noise are in radii."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robustlr._checks import Scalar, check_integer, check_number, is_concrete
from robustlr._linalg import widen
from robustlr.attacks import Threat, by_largest, check_labels, check_logits, choose, each, finite_part
from robustlr.objectives._method import Method, Step, Terms


class Clean(Method):
    """Standard training."""

    def _terms(self, step: Step) -> Terms:
        return step.trained_on(step.threat.x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FGSM(Method):
    """Training on one step from a random start s: u = s + step eps sign(g(s)), for the loss's input gradient g.

    In L2 the gradient's unit vector replaces its sign. The defaults are plain FGSM. `"rs-fgsm"` (Wong et al., 2020) is
    `FGSM(noise=1, step=1.25)`, and `"n-fgsm"` (de Jorge et al., 2022) is
    `FGSM(noise=2, clip_noise=True, project=False)`, which reaches three radii.

    Attributes:
        noise: How far the uniform start may be, in radii.
        clip_noise: Whether to clip the start to the bounds. For pixels at a bound, a long step then always ends at
            a corner of the box, and the model never sees the inside.
        step: The step's length, in radii.
        project: Whether to project the point on the ball. It is always clipped to the bounds.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> objective = robustlr.objectives.Objective(robustlr.objectives.FGSM(step=0.5), eps=0.1)
        >>> _, _, info = objective.grad(key, model, w, objective.init(x), x, y)
        >>> print(np.array(info.adversarial).round(2))
        [[0.75 0.25]]

    References:
        Goodfellow, Shlens and Szegedy, "Explaining and Harnessing Adversarial Examples", 2015.
    """

    noise: Scalar = 0.0
    clip_noise: bool = False
    step: Scalar = 1.0
    project: bool = True

    def __post_init__(self) -> None:
        check_number("noise", self.noise)
        check_number("step", self.step)

    def _attack(self, step: Step) -> jax.Array:
        threat = step.threat
        start = threat.x if is_concrete(self.noise) and not self.noise else step.noise(self.noise)
        u = step.ascend(step.losses, threat.clip(start) if self.clip_noise else start, self.step)
        return threat.project(u) if self.project else threat.clip(u)

    def _terms(self, step: Step) -> Terms:
        return step.trained_on(self._attack(step))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PGD(Method):
    """Training on the point that projected gradient ascent reaches from a random start; see `attacks.pgd`.

    Attributes:
        steps: The number of steps.
        step: Each step's length in radii. By default 2.5 / steps.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> objective = robustlr.objectives.Objective(robustlr.objectives.PGD(steps=5), eps=0.1)
        >>> _, _, info = objective.grad(key, model, w, objective.init(x), x, y)
        >>> print(np.array(info.adversarial).round(2))
        [[0.7 0.3]]

    References:
        Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", 2018.
    """

    steps: int = 10
    step: Scalar | None = None

    def __post_init__(self) -> None:
        check_integer("steps", self.steps)
        if self.step is not None:
            check_number("step", self.step)

    def _attack(self, step: Step) -> jax.Array:
        size = 2.5 / self.steps if self.step is None else self.step
        return step.climb(step.losses, step.threat.clip(step.noise(1)), size, self.steps)

    def _terms(self, step: Step) -> Terms:
        return step.trained_on(self._attack(step))


@dataclasses.dataclass(frozen=True)
class Free(Method):
    """Free training: one backward pass gives both the parameters' gradient and the attack's next step.

    Take several steps on each batch, eight in the paper, with an optimizer update after each. The perturbation is in
    the objective's state and carries over to the next batch, so all batches must have one shape.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> objective = robustlr.objectives.Objective(robustlr.objectives.Free(), eps=0.1)
        >>> _, state, _ = objective.grad(key, model, w, objective.init(x), x, y)
        >>> print(np.array(state.perturbation).round(2))
        [[-0.1  0.1]]

    References:
        Shafahi et al., "Adversarial Training for Free!", 2019.
    """

    def _terms(self, step: Step) -> Terms:
        x, carried = step.threat.x, step.carried
        if carried is None or carried.shape != x.shape:
            raise ValueError(
                f"Free training needs batches of the shape that init was given, {jnp.shape(carried)}; got {x.shape}. "  # type: ignore[arg-type]
                "Drop an epoch's last partial batch."
            )
        fixed = jax.lax.stop_gradient(carried)
        # `carried - fixed` is zero. It lets the gradient reach `carried` even where the projection clips.
        return step.trained_on(step.threat.project(x + fixed) + (carried - fixed))

    def _first_carried(self, x: jax.Array) -> jax.Array:
        return widen(jnp.zeros_like(x))

    def _carry(self, threat: Threat, adversarial: jax.Array, gradient: Any) -> jax.Array:
        return threat.project(adversarial + threat.eps * threat.steepest(finite_part(gradient)[0])) - threat.x


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdvMixUp(Method):
    """Training on x + t reach delta, for the attack's perturbation delta and a uniform t in [0, 1] for each example.

    The label is mixed by the same t: by default from the true label at x to the uniform one at the far end. The loss is
    the cross-entropy with those soft labels, whatever the objective's own.

    Attributes:
        attack: An `FGSM` or a `PGD`.
        reach: How many times the attack's perturbation the far point is from x.
        near_smoothing: The label smoothing at x.
        far_smoothing: That at the far point; 1 is the uniform label.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> objective = robustlr.objectives.Objective(robustlr.objectives.AdvMixUp(reach=2.0), eps=0.1)
        >>> _, _, info = objective.grad(key, model, w, objective.init(x), x, y)
        >>> bool(0.6 <= info.adversarial[0, 0] <= 0.8)  # Between x and two radii from it.
        True

    References:
        Lee, Lee and Yoon, "Adversarial Vertex Mixup: Toward Better Adversarially Robust Generalization", 2020. This is
        our version, from the description by ELLE's authors.
    """

    attack: FGSM | PGD = dataclasses.field(default_factory=FGSM)
    reach: Scalar = 2.0
    near_smoothing: Scalar = 0.0
    far_smoothing: Scalar = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.attack, FGSM | PGD):
            raise TypeError(f"attack must be an FGSM or a PGD of robustlr.objectives, got {self.attack!r}.")
        check_number("reach", self.reach)
        for name in ("near_smoothing", "far_smoothing"):
            check_number(name, getattr(self, name), below=1 + 1e-9)

    def _terms(self, step: Step) -> Terms:
        x = step.threat.x
        far = step.threat.clip(x + self.reach * (self.attack._attack(step) - x))
        share = jax.random.uniform(jax.random.fold_in(step.key, 2), (len(x),), x.dtype)
        u = x + each(share, x) * (far - x)
        logits, model_state = step.train(u)
        check_logits(logits, len(u))
        check_labels(step.y, len(u), logits.shape[1])
        smoothing = self.near_smoothing + share[:, None] * (self.far_smoothing - self.near_smoothing)
        labels = (1 - smoothing) * jax.nn.one_hot(step.y, logits.shape[-1]) + smoothing / logits.shape[-1]
        return Terms(optax.softmax_cross_entropy(logits, labels).mean(), logits, model_state, u)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HalfBatch(Method):
    """RobustDLRT's scheme: every other example is replaced by its `attacks.max_normalized_fgsm` point.

    That attack is weak. Use this to reproduce the paper, not to get a robust model.

    Attributes:
        std: A number or one for each channel. The radius is in these standard deviations.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2], [0.55, 0.45]]), jnp.array([0, 0])
        >>> objective = robustlr.objectives.Objective(robustlr.objectives.HalfBatch(), eps=0.1)
        >>> _, _, info = objective.grad(key, model, w, objective.init(x), x, y)
        >>> print(np.abs(info.adversarial - x).max(1).round(2))
        [0.1 0. ]

    References:
        Schotthöfer, Yang and Schnake, "Dynamical Low-Rank Compression of Neural Networks with Robustness under
        Adversarial Attacks", NeurIPS 2025.
    """

    std: Any = 1.0

    def __post_init__(self) -> None:
        for value in np.ravel(self.std) if is_concrete(self.std) else ():
            check_number("std", value, positive=True)

    def _terms(self, step: Step) -> Terms:
        threat, std = step.threat, jnp.asarray(self.std, step.threat.x.dtype)
        if threat.norm != "linf":
            raise ValueError(f"norm must be 'linf' for the half-batch scheme, got {threat.norm!r}.")
        u = threat.clip(threat.x + threat.eps * std * by_largest(std * step.gradient(step.losses, threat.x)))
        return step.trained_on(choose(jnp.arange(len(u)) % 2 == 0, u, threat.x))
