"""The models, sizes and recovery budgets at each scale."""

import dataclasses
from typing import Any

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@dataclasses.dataclass(frozen=True)
class Case:
    """One model at one size.

    Attributes:
        dataset: Its name in --data.
        options: For `CompressConfig`, without the data. `trained` takes the place of their model.
        trained: The options of a dense run that is trained first.
        other_text: For a language model, the name of a text of another kind.
        peer: Whether Torch-Pruning has a go too.
        int8: Whether the model and the dense one are also measured in int8.
    """

    title: str
    dataset: str
    options: dict[str, Any]
    trained: dict[str, Any] | None = None
    other_text: str | None = None
    peer: bool = True
    int8: bool = False


_RESNET = {"model": "timm/resnet18.a1_in1k", "method": "dense", "epochs": 10}

# The steps fill the stated minutes on 2 cores.
_CPU = {
    "distilbert-4": Case(
        "DistilBERT on SST-2, 4x", "sst2", {"model": DISTILBERT, "compression": 0.75, "recover_steps": 1500}
    ),
    "distilbert-10": Case(
        "DistilBERT on SST-2, 10x", "sst2", {"model": DISTILBERT, "compression": 0.9, "recover_steps": 2000}, int8=True
    ),
    "distilgpt2": Case(
        "distilgpt2 on WikiText-2, 30% removed",
        "wikitext2",
        {"model": "distilbert/distilgpt2", "compression": 0.3, "recover_steps": 250},
        other_text="sst2",
    ),
    "resnet18": Case("ResNet-18 on UC Merced, 10x", "ucmerced", {"compression": 0.9, "recover_steps": 1600}, _RESNET),
    "dinov2": Case(
        "DINOv2-small on photos, half removed",
        "photos",
        {"model": "facebook/dinov2-small", "compression": 0.5, "recover_steps": 0},
        peer=False,
    ),
}
_SMOKE = {
    "mlp": Case(
        "A small net on the digits",
        "digits",
        {"compression": 0.9, "recover_steps": 20},
        {"model": "mlp", "method": "dense", "epochs": 2},
        peer=False,
    )
}
SCALES = {"smoke": _SMOKE, "cpu": _CPU}
