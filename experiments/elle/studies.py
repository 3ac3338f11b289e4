"""What each scale trains."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from experiments.harness import studies
from experiments.harness.runs import Options
from experiments.harness.studies import Row
from robustlr.objectives import METHODS

_DEFAULT = "rs-fgsm + elle-a"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(studies.Study):
    """Each row is trained at one radius.

    Attributes:
        attack: The ensemble and the number of test images. None keeps the test split out of the records.
        attack_eps: The radius of that attack, if it is not the one that was trained at.
        whole_test: The rows that FGSM and PGD-20 also attack on the whole test split. The monitor's 512 images leave
            a difference between seeds uncertain by up to two points.
    """

    attack: tuple[str, int] | None = ("quick", 500)
    attack_eps: float | None = None
    whole_test: Sequence[Row] = ()


def _arm(name: str, **options: Any) -> tuple[str, Options]:
    """The label and the options of `objective` or `objective + penalty`, with any others."""
    objective, _, penalty = name.partition(" + ")
    label = ", ".join([name, *(f"{option.replace('_', ' ')} {value}" for option, value in options.items())])
    return label, {"adversarial": objective, "penalty": penalty or None, **options}


def _grid(base: Options, arms: Iterable[Any], radii: Iterable[float] = (), seeds: int | None = None) -> list[Row]:
    """An arm is a name or what `_arm` gives."""
    pairs = [_arm(arm) if isinstance(arm, str) else arm for arm in arms]
    return [
        Row(label, [base | options | {"eps": eps}], seeds=seeds)
        for eps, (label, options) in itertools.product(radii or [base["eps"]], pairs)
    ]


def _smoke() -> dict[str, Study]:
    base = {"model": "convnet", "method": "dense", "epochs": 2, "monitor_examples": 32}
    rows = _grid(base, ["fgsm + elle-a"], [0.1])
    return {"radii": Study("A check of the script.", "digits", rows, attack=("quick", 8), whole_test=rows)}


# Every run is measured as it ends, so that a failure shows.
_SMALL: Options = {"model": "convnet", "method": "dense", "epochs": 10, "keep": "last"}
_MNIST = _SMALL | {"eps": 0.3, "batch_size": 100}
_CIFAR = _SMALL | {"eps": 16 / 255, "batch_size": 128, "width": 3.5, "learning_rate": 1e-3, "augment": "flip"}


def _cpu() -> dict[str, Study]:
    short = _MNIST | {"epochs": 4}
    choices: list[Any] = [
        "rs-fgsm",
        _DEFAULT,
        _arm("rs-fgsm + elle", penalty_weight=5000),
        "n-fgsm",
        "fgsm",
        _arm("fgsm + elle", penalty_share=0.03, penalty_warmup=0),
        *(_arm("fgsm + elle-a", penalty_share=share, penalty_warmup=0) for share in (0.01, 0.03)),
        "fast-trades",
        _arm("gat", adversarial_weight=15),
        "nuat",
        _arm("rs-fgsm", epochs=20),
        _arm("rs-fgsm", epochs=20, method="robust-dlrt", compression=0.8),
    ]
    sweep = [name + penalty for name in ("fgsm", "n-fgsm") for penalty in ("", " + elle", " + elle-a")]
    twins = [_arm("rs-fgsm", method="dlrt", compression=0.8), _arm("rs-fgsm")]
    wide = _MNIST | {"eps": 0.33, "width": 2, "epochs": 24, "keep": "best"}

    penalised = ["fgsm + elle", "fgsm + elle-a", "n-fgsm + elle-a"]
    *strided, for_photographs = (_arm(name, penalty_stride=4) for name in penalised)
    digits = _grid(_MNIST, [_DEFAULT, "fgsm", "rs-fgsm"], seeds=3) + _grid(_MNIST, penalised)
    photographs = _grid(_CIFAR, [for_photographs, "fgsm"], seeds=3) + _grid(_CIFAR, strided)
    default = _grid(_CIFAR, [_DEFAULT], seeds=2)
    return {
        "choices": Study(
            "Single-step methods on validation, by default over 4 epochs.", "mnist", _grid(short, choices), attack=None
        ),
        "mnist": Study("Overfitting over 10 epochs.", "mnist", digits),
        "cifar10": Study("Overfitting over 10 epochs.", "cifar10", photographs + default, whole_test=photographs),
        "radii": Study("Accuracy against radius, over 4 epochs.", "mnist", _grid(short, sweep, (0.1, 0.2, 0.3))),
        "twins": Study(
            "A low-rank and a dense model, trained for 24 epochs at 0.33 and attacked at 0.3. Wong et al. publish "
            "98.50% clean and 82.93% under AutoAttack, on all 10,000 test images, for a network half as wide after 10 "
            "epochs of RS-FGSM at 0.3.",
            "mnist",
            _grid(wide, twins),
            attack=("standard", 1000),
            attack_eps=0.3,
        ),
    }


# The authors' short schedule.
_PAPER: Options = {
    "method": "dense",
    "preset": "elle-paper",
    "epochs": 30,
    "batch_size": 128,
    "optimizer": "sgd",
    "learning_rate": 0.2,
    "schedule": "cyclic",
    "warmup": 0.5,
    "clip": 0.0,
    "augment": "crop-flip",
    "validation": 1024 / 50_000,
    "monitor_examples": 1024,
    "keep": "last",
}
_SVHN = {"augment": "none", "warmup": 0.4, "eps_warmup": 5 / 30, "validation": 1024 / 73_257}
_LONG = {"epochs": 200, "learning_rate": 0.1, "schedule": "steps", "warmup": 0.0}
_IMAGENET = {"model": "resnet50", "epochs": 15, "batch_size": 512, "learning_rate": 0.4, "warmup": 1 / 15}
_IMAGENET |= {"weight_decay": 1e-4, "validation": 0.005}
_DIFFERENCES = (
    "The paper's accuracies were not available to us, so none stands beside ours. Unlike in its code, the optimizer "
    "is applied once a step, the models standardise their inputs, only kernels decay, and attacks are clipped."
)


def _paper() -> dict[str, Study]:
    def study(description: str, dataset: str, arms: list[Any], levels: Iterable[int], **changes: Any) -> Study:
        base = _PAPER | {"model": "preact-resnet18"} | (_SVHN if dataset == "svhn" else {}) | changes
        rows = _grid(base, arms, [level / 255 for level in levels])
        return Study(f"{description} {_DIFFERENCES}", dataset, rows, seeds=3, attack=("standard", 10_000))

    ours = ["fgsm + elle", "fgsm + elle-a", "n-fgsm + elle-a"]
    rivals = ["fgsm + gradalign", "fgsm + cure", _arm("fgsm + llr", penalty_share=0.01)]
    arms = ["fgsm", "rs-fgsm", "n-fgsm", "pgd", *ours, *rivals]
    radii = "Accuracy against radius. Every data set and network takes the weights for CIFAR-10 and PreActResNet-18."
    by_radius = {
        f"{dataset}-{model}": study(radii, dataset, arms, range(2, 27, 2), model=model)
        for dataset, model in itertools.product(("cifar10", "cifar100", "svhn"), ("preact-resnet18", "wrn-28-10"))
    }
    objectives = [
        _arm(name + penalty, **({"learning_rate": 0.04, "epochs": 96} if name == "free" else {}))
        for name, penalty in itertools.product(METHODS, ("", " + elle-a"))
        if name != "clean"
    ]
    weights = [_arm("fgsm + llr", penalty_weight=weight) for weight in (1, 10, 50, 200, 500, 1000, 2000, 5000)]
    rates = [_arm(name, learning_rate=rate) for name in ours for rate in (0.2, 0.4)]
    imagenet = ["fgsm", "n-fgsm", "fgsm + elle-a-imagenet", "n-fgsm + elle-a-imagenet"]
    huber = (
        "The Huber variant. The images keep one size and the rate falls in one line, where the authors have three "
        "phases of 128, 224 and 288 pixels."
    )
    return by_radius | {
        "objectives": study("Every objective, with and without ELLE-A.", "cifar10", objectives, (8, 16)),
        "long": study("The step schedule over 200 epochs.", "cifar10", arms, (8, 16), **_LONG),
        "llr": study("LLR's weight, for per-example gradients.", "cifar10", weights, (8, 16)),
        "rates": study("Twice the rate stands in for the code's double step.", "cifar10", rates, (8, 16)),
        "imagenet": study(huber, "imagenet", imagenet, (2, 8, 16), **_IMAGENET),
    }


SCALES = {"smoke": _smoke(), "cpu": _cpu(), "paper": _paper()}
