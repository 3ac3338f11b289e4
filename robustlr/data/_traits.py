"""What defaults need to know about a data set's inputs."""

from robustlr.data._dataset import Dataset, channel_statistics


def image_side(dataset: Dataset) -> int:
    return min(dataset.input_shape[:2]) if len(dataset.input_shape) == 3 else 0


def is_colour(dataset: Dataset) -> bool:
    return dataset.bounds is not None and dataset.input_shape[-1] == 3


def default_radii(dataset: Dataset, norm: str) -> tuple[float, ...]:
    """Four radii, each twice the last, over which a model without adversarial training usually breaks."""
    if dataset.bounds is None:
        least = float(f"{0.025 * channel_statistics(dataset.train)[1].min():.1g}") * (1 if norm == "linf" else 4)
    elif norm == "linf":
        least = 0.5 / 255 if is_colour(dataset) else 0.025
    else:
        least = 0.0625 if is_colour(dataset) else 0.25
    return tuple(least * 2**doubling for doubling in range(4))
