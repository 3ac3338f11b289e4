"""Refuses batches that the data or the devices cannot give."""

from robustlr.data import Dataset
from robustlr.options import CompressConfig, Config
from robustlr.runtime import Devices
from robustlr.tasks import training_size


def check_batches(config: Config | CompressConfig, dataset: Dataset, devices: Devices) -> None:
    size, augment, noun = config.batch_size, config.augment, "people" if config.unit == "person" else "examples"
    if size > (most := training_size(dataset, config)):
        raise ValueError(f"--batch-size must be at most the {most:,} training {noun}, got {size:,}.")
    if size % devices.count:
        raise ValueError(f"--batch-size must be a multiple of the {devices.count} devices, got {size}.")
    if augment != "none" and len(dataset.input_shape) != 3:
        raise ValueError(f"--augment {augment} needs images, got examples of shape {dataset.input_shape}.")
