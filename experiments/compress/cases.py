"""The models, sizes and recovery budgets at each scale."""

import dataclasses
from typing import Any

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RECOVERIES = "none", "short", "full"


@dataclasses.dataclass(frozen=True)
class Case:
    """One model at one size.

    Attributes:
        dataset: Its name in --data.
        options: For `CompressConfig`, without the data. `trained` takes the place of their model.
        recoveries: The steps of the `"short"` one and the `"full"` one, if it has them.
        trained: The options of a dense run that is trained first.
        other_text: For a language model, the name of a text of another kind.
        peer: Whether Torch-Pruning has a go too.
        int8: Whether the model and the dense one are also measured in int8.
    """

    title: str
    dataset: str
    options: dict[str, Any]
    recoveries: dict[str, int]
    trained: dict[str, Any] | None = None
    other_text: str | None = None
    peer: bool = True
    int8: bool = False

    @property
    def eps(self) -> float | None:
        """The Linf radius that the dense run withstands, at which all models are attacked."""
        return (self.trained or {}).get("eps")

    def steps(self) -> dict[str, int]:
        return {"none": 0} | self.recoveries


_RESNET = {"model": "timm/resnet18.a1_in1k", "method": "dense", "epochs": 10}
_DEFENCE = {"adversarial": "n-fgsm", "eps": 2 / 255, "epochs": 12, "augment": "shift-flip", "monitor_examples": 0}

# A full recovery fills the stated minutes on 2 cores.
_CPU = {
    "distilbert-4": Case(
        "DistilBERT on SST-2, 4x", "sst2", {"model": DISTILBERT, "compression": 0.75}, {"short": 200, "full": 1400}
    ),
    "distilbert-10": Case(
        "DistilBERT on SST-2, 10x",
        "sst2",
        {"model": DISTILBERT, "compression": 0.9},
        {"short": 200, "full": 2000},
        int8=True,
    ),
    "distilgpt2": Case(
        "distilgpt2 on WikiText-2, 30% removed",
        "wikitext2",
        {"model": "distilbert/distilgpt2", "compression": 0.3},
        {"short": 20, "full": 200},
        other_text="sst2",
    ),
    "resnet18": Case(
        "ResNet-18 on UC Merced, 10x",
        "ucmerced",
        {"compression": 0.9},
        {"short": 200, "full": 1100},
        _RESNET | {"kernel_scale": 0.0},
        int8=True,
    ),
    "robust-resnet18": Case(
        "A robust ResNet-18 on UC Merced, 10x",
        "ucmerced",
        {"compression": 0.9, "attack_examples": 0},
        {"full": 1000},
        _RESNET | _DEFENCE | {"kernel_scale": 8.0},
    ),
    "dinov2": Case(
        "DINOv2-small on photos, half removed",
        "photos",
        {"model": "facebook/dinov2-small", "compression": 0.5},
        {},
        peer=False,
    ),
}
_SMOKE = {
    "mlp": Case(
        "A small net on the digits",
        "digits",
        {"compression": 0.9},
        {"full": 20},
        {"model": "mlp", "method": "dense", "epochs": 2},
        peer=False,
    )
}
SCALES = {"smoke": _SMOKE, "cpu": _CPU}
