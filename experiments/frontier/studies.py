"""What each scale trains, and how it is attacked."""

import dataclasses
from typing import NamedTuple

from experiments.harness import studies
from experiments.harness.runs import Options
from experiments.harness.studies import Row
from robustlr.tasks import PHOTO_MODEL

TUNING = "PGD-10 on the margin"

_PGD: Options = {"adversarial": "pgd", "adversarial_steps": 3}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arm(Row):
    """It is compared with the first of its `size`."""

    size: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(studies.Study):
    """With `TUNING` for its `ensemble`, a study is measured on validation."""

    eps: float = 8 / 255
    ensemble: str = "quick"
    examples: int = 1000

    @property
    def part(self) -> str:
        return "validation" if self.ensemble == TUNING else "test"


def _arms(size: str, arms: dict[str, Options], shared: Options | None = None) -> list[Arm]:
    return [Arm(label, [options | (shared or {})], size=size) for label, options in arms.items()]


def _photos(seeds: int, ensemble: str, **options: int) -> Study:
    ours = {"preset": "compress", "method": "robust-dlrt", "compression": 0.9}
    controls = {"Dense, standard training": {"method": "dense", "epochs": 6}, "The preset at its own scale": ours}
    arms = {"--preset compress": ours} | {label: own | {"kernel_scale": 0.0} for label, own in controls.items()}
    rows = _arms("A tenth", arms, {"model": PHOTO_MODEL, "augment": "shift-flip"} | options)
    return Study("A pretrained ResNet-18 on UC Merced.", "ucmerced", rows, seeds, eps=1 / 255, ensemble=ensemble)


_DENSE_PHOTOS: Options = {"model": PHOTO_MODEL, "method": "dense", "epochs": 6, "validation": 0.2}
_SMALL_PHOTOS = _DENSE_PHOTOS | {"method": "robust-dlrt", "rank": 64, "epochs": 10}


def _fine_tunings(rows: list[Arm]) -> Study:
    description = "Standard fine-tuning of a ResNet-18 on UC Merced."
    return Study(description, "ucmerced", rows, 3, eps=1 / 255, ensemble=TUNING)


def _decays() -> Study:
    arms = {f"Weight decay {decay:g}": {"weight_decay": decay} for decay in (0.01, 0.5, 1.5)}
    return _fine_tunings(_arms("Rank 64", arms, _SMALL_PHOTOS))


def _scales() -> Study:
    dense = {f"Scale {scale:g}" if scale else "Its own scale": {"kernel_scale": scale} for scale in (0.0, 8.0, 4.0)}
    small: dict[str, Options] = {"Scale 3": {}, "Scale 1.5": {"kernel_scale": 1.5}}
    return _fine_tunings(
        _arms("Dense", dense, _DENSE_PHOTOS) + _arms("Rank 64", small, _SMALL_PHOTOS | {"weight_decay": 0.5})
    )


_RECIPE: Options = {"model": "cnn", "adversarial": "n-fgsm", "eps": 8 / 255, "batch_size": 128, "augment": "flip"}
_RECIPE |= {"learning_rate": 0.005, "monitor_examples": 0, "epochs": 4}


def _recipes() -> Study:
    """Its options are written out, so that it does not move with the preset."""
    base = _RECIPE | {"method": "robust-dlrt", "compression": 0.915, "beta": 0.003, "settle": 0.75}
    narrow = _RECIPE | {"method": "dense", "width": 0.29}
    standard = {"model": "cnn", "method": "dense", "batch_size": 128, "augment": "flip", "epochs": 1}
    muon = {"optimizer": "muon", "learning_rate": 0.06, "weight_decay": 0.03}
    bounded = muon | {"loss_exponent": 0.6}
    smooth = bounded | {"model": "smooth-cnn"}
    arms = {
        "RobustDLRT, N-FGSM": base,
        "Narrow dense": narrow,
        "All factors at once": _RECIPE | {"method": "simultaneous", "compression": 0.915},
        "Twice the rate": base | {"learning_rate": 0.01},
        "Calibrated from a standard epoch": base | {"warm_start": standard},
        "Taught by the narrow one": base | {"teacher": narrow},
        "With ELLE-A": base | {"penalty": "elle-a", "penalty_stride": 8},
        "No regulariser": base | {"beta": 0.0},
        "Narrow dense, twice the rate": narrow | {"learning_rate": 0.01},
        "Narrow dense, Muon": narrow | muon,
        "Narrow dense, Muon, bounded loss": narrow | bounded,
        "Narrow dense, Muon, bounded loss, SiLU": narrow | smooth,
        "Muon, bounded loss, SiLU": base | smooth,
    }
    description = "Changes to the first row, in 4 epochs on CIFAR-10."
    return Study(description, "cifar10", _arms("100,000", arms), ensemble=TUNING, examples=5000)


class Size(NamedTuple):
    """`width` makes a dense model as small as `compression` makes the low-rank ones. `epochs` follow the arms."""

    name: str
    compression: float
    width: float
    epochs: tuple[int, int, int, int]


def _controls(shared: Options, augment: str, dense_epochs: int, size: Size) -> list[Arm]:
    """All but the paper's recipe share the preset's objective, optimizer and augmentation."""
    robust, small = shared | {"preset": "robust", "augment": augment}, {"compression": size.compression}
    dense = robust | {"method": "dense"}
    halfway = dense | {"epochs": max(dense_epochs // 2, 1)}
    svd = {"start": "svd", "optimizer": "muon"}
    arms = {
        "--preset robust": robust | small | {"method": "robust-dlrt"},
        "Narrow dense": dense | {"width": size.width},
        "SVD, then fine-tuning": robust | small | {"method": "simultaneous", "warm_start": halfway} | svd,
        "The paper's recipe": shared
        | small
        | {"preset": "paper", "method": "robust-dlrt", "adversarial": "half-batch"},
    }
    sized = {label: own | {"epochs": n} for (label, own), n in zip(arms.items(), size.epochs, strict=True)}
    return _arms(size.name, sized | {"Dense": dense | {"epochs": dense_epochs}})


def _smoke() -> dict[str, Study]:
    shared = {"model": "convnet", "eps": 0.1, "batch_size": 256, "monitor_examples": 0}
    arms = _controls(shared, "none", 1, Size("Half", 0.5, 0.7, (1, 1, 1, 1)))
    return {"digits": Study("A check of the script.", "digits", arms[1:3], eps=0.1, ensemble=TUNING, examples=16)}


def _second_stage(first: Options) -> Options:
    """It follows `first` with shifts added, and starts at a quarter of its rate."""
    kept = {name: first[name] for name in ("model", "eps", "monitor_examples", "preset", "method", "augment")}
    second = {"optimizer": "muon", "learning_rate": 0.015, "eps_warmup": 0.0}
    return kept | second | {"warm_start": first | {"augment": "shift-flip"}}


def _finishes(second_stage: Options) -> Study:
    arms: dict[str, Options] = {
        "N-FGSM": {},
        "PGD-3": _PGD,
        "N-FGSM, exponent 1": {"loss_exponent": 1.0},
        "PGD-3, exponent 1": _PGD | {"loss_exponent": 1.0},
        "TRADES-3": _PGD | {"adversarial": "trades"},
        "PGD-3 at 10/255": _PGD | {"eps": 10 / 255},
    }
    rows = _arms("300,000", {label: second_stage | own for label, own in arms.items()}, {"epochs": 2})
    description = "A narrow dense `smooth-cnn` on CIFAR-10, with second stages after one first."
    return Study(description, "cifar10", rows, ensemble=TUNING, examples=5000)


def _hour(preset: Arm, narrow: Options) -> Study:
    """The low-rank second stage drops the regulariser and trains the bases again. The dense one is the best finish."""
    first = preset.options | {"epochs": 36, "settle": 0.95}
    arms = {
        "Two stages": _second_stage(first) | {"method": "simultaneous", "epochs": 5},
        preset.label: preset.options | {"epochs": 20},
        "Narrow dense, two stages": narrow | _PGD | {"epochs": 17},
    }
    return Study("`smooth-cnn` on CIFAR-10, for longer.", "cifar10", _arms(preset.size, arms), ensemble="standard")


def _with_a_teacher(shared: Options, size: Size) -> dict[str, Study]:
    """The low-rank student also starts from the teacher's weights, which do not fit the narrow one."""
    robust = shared | {"preset": "robust", "augment": "shift-flip"}
    teacher = robust | {"method": "dense", "epochs": 24}
    low_rank = _second_stage(teacher) | {"method": "robust-dlrt", "compression": size.compression, "teacher": teacher}
    narrow = robust | {"method": "dense", "width": size.width, "teacher": teacher}
    losses: dict[str, Options] = {
        "half taught": {},
        "half taught, bounded loss": {"loss_exponent": 0.6},
        "wholly taught": {"teacher_share": 1.0},
    }
    short = _arms("1,200,000", {"The teacher": teacher})
    for name, student in (("Low rank", low_rank | {"epochs": 1}), ("Narrow dense", narrow | {"epochs": 2})):
        short += _arms(size.name, {f"{name}, {label}": student | loss for label, loss in losses.items()})
    students = {"Low rank": low_rank | {"epochs": 8}, "Narrow dense": narrow | {"teacher_share": 1.0, "epochs": 11}}
    long = _arms(size.name, students)
    again = _second_stage(students["Low rank"]) | {"method": "simultaneous", "teacher": teacher, "augment": "flip"}
    longer = _arms(size.name, {"A second lesson": again | {"loss_exponent": 0.6, "epochs": 18}}) + long[:1]
    return {
        "lessons": Study("Short lessons from one teacher.", "cifar10", short, ensemble=TUNING, examples=5000),
        "taught": Study("Two students of one teacher.", "cifar10", long, ensemble="standard", examples=700),
        "longer": Study("A student that is taught twice.", "cifar10", longer, ensemble="standard", examples=700),
    }


def _cpu() -> dict[str, Study]:
    shared = {"model": "smooth-cnn", "eps": 8 / 255, "monitor_examples": 0}
    # The epochs are estimates of what fills 15 minutes on one core of a Zen 3.
    sizes = Size("300,000", 0.745, 0.5, (5, 7, 3, 2)), Size("100,000", 0.915, 0.29, (7, 12, 3, 2))
    arms = [arm for size in sizes for arm in _controls(shared, "flip", 2, size)]
    narrow = _second_stage(arms[1].options | {"epochs": 20})
    return {
        "ucmerced": _photos(1, "quick"),
        "decays": _decays(),
        "scales": _scales(),
        "recipes": _recipes(),
        "cifar10": Study("`smooth-cnn` on CIFAR-10, for about the same time each.", "cifar10", arms),
        "finishes": _finishes(narrow),
        "hour": _hour(arms[0], narrow),
    } | _with_a_teacher(shared, sizes[0])


def _paper() -> dict[str, Study]:
    """No paper has these studies. They are those of `cpu` at the sizes that accelerators allow."""
    shared = {"model": "preact-resnet18", "eps": 8 / 255, "batch_size": 128}
    sizes = Size("1,100,000", 0.9, 0.31, (60, 60, 30, 60)), Size("300,000", 0.974, 0.16, (60, 60, 30, 60))
    arms = [arm for size in sizes for arm in _controls(shared, "shift-flip", 60, size)]
    return {
        "ucmerced": _photos(5, "standard", image_size=256),
        "cifar10": Study("PreActResNet-18 on CIFAR-10.", "cifar10", arms, 3, ensemble="standard", examples=10_000),
    }


SCALES = {"smoke": _smoke(), "cpu": _cpu(), "paper": _paper()}


def _first_row(study: Study, **changes: int) -> Study:
    rows = [dataclasses.replace(study.rows[0], candidates=[study.rows[0].options | changes])]
    return dataclasses.replace(study, rows=rows, ensemble=TUNING, examples=5000)


AVERAGED = {
    "smoke": {"averaged-digits": _first_row(SCALES["smoke"]["digits"], batch_size=32)},
    "cpu": {
        "averaged-compress": _first_row(SCALES["cpu"]["ucmerced"]),
        "averaged-robust": _first_row(SCALES["cpu"]["longer"]),
    },
}
