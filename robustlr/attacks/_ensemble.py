"""AutoAttack (Croce and Hein, ICML 2020): attacks in series, each on the examples that the others left."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import check_choice
from robustlr._tree import PyTree
from robustlr.attacks._apgd import APGD
from robustlr.attacks._diagnostics import Diagnostics, Finding, examine
from robustlr.attacks._fab import FAB
from robustlr.attacks._precision import full_precision
from robustlr.attacks._problem import ApplyFn, pose
from robustlr.attacks._random_models import SEARCH_DRAWS, as_mask
from robustlr.attacks._search import Search, until_broken
from robustlr.attacks._square import Square
from robustlr.attacks._threat import Bounds

_STANDARD = APGD(), APGD("dlr", targets=9), FAB(targets=9), Square()
ENSEMBLES: dict[str, tuple[Search, ...]] = {
    "standard": _STANDARD,
    "plus": (APGD(restarts=5), APGD("dlr", restarts=5), FAB(targets=None, restarts=5), Square(), *_STANDARD[1:3]),
    "rand": (APGD(draws=20), APGD("dlr", draws=20)),
    "quick": (APGD(), APGD("dlr", targets=3)),
}
# What results call each ensemble. The quick one is ours and weaker, so it is never labelled AutoAttack.
LABELS = {"standard": "autoattack", "plus": "autoattack-plus", "rand": "autoattack-rand", "quick": "quick"}
STAGES: dict[str, Search] = {search.name: search for search in (*_STANDARD, APGD("dlr"), FAB(targets=None))}

_SQUARE_GAIN = 0.002


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EnsembleResult:
    """What a series of attacks found. Read the properties outside `jit`.

    Attributes:
        adversarial: A misclassified point for each example that was broken, and the clean input for the others.
            For a stochastic model, the point that was most often wrong.
        robust: For each example, whether it was classified correctly and withstood every stage. For a stochastic
            model it is drawn from the last of `shares`, as in `AttackResult`.
        nonfinite_gradients: As in `AttackResult`.
        survived: How many of `stages` each example passed.
        perturbation: The norm of each example's change.
        diagnostics: The checks on the model.
        attack: `"autoattack"`, `"autoattack-plus"`, `"autoattack-rand"`, `"quick"`, or the stages joined by `+`.
        stages: `"clean"`, and then the attacks' names in order.
        notes: How the attacks were adapted to the problem.
        shares: For a stochastic model, `[batch, stages]`: the share of 64 fresh draws that classify each example
            correctly, at its point after each stage.
    """

    adversarial: Any
    robust: Any
    nonfinite_gradients: Any
    survived: Any
    perturbation: Any
    diagnostics: Diagnostics
    attack: str = dataclasses.field(metadata={"static": True})
    stages: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    notes: tuple[Finding, ...] = dataclasses.field(metadata={"static": True})
    shares: Any = None

    @property
    def accuracy(self) -> float:
        """The share of all examples that are robust: an upper bound on the true robust accuracy."""
        return float(np.mean(np.asarray(self.robust))) if self.shares is None else self.accuracies[self.stages[-1]]

    @property
    def accuracies(self) -> dict[str, float]:
        """The accuracy after each stage, from `"clean"` on."""
        if self.shares is not None:
            return {name: float(np.asarray(self.shares, float)[:, n].mean()) for n, name in enumerate(self.stages)}
        return {name: float(np.mean(np.asarray(self.survived) > n)) for n, name in enumerate(self.stages)}

    @property
    def broken_by(self) -> np.ndarray:
        """The name of the stage that broke each example, or None."""
        return np.array([*self.stages, None], object)[np.asarray(self.survived)]

    @property
    def warnings(self) -> tuple[Finding, ...]:
        """Every reason found to doubt the figure, and the `notes`."""
        found = [f for f in self.diagnostics.warnings if (f.name, self.attack) != ("random", LABELS["rand"])]
        if count := np.count_nonzero(np.asarray(self.nonfinite_gradients)):
            message = (
                f"{count:,} examples had NaN or infinite gradients, which were taken as zero and weaken the attacks. "
                "Look for a square root, logarithm or division at zero in the model."
            )
            found.append(Finding("nonfinite_gradients", message))
        white_box = [value for name, value in self.accuracies.items() if name not in ("clean", "square")]
        if (gain := min(white_box, default=0) - self.accuracies.get("square", 1)) > _SQUARE_GAIN + 1e-9:
            message = (
                f"Square, which uses no gradients, took {100 * gain:.1f} points more than the gradient attacks, so the "
                "gradients mislead and the true figure may be lower still. Try attacks.square with more queries, and "
                "attacks.transfer from a similar model."
            )
            found.append(Finding("square_gain", message))
        return (*found, *self.notes)


@full_precision
def autoattack(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str,
    eps: float | jax.Array,
    ensemble: str | Sequence[str] = "standard",
    image_shape: Sequence[int] | None = None,
    channels_first: bool | None = None,
    bounds: Bounds = (0.0, 1.0),
    stochastic: bool = False,
) -> EnsembleResult:
    """AutoAttack: several attacks in series. An example is robust only if it withstands them all.

    Broken examples are masked, so a batch costs as much as if all survived. `training.evaluate` gives the same result
    faster and in bounded memory, but cannot be traced. The arguments that are not listed here are those of `pgd`.

    Args:
        ensemble: `"standard"`: APGD-CE, APGD-T, FAB-T and Square. `"plus"` adds restarts, APGD-DLR and untargeted
            FAB. `"rand"`, for stochastic models: APGD-CE and APGD-DLR. `"quick"`: APGD-CE and APGD-T with 3 targets,
            which is not AutoAttack. Or a list of `"apgd-ce"`, `"apgd-dlr"`, `"apgd-t"`, `"fab"`, `"fab-t"` and
            `"square"`. Each step of each stage averages 20 draws of a stochastic model.
        image_shape: As in `square`.
        channels_first: As in `square`.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2], [0.55, 0.45]]), jnp.array([0, 0])
        >>> robustlr.attacks.autoattack(key, model, w, x, y, norm="linf", eps=0.1).accuracies
        {'clean': 1.0, 'apgd-ce': 0.5, 'apgd-t': 0.5, 'fab-t': 0.5, 'square': 0.5}

    References:
        Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse parameter-free
        attacks", ICML 2020. We follow the authors' code. The ensemble `"quick"` is ours.
    """
    label, searches = assemble(ensemble, image_shape, channels_first, stochastic)
    problem = pose(key, apply_fn, params, x, y, norm, eps, bounds, stochastic)
    results = [problem.unattacked()]
    for search in searches:
        results.append(until_broken(key, problem, search, results[-1]))
    result, shares = results[-1], None
    robust, survived = result.robust, jnp.stack([each.robust for each in results]).sum(0, jnp.int32)
    if stochastic:
        shares = jax.lax.map(problem.verdict, jnp.stack([each.adversarial for each in results])).T
        robust, survived = drawn_verdicts(key, shares)
    return EnsembleResult(
        adversarial=result.adversarial,
        robust=robust,
        nonfinite_gradients=result.nonfinite_gradients,
        survived=survived,
        perturbation=problem.threat.length(result.adversarial - problem.threat.x),
        diagnostics=examine(key, problem, problem.index),
        attack=label,
        stages=("clean", *(search.name for search in searches)),
        notes=adaptations(searches, problem.threat.x.shape[1:], problem.classes),
        shares=shares,
    )


def drawn_verdicts(key: jax.Array, shares: Any) -> tuple[jax.Array, jax.Array]:
    """A stochastic model's `robust` and `survived`. A failure counts for the stage with the lowest share."""
    robust = as_mask(key, shares[:, -1])
    return robust, jnp.where(robust, shares.shape[1], jnp.argmin(shares, 1)).astype(jnp.int32)


def assemble(
    ensemble: str | Sequence[str | Search],
    image_shape: Sequence[int] | None,
    channels_first: bool | None,
    stochastic: bool,
) -> tuple[str, tuple[Search, ...]]:
    """An ensemble's label and its stages."""
    if isinstance(ensemble, str):
        check_choice("ensemble", ensemble, ENSEMBLES)
        if ensemble == "rand" and not stochastic:
            raise ValueError("ensemble 'rand' is for random models: pass stochastic=True, or use 'standard'.")
        label, searches = LABELS[ensemble], ENSEMBLES[ensemble]
    else:
        searches = tuple(map(_stage, ensemble)) if isinstance(ensemble, Sequence) else ()
        names = [search.name for search in searches]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"ensemble must be a name, or a list of different attacks; got {names or ensemble!r}.")
        label = "+".join(names)
    if stochastic:
        searches = tuple(dataclasses.replace(s, draws=SEARCH_DRAWS) if isinstance(s, APGD) else s for s in searches)
    layout: dict[str, Any] = {"image_shape": image_shape and tuple(image_shape), "channels_first": channels_first}
    return label, tuple(dataclasses.replace(s, **layout) if isinstance(s, Square) else s for s in searches)


def adaptations(searches: Sequence[Search], shape: tuple[int, ...], classes: int) -> tuple[Finding, ...]:
    notes = []
    if any(isinstance(s, APGD) and s.loss == "dlr" and classes < (4 if s.targets else 3) for s in searches):
        message = f"{classes} classes are too few for the DLR loss, so APGD used the plain margin. Nothing needs doing."
        notes.append(Finding("few_classes", message))
    if any(isinstance(s, Square) and s.canvas(shape).is_strip for s in searches):
        message = (
            "The inputs are not images, so Square's windows were runs of neighbouring features. If they are flattened "
            "images, pass image_shape."
        )
        notes.append(Finding("flat_inputs", message))
    return tuple(notes)


def _stage(stage: Any) -> Search:
    if hasattr(stage, "passes"):
        return stage
    check_choice("Each stage of ensemble", stage, STAGES)
    return STAGES[stage]
