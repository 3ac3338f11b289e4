"""PyTorch's side of the timings: FGSM training with ELLE or GradAlign, written for speed.

The attack computes no gradient of the weights, and GradAlign reuses the attack's gradient.
"""

import numpy as np
import torch
from torch import nn

from experiments.harness.pytorch import DEVICE, adamw_steps, on_device
from experiments.harness.workloads import CLASSES, Timed, Workload
from experiments.speed.peers import vgg11

_EPS, _WEIGHT = 8 / 255, 0.1


def prepare(case: str, workload: Workload, x: np.ndarray, y: np.ndarray) -> Timed:
    model, images, labels = on_device(case, {"vgg11": vgg11, "preact-resnet18": preact_resnet18}[workload.model], x, y)

    def nearby() -> torch.Tensor:
        return images + torch.empty_like(images).uniform_(-_EPS, _EPS)

    def input_gradient(u: torch.Tensor, *, create_graph: bool) -> torch.Tensor:
        u = u.detach().requires_grad_()
        loss = nn.functional.cross_entropy(model(u), labels, reduction="sum")
        return torch.autograd.grad(loss, u, create_graph=create_graph)[0]

    def elle(_: torch.Tensor) -> torch.Tensor:
        a, b, t = nearby(), nearby(), torch.rand(len(images), device=DEVICE)
        logits = model(torch.cat([a, b, torch.lerp(a, b, t[:, None, None, None])]))
        at_a, at_b, at_c = nn.functional.cross_entropy(logits, labels.repeat(3), reduction="none").chunk(3)
        return (at_c - torch.lerp(at_a, at_b, t)).square().mean()

    def gradalign(here: torch.Tensor) -> torch.Tensor:
        there = input_gradient(nearby(), create_graph=True)
        return 1 - nn.functional.cosine_similarity(here.flatten(1), there.flatten(1)).mean()

    penalty = elle if "elle" in case else gradalign

    def penalised_loss() -> torch.Tensor:
        here = input_gradient(images, create_graph=False)
        loss = nn.functional.cross_entropy(model((images + _EPS * here.sign()).clamp(0, 1)), labels)
        return loss + _WEIGHT * penalty(here)

    return adamw_steps(model, 1e-4, penalised_loss, 1)


class PreActivated(nn.Module):
    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        stride = n_out // n_in
        self.entry = _activation(n_in)
        self.main = nn.Sequential(_conv(n_in, n_out, 3, stride), _activation(n_out), _conv(n_out, n_out, 3, 1))
        self.shortcut = _conv(n_in, n_out, 1, stride) if stride > 1 else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.entry(x)
        return self.main(h) + (x if self.shortcut is None else self.shortcut(h))


def preact_resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    head = _activation(512), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)
    return nn.Sequential(_conv(3, 64, 3, 1), *map(PreActivated, widths, widths[1:]), *head)


def _activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def _conv(n_in: int, n_out: int, size: int, stride: int) -> nn.Module:
    return nn.Conv2d(n_in, n_out, size, stride, size // 2, bias=False)
