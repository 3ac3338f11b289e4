"""What is attacked: a network for grey images and one for colour, with their radii, and each scale's sizes."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

Weights = dict[str, np.ndarray]


class Convolution(NamedTuple):
    """Padded by one pixel on each side, and followed by a ReLU."""

    channels: int
    window: int
    stride: int


@dataclasses.dataclass(frozen=True)
class Subject:
    """Convolutions, one hidden layer and the logits. It is trained with `pgd_steps` of its first threat."""

    convolutions: tuple[Convolution, ...]
    hidden: int
    threats: tuple[tuple[str, float], ...]
    pgd_steps: int


# On MNIST 0.6 million multiply-adds, and on CIFAR-10 9.7 million.
GREY = Subject((Convolution(16, 4, 2), Convolution(32, 4, 2)), 100, (("linf", 0.3), ("l2", 2.0)), pgd_steps=10)
COLOUR = Subject(
    (Convolution(32, 3, 1), Convolution(64, 3, 2), Convolution(64, 3, 2), Convolution(128, 3, 2)),
    256,
    (("linf", 8 / 255),),
    pgd_steps=2,
)


class Scale(NamedTuple):
    training_steps: int
    ensemble_examples: int
    single_examples: int


SCALES = {"smoke": Scale(8, 4, 4), "cpu": Scale(3000, 500, 200), "paper": Scale(40_000, 10_000, 1000)}


def subject_for(x: Any) -> Subject:
    return COLOUR if x.shape[-1] == 3 else GREY
