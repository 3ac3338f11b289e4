"""PyTorch's side: transformers' BERT, dense."""

import numpy as np
import torch
import transformers

from experiments.harness.pytorch import DEVICE, adamw_steps
from experiments.harness.workloads import Timed
from experiments.speed.text.steps import Texts


def prepare(case: str, work: Texts, x: np.ndarray, y: np.ndarray) -> Timed:
    torch.manual_seed(0)
    config = transformers.BertConfig.from_dict(work.config)
    model = transformers.AutoModelForSequenceClassification.from_config(config).to(DEVICE).train()
    ids, labels = (torch.from_numpy(each).to(DEVICE) for each in (x, y))
    return adamw_steps(model, 1e-4, lambda: model(ids, labels=labels).loss, 2)
