"""What each scale trains, and how it is attacked."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from experiments.harness.runs import Options
from experiments.harness.studies import Row
from experiments.robustdlrt import published
from experiments.robustdlrt.published import Attack, Figures, columns, under
from robustlr.options import unused_options

_DECAY = 1.0  # AdamW multiplies it by the rate.


@dataclasses.dataclass(frozen=True)
class Setting:
    """A data set, a model, and how they are trained and measured.

    Attributes:
        options: For `training.Config`. Each method takes those that it has.
        beta: The regulariser's weight. Tuning also tries a third of it, and three times as much.
        strong: The ensemble of the strong attack, or its one stage.
        examples: The test images to attack.
        tuned: Whether to tune at all.
        resplit: Whether each seed draws its own test split. It then tunes for itself, as another seed's validation
            split would hold some of its test images.
        decay: The control's weight decay, and the factor to either side of it that tuning tries.
    """

    dataset: str
    options: Options
    beta: float
    seeds: int
    strong: str
    examples: int
    tuned: bool = True
    resplit: bool = False
    decay: tuple[float, float] = (_DECAY, 3)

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

    def rows(self, attacks: Sequence[Attack] = (), figures: Sequence[Figures] = ({},) * 3, **changes: Any) -> list[Row]:
        """The paper's three, and plain DLRT with weight decay, tuned like the regulariser."""
        regularised = self.candidates("robust-dlrt", "beta", self.beta, 3, **changes)
        decayed = self.candidates("dlrt", "weight_decay", *self.decay, **changes)
        candidates = [self.run("dense", **changes)], [self.run("dlrt", **changes)], regularised
        theirs = [under(attacks, row) for row in figures]
        return [*map(Row, ("Dense", "DLRT", "RobustDLRT"), candidates, theirs), Row("DLRT, weight decay", decayed)]


class Study(NamedTuple):
    """One table. A black-box attack is crafted on the model of its first row.

    Of a row's candidates, the one with the best PGD-20 accuracy on validation is reported. Its `published` has the
    paper's figures `under` the study's own columns. With `spectra` it has condition numbers.
    """

    description: str
    setting: Setting
    attacks: list[Attack]
    rows: list[Row]
    spectra: bool = False

    @property
    def dataset(self) -> str:
        return self.setting.dataset

    @property
    def seeds(self) -> int:
        return self.setting.seeds


STRONG_EPS = 1 / 255
_DIFFERENCES = (
    "Our compression counts the whole model, attacks use the data's own statistics, and the Mixup attack works on the "
    "logits of a grey image."
)
_HALF_BATCH = {"adversarial": "half-batch", "eps": 0.1 * 0.226, "eps_warmup": 0.0, "keep": "last"}
_RIVALS: dict[str, tuple[str, Options]] = {
    "Cayley SGD": ("cayley", {}),
    "Projected SGD": ("projected", {}),
    "CondLR 0.5": ("condlr", {"band": 0.5}),
    "CondLR 0.1": ("condlr", {"band": 0.1}),
    "Simultaneous": ("simultaneous", {}),
    "SVDPrune": ("svd-prune", {}),
}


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
    return Row(label, candidates, under(published.METHODS_ATTACKS, published.RIVALS[label]))


def _beside_the_main_table(photos: Setting, objects: Setting, rivals: Sequence[str]) -> dict[str, Study]:
    """The paper has `photos` for VGG16 on UC Merced, and `objects` for VGG16 on CIFAR-10."""
    control = photos.rows()[-1]
    ours = [Row("RobustDLRT", photos.rows()[2].candidates), control]
    theirs = under(published.SIMULTANEOUS_ATTACKS, published.SIMULTANEOUS)
    simultaneous = [
        Row("Simultaneous", [plain := photos.run("simultaneous", compression=0.95)]),
        Row("Simultaneous, regularised", [plain | {"beta": photos.beta}], theirs),
    ]
    full = [
        Row(
            f"Dense, beta {beta:g}",
            [photos.run("full-rank", beta=beta) if beta else photos.run("dense")],
            under(published.FULL_RANK_ATTACKS, figures),
        )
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
            published.METHODS_ATTACKS,
            objects.rows(published.METHODS_ATTACKS, published.METHODS) + [_rival(objects, label) for label in rivals],
        ),
        "simultaneous": Study("Table 1.", photos, published.SIMULTANEOUS_ATTACKS, [*simultaneous, *ours]),
        "black-box": Study(
            "Table 5.",
            photos,
            published.BLACK_BOX_ATTACKS,
            photos.rows(published.BLACK_BOX_ATTACKS, published.BLACK_BOX),
        ),
        "adversarial": Study(
            "Table 6. The paper gives no radius for training; ours is about 0.1 standard deviations.",
            photos,
            published.ADVERSARIAL_ATTACKS,
            photos.rows(published.ADVERSARIAL_ATTACKS, published.ADVERSARIAL, **_HALF_BATCH),
        ),
        "full-rank": Study(
            "Table 10.",
            photos,
            published.FULL_RANK_ATTACKS,
            [*full, Row("Dense, weight decay", [photos.run("dense", weight_decay=_DECAY)])],
        ),
        "beta": Study("Beta against compression.", photos, columns(l2_fgsm=[0.1]), [*sweep, control]),
    }


def _noted(studies: dict[str, Study], note: str) -> dict[str, Study]:
    return {name: s._replace(description=f"{s.description} {note} {_DIFFERENCES}") for name, s in studies.items()}


def _smoke() -> dict[str, Study]:
    setting = Setting("digits", {"model": "convnet", "epochs": 1, "rank": 4}, 0.003, 1, "quick", 8, tuned=False)
    attacks = columns(black_box=[0.1], mixup=[0.1])
    rows = setting.rows(attacks, published.MAIN["ucmerced", "vgg16"])
    return {"main": Study("A check of the script.", setting, attacks, rows[::2])}


def _nearest_to_the_paper() -> dict[str, Study]:
    """Its recipe, in batches of 32, on pretrained nets without BatchNorm, at the sizes that two cores allow."""
    shared = {"preset": "paper", "coefficient_steps": 10, "rank": 64, "validation": 0.2}
    vgg = shared | {"model": "experiments.robustdlrt.small_vgg:vgg16", "epochs": 20, "tolerance": 0.1}
    vit = shared | {"model": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "epochs": 5, "tolerance": 0.08}
    cases = {
        "vgg16": ("VGG16's pretrained convolutions under a linear layer, at 32 px.", vgg, 0.075, "vgg16"),
        "vit-tiny": ("A pretrained ViT-tiny. The paper has ViT-B/16.", vit | {"weight_decay": 1e-3}, 0.1, "vit-b16"),
    }
    studies, attacks = {}, columns(l2_fgsm=[0.1, 0.3])
    for name, (description, options, beta, theirs) in cases.items():
        setting = Setting("ucmerced", options, beta, 3, "apgd-ce", 420, decay=(3.0, 3))
        dense, *low_rank = setting.rows(attacks, published.MAIN["ucmerced", theirs])
        dense = dataclasses.replace(dense, candidates=[dense.options | {"learning_rate": 1e-4}])
        description += " The dense model has a tenth of the paper's rate, which suits it better."
        studies[name] = Study(description, setting, attacks, [dense, *low_rank], spectra=True)
    return studies


def _cpu() -> dict[str, Study]:
    options = {"model": "timm/resnet18.a1_in1k", "epochs": 4, "rank": 48, "tolerance": 0.1, "augment": "shift-flip"}
    options |= {"kernel_scale": 0.0, "learning_rate": 0.003}
    setting = Setting("ucmerced", options, 0.075, 1, "quick", 200, tuned=False)
    attacks = published.MAIN_ATTACKS
    main = Study("Table 2.", setting, attacks, setting.rows(attacks, published.MAIN["ucmerced", "vgg16"]))
    rivals = [label for label in published.RIVALS if "50%" not in label and "0.1" not in label]
    note = "An untuned, short run of ResNet-18 on UC Merced. The paper has VGG16, and in Tables 4 and 7 CIFAR-10."
    studies = {"main": main} | _beside_the_main_table(setting, setting, rivals)
    small = {"model": "convnet", "width": 2, "epochs": 8, "compression": 0.8, "batch_size": 128, "augment": "flip"}
    objects = Setting("cifar10", small, 0.075, 3, "standard", 500, decay=(_DECAY, 9))
    rows = objects.rows()
    # Weight decay reaches the dense first and last layers, so the regulariser gets a row in which it does too.
    everywhere = Row("RobustDLRT, all layers", [run | {"regularize_ends": True} for run in rows[2].candidates])
    return (
        _noted(studies, note)
        | _nearest_to_the_paper()
        | {
            "autoattack": Study(
                "Whether the regulariser's gain outlasts AutoAttack: a small network on CIFAR-10, from scratch.",
                objects,
                columns(l2_fgsm=[0.1], jitter=[0.035], mixup=[0.1]),
                [*rows[:3], everywhere, rows[3]],
            )
        }
    )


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
        attacks = published.IMAGENET_ATTACKS if large else published.MAIN_ATTACKS
        studies[f"{dataset}-{model}"] = Study(
            "Table 3. Its epochs take 26:07 minutes on an A100, and 27:51 with the regulariser."
            if large
            else "Table 2.",
            setting,
            attacks,
            setting.rows(attacks, figures),
        )
    photos, objects = (_paper_setting(dataset, "vgg16") for dataset in ("ucmerced", "cifar10"))
    studies |= _beside_the_main_table(photos, objects, list(published.RIVALS))
    note = "The paper takes the best beta for each attack, and we take one on validation."
    return _noted(studies, f"{note} Each seed tests on its own fifth of UC Merced.")


SCALES = {"smoke": _smoke(), "cpu": _cpu(), "paper": _paper()}
