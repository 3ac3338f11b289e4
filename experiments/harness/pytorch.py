"""What the peers' sides of the benchmarks share."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device() -> str:
    return torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu"


def peak_device_bytes() -> int | None:
    return torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else None


def batch_on_device(
    x: np.ndarray, y: np.ndarray, layout: torch.memory_format = torch.contiguous_format
) -> tuple[torch.Tensor, torch.Tensor]:
    """Channels-last images and their labels, as PyTorch's layers take them."""
    images = torch.from_numpy(x).permute(0, 3, 1, 2).contiguous(memory_format=layout)
    return images.to(DEVICE), torch.from_numpy(y).long().to(DEVICE)


def on_device(
    case: str, build: Callable[[], nn.Module], x: np.ndarray, y: np.ndarray
) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """A seeded model, the images and the labels, in the memory layout that the case names."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if case.endswith("channels-last") else torch.contiguous_format
    return build().to(DEVICE, memory_format=layout), *batch_on_device(x, y, layout)  # type: ignore[call-overload]


def adamw_steps(model: nn.Module, rate: float, loss: Callable[[], torch.Tensor], steps: int) -> Callable[[], float]:
    """That many steps of AdamW with clipping, as ours has."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)

    def take() -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            value = loss()
            value.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return value.item()

    return take
