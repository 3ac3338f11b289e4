"""PyTorch's side of the benchmark: the same networks, dense and with tensorly-torch's Tucker layers."""

import numpy as np
import torch
from torch import nn

from experiments.harness.pytorch import adamw_steps, on_device
from experiments.harness.workloads import CLASSES, CYCLE, Timed, Workload


def prepare(case: str, workload: Workload, x: np.ndarray, y: np.ndarray) -> Timed:
    def build() -> nn.Module:
        model = MODELS[workload.model]()
        if case.startswith("tensorly"):
            _factorize(model, workload)
        return model

    model, images, labels = on_device(case, build, x, y)
    return adamw_steps(model, 1e-3, lambda: nn.functional.cross_entropy(model(images), labels), CYCLE)


def vgg11() -> nn.Module:
    layers: list[nn.Module] = []
    channels = 3
    for stage in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for width in stage:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)]
            channels = width
        layers.insert(-1, nn.MaxPool2d(2))  # Before the ReLU, as in ours.
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))


class Residual(nn.Module):
    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        stride = n_out // n_in
        self.main = nn.Sequential(_normed(n_in, n_out, 3, stride), nn.ReLU(inplace=True), _normed(n_out, n_out, 3, 1))
        self.shortcut = _normed(n_in, n_out, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.main(x) + self.shortcut(x))


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = _normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


MODELS = {"vgg11": vgg11, "resnet18": resnet18}


def _normed(n_in: int, n_out: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(n_in, n_out, size, stride, size // 2, bias=False), nn.BatchNorm2d(n_out))


def _factorize(model: nn.Module, workload: Workload) -> None:
    """Swaps every convolution but the first for a Tucker layer whose ranks are our capacities."""
    import tltorch

    for name, conv in [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Conv2d)][1:]:
        c_in, c_out = workload.capacities(conv.in_channels, conv.out_channels, pointwise=conv.kernel_size == (1, 1))
        layer = tltorch.FactorizedConv(
            conv.in_channels,
            conv.out_channels,
            conv.kernel_size,
            stride=conv.stride,
            padding=conv.padding,
            bias=conv.bias is not None,
            factorization="tucker",
            rank=(c_out, c_in, *conv.kernel_size),
            implementation="factorized",
        )
        layer.reset_parameters(std=(2 / conv.weight[0].numel()) ** 0.5)
        model.set_submodule(name, layer)
