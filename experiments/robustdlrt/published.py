"""The figures of Schotthöfer, Yang and Schnake (2025), in percent.

Each row has the compression rate, the clean accuracy, and the accuracy under each of its table's attacks. A dash
stands for a figure that was not published.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Attack(NamedTuple):
    """One column, by the paper's name for it. `accuracy.ATTACKS` says what each name does, and its units."""

    name: str
    eps: float


Figures = dict[str | Attack, str]  # One row, by column.

_ALWAYS = "removed", "clean"


def columns(**radii: Sequence[float]) -> list[Attack]:
    return [Attack(name.replace("_", "-"), eps) for name, values in radii.items() for eps in values]


def under(attacks: Sequence[Attack], figures: Figures) -> str:
    """A row's figures for a table with these columns, between spaces. Empty if it has none."""
    wanted: list[str | Attack] = [*_ALWAYS, *attacks]
    return " ".join(figures.get(column, "-") for column in wanted) if figures else ""


def _row(attacks: Sequence[Attack], text: str) -> Figures:
    return dict(zip((*_ALWAYS, *attacks), text.split(), strict=True))


def _rows(attacks: Sequence[Attack], *texts: str) -> list[Figures]:
    return [_row(attacks, text) for text in texts]


MAIN_ATTACKS = columns(l2_fgsm=(0.05, 0.1, 0.3), jitter=(0.035, 0.045), mixup=(0.025, 0.1, 0.75))
IMAGENET_ATTACKS = MAIN_ATTACKS[:5]
METHODS_ATTACKS = columns(l1_fgsm=(0.002, 0.004, 0.006), l2_pgd=(0.1, 0.2, 0.3))
SIMULTANEOUS_ATTACKS = columns(l2_fgsm=[0.1])
BLACK_BOX_ATTACKS = columns(black_box=(0.1, 0.5, 1.0))
ADVERSARIAL_ATTACKS = columns(l2_fgsm=(0.1, 0.5, 1.0))
FULL_RANK_ATTACKS = columns(l2_fgsm=(0.1, 0.3))

# Table 2, and for ImageNet the top-1 figures of Table 3: dense, DLRT and RobustDLRT.
MAIN = {
    ("ucmerced", "vgg16"): _rows(
        MAIN_ATTACKS,
        "0 94.40 86.71 76.40 54.96 89.58 85.05 77.77 37.25 23.05",
        "95.30 93.92 87.95 72.41 43.39 83.99 67.41 85.79 40.42 20.13",
        "95.84 94.61 89.12 78.68 53.30 88.33 79.81 90.33 70.12 47.31",
    ),
    ("ucmerced", "vgg11"): _rows(
        MAIN_ATTACKS,
        "0 94.23 89.93 78.66 39.45 90.25 85.24 83.10 40.34 22.01",
        "94.89 93.70 86.58 67.55 28.92 83.90 63.41 87.15 40.17 14.18",
        "94.59 93.57 87.90 72.96 32.85 86.77 74.31 88.00 60.97 28.56",
    ),
    ("ucmerced", "vit-b16"): _rows(
        MAIN_ATTACKS,
        "0 96.72 93.02 92.18 89.71 93.71 93.21 89.62 51.05 43.91",
        "86.7 96.38 91.21 82.10 62.45 86.67 79.81 80.48 41.52 35.91",
        "87.9 96.41 92.57 85.67 69.94 91.03 84.19 87.33 46.39 40.76",
    ),
    ("cifar10", "vgg16"): _rows(
        MAIN_ATTACKS,
        "0 89.82 76.22 63.78 34.97 78.60 73.54 71.51 37.36 16.12",
        "94.37 89.23 74.07 59.55 28.74 72.51 66.21 79.56 59.88 38.98",
        "94.18 89.49 76.04 62.08 32.77 75.53 69.93 87.62 84.80 81.26",
    ),
    ("cifar10", "vgg11"): _rows(
        MAIN_ATTACKS,
        "0 88.34 75.89 64.21 31.76 74.96 68.59 74.77 40.88 8.95",
        "95.13 88.13 72.02 55.83 21.59 66.98 58.57 79.42 47.95 22.92",
        "94.67 87.97 76.04 63.82 30.77 71.06 65.63 84.93 78.35 65.93",
    ),
    ("cifar10", "vit-b16"): _rows(
        MAIN_ATTACKS,
        "0 95.42 79.94 63.66 32.09 84.65 77.20 52.17 16.03 13.29",
        "73.42 95.39 79.50 61.62 30.32 83.33 76.16 58.32 17.43 14.49",
        "75.21 94.66 82.03 69.29 38.05 87.97 83.03 74.49 27.80 18.34",
    ),
    ("imagenet", "vit-l32"): _rows(
        IMAGENET_ATTACKS,
        "0 74.37 43.58 31.42 16.03 43.09 35.57",
        "58.02 72.27 42.70 30.32 15.47 43.98 38.44",
        "57.98 72.25 43.17 35.11 25.24 48.22 43.51",
    ),
}

# Tables 4 and 7 side by side. The paper quotes all but the first three rows from CondLR's, whose network differs.
METHODS = _rows(
    METHODS_ATTACKS,
    "0 89.83 78.61 64.66 53.71 63.01 40.77 29.93",
    "94.58 89.55 74.71 59.61 47.56 59.34 31.82 15.04",
    "94.35 89.35 78.72 66.02 54.15 62.58 34.75 16.59",
)
_RIVALS = {
    "Cayley SGD": "0 89.62 74.46 58.16 45.29 67.68 40.87 23.62",
    "Projected SGD": "0 89.70 74.55 58.32 45.74 67.64 40.86 23.64",
    "CondLR 0.5, 50%": "50 89.97 72.25 60.19 50.17 64.84 56.03 54.25",
    "CondLR 0.5, 80%": "80 89.33 68.23 48.54 36.66 57.45 28.30 17.84",
    "CondLR 0.1, 50%": "50 90.93 - - - 67.03 56.92 54.58",
    "CondLR 0.1, 80%": "80 90.48 - - - 61.00 33.70 23.97",
    "Simultaneous, 50%": "50 89.97 67.71 48.86 38.49 55.74 29.62 21.84",
    "Simultaneous, 80%": "80 88.10 64.24 42.66 29.90 51.40 20.97 10.37",
    "SVDPrune, 50%": "50 89.92 67.30 47.77 36.98 54.87 27.95 19.94",
    "SVDPrune, 80%": "80 87.99 63.57 42.06 29.27 50.64 20.16 9.57",
}
RIVALS = {label: _row(METHODS_ATTACKS, text) for label, text in _RIVALS.items()}

# The rest are for VGG16 on UC Merced: Tables 1, 5, 6 and 10.
SIMULTANEOUS = _row(SIMULTANEOUS_ATTACKS, "95.83 88.57 73.81")
BLACK_BOX = _rows(BLACK_BOX_ATTACKS, "- - 76.40 39.33 33.23", "- - 91.81 83.14 76.00", "- - 92.47 88.76 84.76")
ADVERSARIAL = _rows(
    ADVERSARIAL_ATTACKS, "- 92.61 91.91 91.90 89.91", "- 92.55 91.91 87.98 82.96", "- 92.49 92.49 90.98 89.42"
)
FULL_RANK = {
    0: _row(FULL_RANK_ATTACKS, "0 92.40 76.40 54.96"),
    0.01: _row(FULL_RANK_ATTACKS, "0 88.22 72.72 48.89"),
    0.1: _row(FULL_RANK_ATTACKS, "0 92.51 86.32 68.01"),
}
