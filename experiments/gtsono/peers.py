"""PyTorch's side of the timings: the same network, differentiated through torchdiffeq's RK4 steps.

That is faster than its adjoint method, which solves a second time.
"""

import numpy as np
import torch
import torchdiffeq
from torch import nn

from experiments.gtsono.step_times import Solve
from experiments.harness.pytorch import on_device
from experiments.harness.workloads import CLASSES, Timed


class Block(nn.Module):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(65, 64, 3, padding=1) for _ in range(2))
        self.size = 1 / steps

    def slope(self, t: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        def timed(x: torch.Tensor) -> torch.Tensor:
            return torch.cat([x, t.expand_as(x[:, :1])], 1)

        return self.second(timed(self.first(timed(x)).relu()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        span = torch.tensor([0.0, 1.0], device=x.device)
        return torchdiffeq.odeint(self.slope, x, span, method="rk4", options={"step_size": self.size})[-1]


def network(solver_steps: int) -> nn.Module:
    halvings = [layer for _ in range(2) for layer in (nn.ReLU(inplace=True), nn.Conv2d(64, 64, 4, 2, 1, bias=False))]
    head = nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)
    return nn.Sequential(nn.Conv2d(3, 64, 3, bias=False), *halvings, Block(solver_steps), *head)


def prepare(case: str, work: Solve, x: np.ndarray, y: np.ndarray) -> Timed:
    model, images, labels = on_device(case, lambda: network(work.solver_steps), x, y)

    def gradient() -> float:
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        return loss.item()

    return lambda: [gradient() for _ in range(work.steps)]
