"""Clean inputs beside the adversarial ones that were found for them."""

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MOST_PICTURES = 8


def pictures(clean: np.ndarray, adversarial: np.ndarray, truths: Sequence[str], answers: Sequence[str]) -> bytes:
    """A PNG with a column for each example: the input, its change, and the result. What is no image is a curve."""
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(0.4 + 1.25 * len(clean), 4.2), layout="constrained")
        grid = figure.subplots(3, len(clean), squeeze=False)
        low, high = min(clean.min(), adversarial.min()), max(clean.max(), adversarial.max())
        for column, before, after, truth, answer in zip(grid.T, clean, adversarial, truths, answers, strict=True):
            reach = np.abs(after - before).max() or 1
            _show(column[0], before, low, high, truth)
            _show(column[1], after - before, -reach, reach, "")
            _show(column[2], after, low, high, answer)
        for axes, label in zip(grid[:, 0], ("clean", "change, enlarged", "adversarial"), strict=True):
            axes.set_ylabel(label)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=100, metadata={"Software": None})
    return buffer.getvalue()


def _show(axes: Axes, values: np.ndarray, low: float, high: float, title: str) -> None:
    scaled = np.clip((values - low) / (high - low or 1), 0, 1)
    if values.ndim == 3:
        image = scaled if values.shape[-1] == 3 else scaled.mean(-1)
        axes.imshow(image, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    else:
        axes.plot(scaled.ravel(), linewidth=1)
        axes.set_ylim(-0.05, 1.05)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title if len(title) <= 18 else f"{title[:17]}…", fontsize=9)
