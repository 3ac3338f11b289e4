"""How names and numbers are written, in the terminal and on the pages."""

import decimal
import math
from typing import Any

NORM_NAMES = {"linf": "Linf", "l2": "L2"}
ATTACK_NAMES = {
    "fgsm": "FGSM",
    "pgd": "PGD",
    "apgd": "APGD",
    "autoattack": "AutoAttack",
    "autoattack-plus": "AutoAttack (plus)",
    "autoattack-rand": "AutoAttack (rand)",
    "quick": "Quick APGD",
}
WEAK_ATTACKS = "fgsm", "pgd"
DIAGNOSTIC = "a diagnostic, not robustness"


def attack_label(attack: str) -> str:
    return f"{ATTACK_NAMES[attack]} (diagnostic)" if attack in WEAK_ATTACKS else ATTACK_NAMES[attack]


def stage_name(stage: str) -> str:
    return stage.upper() if stage.startswith(("apgd", "fab", "pgd", "fgsm")) else stage.title()


def radius(eps: float) -> str:
    """Writes a radius in grey levels, as in 8/255, if that is the rounder number."""
    levels, plain = f"{eps * 255:.6g}", f"{eps:.6g}"
    return f"{levels}/255" if len(levels) < len(plain) - 3 else f"{eps:.4g}"


def threat(row: dict[str, Any]) -> str:
    """Writes an attack's norm and radius, as in Linf 8/255."""
    return f"{NORM_NAMES[row['norm']]} {radius(row['eps'])}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def interval(accuracy: float, examples: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval for an accuracy that was measured on this many examples."""
    z2 = 1.96**2 / examples
    centre, half = accuracy + z2 / 2, math.sqrt(z2 * accuracy * (1 - accuracy) + z2**2 / 4)
    return max((centre - half) / (1 + z2), 0), min((centre + half) / (1 + z2), 1)


def figure(accuracy: float, examples: int) -> str:
    """Writes an accuracy with its interval, as in 90.0% (82.6 to 94.5)."""
    low, high = interval(accuracy, examples)
    return f"{accuracy:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def budget(epsilon: float) -> str:
    """Rounds epsilon up to three digits, so that it is still a bound."""
    return f"{decimal.Context(3, decimal.ROUND_CEILING).create_decimal(repr(epsilon)).normalize():f}"


def metric_value(value: float | None) -> str:
    """Writes three significant digits, or the whole number if that has more."""
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
