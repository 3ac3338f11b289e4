"""What each scale trains, and how it is attacked."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from experiments.robustdlrt import published
from experiments.runs import Options
from robustlr.training._methods import unused_options


class Attack(NamedTuple):
    """One column, by the paper's name for it. `trials.ATTACKS` says what each name does, and in which units."""

    name: str
    eps: float


class Row(NamedTuple):
    """Of several candidates, the one with the best PGD-20 accuracy on validation is reported."""

    label: str
    candidates: list[Options]
    published: str = ""


@dataclasses.dataclass(frozen=True)
class Setting:
    """A data set, a model, and how they are trained and measured.

    Attributes:
        options: For `training.Config`. Each method takes those that it has.
        beta: The regulariser's weight. Tuning also tries a third of it, and three times as much.
        strong: The ensemble of the strong attack.
        examples: The test images to attack.
        tuned: Whether to tune at all.
        resplit: Whether each seed draws its own test split. It then tunes for itself, as another seed's validation
            split would hold some of its test images.
    """

    dataset: str
    options: Options
    beta: float
    seeds: int
    strong: str
    examples: int
    tuned: bool = True
    resplit: bool = False

    def run(self, method: str, **changes: Any) -> Options:
        # Beside a compression, a rank would be a ceiling, and leave the model smaller than its label.
        unused = unused_options(method) + ["tolerance", "rank"] * ("compression" in changes)
        return (
            {name: value for name, value in self.options.items() if name not in unused} | changes | {"method": method}
        )

    def candidates(self, method: str, option: str, middle: float, factor: float, **changes: Any) -> list[Options]:
        """With `option` at `middle`, and if `tuned`, a `factor` to either side of it."""
        values = [float(f"{middle * factor**power:.3g}") for power in ((-1, 0, 1) if self.tuned else (0,))]
        return [self.run(method, **changes | {option: value}) for value in values]

    def rows(self, figures: Sequence[str], **changes: Any) -> list[Row]:
        """The paper's three, and plain DLRT with weight decay, tuned like the regulariser."""
        regularised = self.candidates("robust-dlrt", "beta", self.beta, 3, **changes)
        decayed = self.candidates("dlrt", "weight_decay", _DECAY, 9, **changes)
        candidates = [self.run("dense", **changes)], [self.run("dlrt", **changes)], regularised
        return [*map(Row, ("Dense", "DLRT", "RobustDLRT"), candidates, figures), Row("DLRT, weight decay", decayed)]


class Study(NamedTuple):
    """One table. A black-box attack is crafted on the model of its first row."""

    description: str
    setting: Setting
    attacks: list[Attack]
    rows: list[Row]


STRONG_EPS = 1 / 255
_DIFFERENCES = (
    "Our compression counts the whole model, attacks use the data's own statistics, and the Mixup attack works on the "
    "logits of a grey image."
)
_DECAY = 1.0  # AdamW multiplies it by the rate.
_HALF_BATCH = {"adversarial": "half-batch", "eps": 0.1 * 0.226, "eps_warmup": 0.0, "keep": "last"}
_RIVALS: dict[str, tuple[str, Options]] = {
    "Cayley SGD": ("cayley", {}),
    "Projected SGD": ("projected", {}),
    "CondLR 0.5": ("condlr", {"band": 0.5}),
    "CondLR 0.1": ("condlr", {"band": 0.1}),
    "Simultaneous": ("simultaneous", {}),
    "SVDPrune": ("svd-prune", {}),
}


def _columns(**radii: Sequence[float]) -> list[Attack]:
    return [Attack(name.replace("_", "-"), eps) for name, values in radii.items() for eps in values]


_MAIN = _columns(l2_fgsm=(0.05, 0.1, 0.3), jitter=(0.035, 0.045), mixup=(0.025, 0.1, 0.75))


def _rival(setting: Setting, label: str) -> Row:
    name, _, size = label.partition(", ")
    method, changes = _RIVALS[name]
    changes = changes | ({"compression": int(size.rstrip("%")) / 100} if size else {})
    if method in ("cayley", "projected", "condlr"):
        candidates = setting.candidates(method, "learning_rate", 0.05, 3, optimizer="sgd", **changes)
    elif method == "svd-prune":
        candidates = setting.candidates(method, "sparsity", 1.0, 10, **changes)
    else:
        candidates = [setting.run(method, **changes)]
    return Row(label, candidates, published.RIVALS[label])


def _beside_the_main_table(photos: Setting, objects: Setting, rivals: Sequence[str]) -> dict[str, Study]:
    """The paper has `photos` for VGG16 on UC Merced, and `objects` for VGG16 on CIFAR-10."""
    control = photos.rows(["", "", ""])[-1]
    ours = [Row("RobustDLRT", photos.rows(["", "", ""])[2].candidates), control]
    simultaneous = [
        Row("Simultaneous", [plain := photos.run("simultaneous", compression=0.95)]),
        Row("Simultaneous, regularised", [plain | {"beta": photos.beta}], published.SIMULTANEOUS),
    ]
    full = [
        Row(f"Dense, beta {beta:g}", [photos.run("full-rank", beta=beta) if beta else photos.run("dense")], figures)
        for beta, figures in published.FULL_RANK.items()
    ]
    betas = [float(f"{photos.beta * factor:.3g}") for factor in (1 / 9, 1 / 3, 1, 3)]
    sweep = [Row("Beta 0", [photos.run("dlrt")])]
    sweep += [Row(f"Beta {beta:g}", [photos.run("robust-dlrt", beta=beta)]) for beta in betas]
    return {
        "methods": Study(
            "Tables 4 and 7. The rivals' published sizes are shares of the rank, and ours of the parameters. The "
            "three forms of SGD have clipped gradients, and any tuning starts from the rate of CondLR's training from "
            "scratch.",
            objects,
            _columns(l1_fgsm=(0.002, 0.004, 0.006), l2_pgd=(0.1, 0.2, 0.3)),
            objects.rows(published.METHODS) + [_rival(objects, label) for label in rivals],
        ),
        "simultaneous": Study("Table 1.", photos, _columns(l2_fgsm=[0.1]), [*simultaneous, *ours]),
        "black-box": Study("Table 5.", photos, _columns(black_box=(0.1, 0.5, 1.0)), photos.rows(published.BLACK_BOX)),
        "adversarial": Study(
            "Table 6. The paper gives no radius for training; ours is about 0.1 standard deviations.",
            photos,
            _columns(l2_fgsm=(0.1, 0.5, 1.0)),
            photos.rows(published.ADVERSARIAL, **_HALF_BATCH),
        ),
        "full-rank": Study(
            "Table 10.",
            photos,
            _columns(l2_fgsm=(0.1, 0.3)),
            [*full, Row("Dense, weight decay", [photos.run("dense", weight_decay=_DECAY)])],
        ),
        "beta": Study("Beta against compression.", photos, _columns(l2_fgsm=[0.1]), [*sweep, control]),
    }


def _noted(studies: dict[str, Study], note: str) -> dict[str, Study]:
    return {name: s._replace(description=f"{s.description} {note} {_DIFFERENCES}") for name, s in studies.items()}


def _smoke() -> dict[str, Study]:
    setting = Setting("digits", {"model": "convnet", "epochs": 1, "rank": 4}, 0.003, 1, "quick", 8, tuned=False)
    rows = setting.rows(published.MAIN["ucmerced", "vgg16"])
    return {"main": Study("A check of the script.", setting, _columns(black_box=[0.1], mixup=[0.1]), rows[::2])}


def _cpu() -> dict[str, Study]:
    options = {"model": "timm/resnet18.a1_in1k", "epochs": 4, "rank": 48, "tolerance": 0.1}
    setting = Setting("ucmerced", options, 0.075, 1, "quick", 200, tuned=False)
    main = Study("Table 2.", setting, _MAIN, setting.rows(published.MAIN["ucmerced", "vgg16"]))
    rivals = [label for label in published.RIVALS if "50%" not in label and "0.1" not in label]
    note = "An untuned, short run of ResNet-18 on UC Merced. The paper has VGG16, and in Tables 4 and 7 CIFAR-10."
    studies = {"main": main} | _beside_the_main_table(setting, setting, rivals)
    small = {"model": "convnet", "width": 2, "epochs": 8, "compression": 0.8, "batch_size": 128, "augment": "flip"}
    objects = Setting("cifar10", small, 0.075, 3, "standard", 500)
    rows = objects.rows(["", "", ""])
    # Weight decay reaches the dense first and last layers, so the regulariser gets a row in which it does too.
    everywhere = Row("RobustDLRT, all layers", [run | {"regularize_ends": True} for run in rows[2].candidates])
    return _noted(studies, note) | {
        "autoattack": Study(
            "Whether the regulariser's gain outlasts AutoAttack: a small network on CIFAR-10, from scratch.",
            objects,
            _columns(l2_fgsm=[0.1], jitter=[0.035], mixup=[0.1]),
            [*rows[:3], everywhere, rows[3]],
        )
    }


# Tables 8 and 9: the checkpoint, epochs, weight decay and tolerance, and beta for FGSM on UC Merced and elsewhere.
_MODELS = {
    "vgg16": ("timm/vgg16.tv_in1k", 20, 0.0, 0.1, 0.075, 0.05),
    "vgg11": ("timm/vgg11.tv_in1k", 20, 0.0, 0.05, 0.1, 0.15),
    "vit-b16": ("google/vit-base-patch16-224", 5, 1e-3, 0.08, 0.1, 0.01),
    "vit-l32": ("google/vit-large-patch32-224-in21k", 10, 1e-4, 0.013, 0.075, 0.075),
}
_DATA: dict[str, tuple[int, Options]] = {
    "ucmerced": (256, {"batch_size": 16}),
    "cifar10": (32, {"batch_size": 128, "augment": "flip"}),
    "imagenet": (224, {"batch_size": 256, "rank": 200, "coefficient_steps": 75, "validation": 0.005}),
}


def _paper_setting(dataset: str, model: str) -> Setting:
    (source, epochs, decay, tolerance, *betas), (side, own) = _MODELS[model], _DATA[dataset]
    options = {"preset": "paper", "model": source, "epochs": epochs, "weight_decay": decay, "tolerance": tolerance}
    options |= {"coefficient_steps": 10, "image_size": 224 if "vit" in model else side} | own
    photos, seeds = dataset == "ucmerced", 1 if dataset == "imagenet" else 10
    return Setting(dataset, options, betas[not photos], seeds, "standard", 10_000, resplit=photos)


def _paper() -> dict[str, Study]:
    studies = {}
    for (dataset, model), figures in published.MAIN.items():
        setting, large = _paper_setting(dataset, model), dataset == "imagenet"
        studies[f"{dataset}-{model}"] = Study(
            "Table 3. Its epochs take 26:07 minutes on an A100, and 27:51 with the regulariser."
            if large
            else "Table 2.",
            setting,
            _MAIN[:5] if large else _MAIN,
            setting.rows(figures),
        )
    photos, objects = (_paper_setting(dataset, "vgg16") for dataset in ("ucmerced", "cifar10"))
    studies |= _beside_the_main_table(photos, objects, list(published.RIVALS))
    note = "The paper takes the best beta for each attack, and we take one on validation."
    return _noted(studies, f"{note} Each seed tests on its own fifth of UC Merced.")


SCALES: dict[str, Callable[[], dict[str, Study]]] = {"smoke": _smoke, "cpu": _cpu, "paper": _paper}
