"""A report's figures in words, for the terminal and the page alike."""

import math
from typing import Any

NORM_NAMES = {"linf": "Linf", "l2": "L2"}
ATTACK_NAMES = {
    "fgsm": "FGSM",
    "pgd": "PGD",
    "autoattack": "AutoAttack",
    "autoattack-plus": "AutoAttack (plus)",
    "quick": "Quick APGD",
}


def radius(eps: float) -> str:
    """In grey levels where that is the rounder number."""
    levels, plain = f"{eps * 255:.6g}", f"{eps:.6g}"
    return f"{levels}/255" if len(levels) < len(plain) - 3 else f"{eps:.4g}"


def threat(row: dict[str, Any]) -> str:
    return f"{NORM_NAMES[row['norm']]} {radius(row['eps'])}"


def stage_name(stage: str) -> str:
    return stage.upper() if stage.startswith(("apgd", "fab", "pgd", "fgsm")) else stage.title()


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def interval(accuracy: float, examples: int) -> tuple[float, float]:
    """Wilson's 95% interval for the sampling of examples."""
    z2 = 1.96**2 / examples
    centre, half = accuracy + z2 / 2, math.sqrt(z2 * accuracy * (1 - accuracy) + z2**2 / 4)
    return max((centre - half) / (1 + z2), 0), min((centre + half) / (1 + z2), 1)


def figure(accuracy: float, examples: int) -> str:
    low, high = interval(accuracy, examples)
    return f"{accuracy:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def summary(report: dict[str, Any]) -> str:
    size = report["compression"]
    lines = [
        f"Test accuracy  {report['clean_accuracy']:.1%} on {report['examples']['test']:,} examples",
        f"Parameters     {size['parameters']:,} of {size['dense_parameters']:,} ({size['rate']:.1%} removed)",
        f"Multiply-adds  {size['multiply_adds']:,} of {size['dense_multiply_adds']:,}",
    ]
    if rows := [row for row in report["robust_accuracy"] if row["attack"] == "pgd" and row["eps"]]:
        figures = ", ".join(f"{row['accuracy']:.1%} at {radius(row['eps'])}" for row in rows)
        lines.append(
            f"Under PGD      {figures} ({NORM_NAMES[rows[0]['norm']]}, {rows[0]['examples']} examples; upper bounds)"
        )
    return "\n".join(lines)
