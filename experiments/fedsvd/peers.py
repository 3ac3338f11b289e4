"""The peer's side of the timings: Opacus in hooks mode on a PEFT model, each batch padded to its longest row."""

from typing import Any

import numpy as np
import opacus
import peft
import torch
import transformers
from torch import nn

from experiments.harness.pytorch import DEVICE
from experiments.harness.workloads import Timed


class Classifier(nn.Module):
    def __init__(self, source: str) -> None:
        super().__init__()
        quiet: Any = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "add_pooling_layer": False}
        backbone = transformers.AutoModel.from_pretrained(source, **quiet)
        self.backbone = peft.get_peft_model(
            backbone, peft.LoraConfig(r=8, lora_alpha=8, target_modules=["query", "value"])
        )
        for name, parameter in self.backbone.named_parameters():
            parameter.requires_grad_("lora_B" in name)
        self.head = nn.Linear(backbone.config.hidden_size, 2)

    def forward(self, tokens: Any) -> torch.Tensor:
        mask = tokens["attention_mask"][..., None]
        return self.head((self.backbone(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))


def prepare(case: str, workload: Any, texts: list[str], labels: np.ndarray) -> Timed:
    model = opacus.GradSampleModule(Classifier(workload.model).to(DEVICE).train())
    plain = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], 0.1)
    optimizer = opacus.optimizers.DPOptimizer(
        plain, noise_multiplier=1, max_grad_norm=1, expected_batch_size=workload.batch
    )
    tokenize: Any = transformers.AutoTokenizer.from_pretrained(workload.model)
    options = {"padding": True, "truncation": True, "max_length": workload.tokens or 128, "return_tensors": "pt"}
    batches = [
        (
            tokenize(texts[start : start + workload.batch], **options).to(DEVICE),
            torch.tensor(labels[start : start + workload.batch]).to(DEVICE),
        )
        for start in range(0, len(texts), workload.batch)
    ]

    def steps() -> float:
        for tokens, y in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(tokens), y)
            loss.backward()
            optimizer.step()
        return loss.item()

    return steps
