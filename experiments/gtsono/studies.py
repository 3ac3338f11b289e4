"""What each scale trains, and what the authors report for it."""

import dataclasses
import itertools
import math
from typing import NamedTuple

from experiments.harness import studies
from experiments.harness.runs import Options
from experiments.harness.studies import Row
from robustlr import optim


class Radius(NamedTuple):
    """A Linf radius, for pixels in [0, 1] or in units of their standard deviation."""

    value: float
    standardised: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(studies.Study):
    """A row for each optimizer.

    Attributes:
        options: For `training.Config`, shared by all rows.
        choose: `clean` or `robust` for the best validation accuracy, the second under PGD-20 at the first radius;
            or `speed` for the fewest epochs to a training loss of `target_loss`, with no attacks.
        examples: The test images to attack.
        gradients_only: Whether to leave out Square and AutoAttack, which take most of the time.
        published: By row and radius, the authors' accuracy under PGD-20. Other names than the rows' are only quoted.
    """

    options: Options
    radii: tuple[Radius, ...] = (Radius(0.1),)
    examples: int
    choose: str = "clean"
    target_loss: float = 0.05
    gradients_only: bool = False
    published: dict[str, dict[float, str]] = dataclasses.field(default_factory=dict)


# Both have the damping 0.05 of SNOpt. Their decays are 0.0011 and 0.01.
_GAMES = [
    {"r_u": 1e-3, "r_v": 1e-2, "eps_u": 0.044, "eps_v": 0.44},
    {"r_u": 9e-3, "r_v": 9e-2, "eps_u": 0.036, "eps_v": 0.36},
]


def _matched(game: Options) -> Options:
    options = optim.matched_snopt(**game)
    return options | {name: float(f"{options[name]:.12g}") for name in ("damping", "weight_decay")}


def _equally_damped(game: Options) -> Options:
    """The one damping for both players that leaves a b / (b - a) at 0.05, so that only their ratio differs."""
    gap = game["r_v"] - game["r_u"]
    eps = float(f"{math.sqrt(gap**2 / 4 + 0.05 * gap) - gap / 2 - game['r_u']:.4g}")
    return game | {"eps_u": eps, "eps_v": eps}


# Each arm's optimizer, its middle rate, and a weak and a strong regularisation.
_ARMS: dict[str, tuple[str, float, list[Options]]] = {
    "Adam": ("adamw", 0.01, [{"weight_decay": decay} for decay in (0.01, 0.5)]),
    "SGD": ("sgd", 0.03, [{"weight_decay": decay} for decay in (1e-3, 1e-2)]),
    "GDA": ("gda", 0.15, [{"r_u": r_u} for r_u in (9e-4, 9e-3)]),
    "SNOpt": ("snopt", 0.05, [{"weight_decay": decay} for decay in (0.02, 0.2)]),
    "Matched SNOpt": ("snopt", 0.05, [_matched(game) for game in _GAMES]),
    "GTSONO": ("gtsono", 0.05, _GAMES),
    "GTSONO, equal damping": ("gtsono", 0.05, [_equally_damped(game) for game in _GAMES]),
    "c-GTSONO": ("c-gtsono", 0.05, _GAMES),
    "Per-batch adversary": ("snopt", 0.05, [_matched(_GAMES[0]) | {"batch_adversary": rho} for rho in (0.1, 0.3)]),
}
_BASE: Options = {"model": "ode-cnn", "method": "dense", "batch_size": 128, "clip": 0.0}
_TRADES: Options = {"adversarial": "trades", "keep": "last", "monitor_examples": 0}


def _tuned(*names: str, scale: float = 1) -> list[Row]:
    """Six candidates for each arm."""

    def candidates(optimizer: str, rate: float, strengths: list[Options]) -> list[Options]:
        return [
            {"optimizer": optimizer, "learning_rate": float(f"{rate * scale * factor:.2g}"), **strength}
            for factor, strength in itertools.product((1 / 3, 1, 3), strengths)
        ]

    return [Row(name, candidates(*_ARMS[name])) for name in names or _ARMS]


def _smoke() -> dict[str, Study]:
    options = _BASE | {"model": "ode-mlp", "width": 0.125, "epochs": 1, "solver": "euler", "solver_steps": 1}
    rows, quoted = [Row("SGD", _tuned("SGD")[0].candidates[-1:])], {"Another": {0.01: "50.0"}}
    study = Study("A check of the script.", "digits", rows, options=options, examples=4, published=quoted)
    return {"digits": dataclasses.replace(study, radii=(Radius(0.01),))}


def _cpu() -> dict[str, Study]:
    options = _BASE | {"width": 0.5, "epochs": 40}
    digits = Study("Natural training, tuned for clean accuracy.", "digits", _tuned(), 5, options=options, examples=200)
    # SNOpt's own settings for MNIST, and Adam's usual rate.
    mnist = {"Adam": {"optimizer": "adamw", "learning_rate": 1e-3}}
    mnist |= {name: {"optimizer": name.lower(), "learning_rate": 0.02} for name in ("SNOpt", "GTSONO")}
    return {
        "speed": dataclasses.replace(
            digits,
            description="Tuned for the fall of the loss.",
            rows=_tuned("Adam", "SNOpt", "GTSONO"),
            choose="speed",
        ),
        "digits": digits,
        "digits-robust": dataclasses.replace(
            digits, description="Natural training, tuned for PGD-20.", choose="robust", gradients_only=True
        ),
        "digits-trades": dataclasses.replace(
            digits,
            description="TRADES with 3 steps, tuned for PGD-20.",
            options=options | _TRADES | {"adversarial_steps": 3},
            choose="robust",
        ),
        "mnist": Study(
            "Natural training for 3 epochs at half the width, untuned.",
            "mnist",
            [Row(name, [candidate]) for name, candidate in mnist.items()],
            options=options | {"epochs": 3},
            examples=100,
        ),
    }


# From the authors' replies to their reviewers.
_PUBLISHED: dict[str, dict[str, dict[float, str]]] = {
    "cifar10": {
        "LyaNet": {0.03: "46.1 ± 0.4", 0.05: "32.7 ± 0.6"},
        "FI-ODE": {0.03: "48.5 ± 0.3", 0.05: "33.4 ± 0.6"},
        "c-GTSONO": {0.03: "50.6 ± 0.3", 0.05: "35.0 ± 0.2"},
    },
    "svhn": {},
} | {
    dataset: {
        name: {0.03: figure}
        for name, figure in zip(("Adam", "SGD", "SNOpt", "LyaNet", "FI-ODE", "c-GTSONO"), figures, strict=True)
    }
    for dataset, figures in {
        "cifar100": ("10.7 ± 1.1", "9.6 ± 0.5", "19.7 ± 0.6", "20.1 ± 0.5", "15.4 ± 0.4", "23.5 ± 0.1"),
        "tiny-imagenet": ("1.9 ± 0.1", "0.8 ± 0.2", "3.6 ± 0.9", "5.4 ± 0.4", "4.0 ± 0.2", "9.1 ± 0.8"),
    }.items()
}
_DIFFERENCES = (
    "GTSONO is our reconstruction, on SNOpt's network; the authors' network and constants are unknown. So is the unit "
    "of their radius, and their figure therefore stands beside both readings."
)


def _paper() -> dict[str, Study]:
    options = _BASE | {
        "solver": "dopri5",
        "solver_max_steps": 256,
        "augment": "none",
        "schedule": "constant",
        "warmup": 0.0,
    }
    found = {}
    for (dataset, published), trades in itertools.product(_PUBLISHED.items(), (False, True)):
        values = (0.03, 0.05) if dataset in ("cifar10", "svhn") else (0.03,)
        found[dataset + "-trades" * trades] = Study(
            f"{'TRADES' if trades else 'Natural training'}. {_DIFFERENCES}",
            dataset,
            _tuned(scale=0.2),
            seeds=3,
            options=options | {"epochs": 10 if dataset == "svhn" else 20} | (_TRADES if trades else {}),
            radii=tuple(Radius(value, standardised) for standardised in (False, True) for value in values),
            examples=10_000,
            choose="robust" if trades else "clean",
            published={} if trades else published,
        )
    return found


SCALES = {"smoke": _smoke(), "cpu": _cpu(), "paper": _paper()}
