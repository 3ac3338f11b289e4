"""Refuses batches that the data or the devices cannot give."""

from robustlr.data import Dataset
from robustlr.runtime import Devices


def check_batches(size: int, augment: str, dataset: Dataset, devices: Devices) -> None:
    if size > (rows := len(dataset.train)):
        raise ValueError(f"--batch-size must be at most the {rows:,} training examples, got {size:,}.")
    if size % devices.count:
        raise ValueError(f"--batch-size must be a multiple of the {devices.count} devices, got {size}.")
    if augment != "none" and len(dataset.input_shape) != 3:
        raise ValueError(f"--augment {augment} needs images, got examples of shape {dataset.input_shape}.")
