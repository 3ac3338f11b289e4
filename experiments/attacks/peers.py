"""The peers: pyautoattack on the same weights in PyTorch, and foolbox on the JAX network itself."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from experiments.attacks.subjects import Subject, Weights, subject_for
from experiments.harness.pytorch import DEVICE, batch_on_device


class Network(nn.Module):
    """Its weights are buffers, so that no attack computes their gradients."""

    def __init__(self, subject: Subject, weights: Weights) -> None:
        super().__init__()
        self.strides = [convolution.stride for convolution in subject.convolutions]
        for name, array in weights.items():
            if name == "hidden":  # Its rows follow a channels-last map.
                array = array.reshape(-1, subject.convolutions[-1].channels, subject.hidden).swapaxes(0, 1)
                array = array.reshape(-1, subject.hidden)
            array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
            self.register_buffer(name, torch.from_numpy(array.copy()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, get = 4 * x - 2, self.get_buffer
        for n, stride in enumerate(self.strides):
            x = nn.functional.conv2d(x, get(f"kernel{n}"), get(f"bias{n}"), stride, 1).relu_()
        x = nn.functional.linear(x.flatten(1), get("hidden"), get("hidden_bias")).relu_()
        return nn.functional.linear(x, get("head"), get("head_bias"))


def prepare(
    attack: str, seed: int, weights: Weights, x: np.ndarray, y: np.ndarray, norm: str, eps: float
) -> Callable[[], Any]:
    """A call that gives the adversarial inputs, channels last."""
    if attack == "pgd":
        return _foolbox(weights, x, y, norm, eps)
    import pyautoattack

    model = Network(subject_for(x), weights).to(DEVICE).eval()
    images, labels = batch_on_device(x, y)
    peer = pyautoattack.AutoAttack(model, norm=norm.title(), eps=eps, seed=seed, device=DEVICE, version="standard")
    if attack != "standard":
        peer.attacks_to_run = [attack]  # With the standard version's settings.
    return lambda: peer.run_standard_evaluation(images, labels)[0].permute(0, 2, 3, 1).cpu().numpy()


def _foolbox(weights: Weights, x: np.ndarray, y: np.ndarray, norm: str, eps: float) -> Callable[[], Any]:
    import foolbox
    import jax

    from experiments.attacks.ours import PGD_STEPS, network

    weights, images, labels = jax.device_put((weights, x, y))
    model = foolbox.JAXModel(functools.partial(jax.jit(network), weights), bounds=(0, 1))
    attack = {"linf": foolbox.attacks.LinfPGD, "l2": foolbox.attacks.L2PGD}[norm]
    pgd = attack(rel_stepsize=2.5 / PGD_STEPS, steps=PGD_STEPS)
    return lambda: np.asarray(pgd(model, images, labels, epsilons=eps)[1])
