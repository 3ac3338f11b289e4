"""A report's figures in words, for the terminal and the page alike."""

import decimal
import math
import re
import unicodedata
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

_FAILURES = {"overfitted": ", catastrophic overfitting", "collapsed": ", collapsed to one class"}
_NUMBER = r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?"


def radius(eps: float) -> str:
    """In grey levels where that is the rounder number."""
    levels, plain = f"{eps * 255:.6g}", f"{eps:.6g}"
    return f"{levels}/255" if len(levels) < len(plain) - 3 else f"{eps:.4g}"


def attack_label(attack: str) -> str:
    return f"{ATTACK_NAMES[attack]} (diagnostic)" if attack in WEAK_ATTACKS else ATTACK_NAMES[attack]


def monitor_attack(figures: dict[str, Any]) -> str:
    """The attack behind the `pgd` figures of a checkup or a report's `monitor`. Those that name none had PGD-20."""
    return figures.get("attack", "pgd")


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
    if classes := weakest_first(report):
        figures = ", ".join(f"{row['class']} {row['accuracy']:.0%}" for row in classes[:5] if row["examples"])
        lines.insert(1, f"{'Worst classes' if len(classes) > 5 else 'By class':15}{figures}")
    lines += _robustness_summary(report["robust_accuracy"])
    if report["privacy"]:
        lines.append(privacy_summary(report["privacy"]))
    if report.get("monitor"):
        lines.append(f"Monitor        {monitor_summary(report['monitor'])} {monitor_advice(report)}".rstrip())
    return "\n".join(lines)


def _robustness_summary(rows: list[dict[str, Any]]) -> list[str]:
    """The figures of `train`'s own attack, and any reasons to doubt them."""
    if not (rows := [row for row in rows if row["attack"] in ("apgd", "pgd") and row["eps"]]):
        return []
    figures, first = ", ".join(f"{row['accuracy']:.1%} at {radius(row['eps'])}" for row in rows), rows[0]
    meaning = DIAGNOSTIC if first["attack"] in WEAK_ATTACKS else "upper bounds"
    facts = f"{NORM_NAMES[first['norm']]}, {first['examples']} examples; {meaning}"
    warnings = (f"Warning        {message}" for message in attack_warnings(rows))
    return [f"Under {ATTACK_NAMES[first['attack']]:9}{figures} ({facts})", *warnings]


def attack_warnings(rows: list[dict[str, Any]]) -> list[str]:
    """Each kind once, as it was at the smallest radius."""
    return list({found["name"]: found["message"] for row in rows[::-1] for found in row.get("warnings", ())}.values())


def truncation_cost(before: float, after: float) -> str:
    """For a method that trains nothing after it truncates."""
    advice = " Raise --sparsity, or train on with --warm-start and --method simultaneous." * (after < before - 0.05)
    return f"The truncation took validation accuracy from {before:.1%} to {after:.1%}.{advice}"


def weakest_first(report: dict[str, Any]) -> list[dict[str, Any]]:
    """The classes by their accuracy. Those without test examples come last."""
    return sorted(report.get("class_accuracy", ()), key=lambda row: row["accuracy"] if row["examples"] else 2)


def csv_cell(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula, even after blanks. A plain number is none."""
    is_formula = re.match(r"[\t\r\n]|\s*[=+\-@]", unicodedata.normalize("NFKC", text))
    return f"'{text}" if is_formula and not re.fullmatch(_NUMBER, text) else text


def budget(epsilon: float) -> str:
    """Rounded up, so that it is still a bound."""
    return f"{decimal.Context(3, decimal.ROUND_CEILING).create_decimal(repr(epsilon)).normalize():f}"


def privacy_summary(terms: dict[str, Any] | None) -> str:
    if terms is None:
        return "Privacy        No guarantee."
    line = f"epsilon {budget(terms['epsilon'])} at delta {terms['delta']:g}, for one row. Another run spends more."
    return f"Privacy        {' '.join([line, *privacy_warnings(terms)])}"


def privacy_warnings(terms: dict[str, Any]) -> list[str]:
    warnings, rows = [], max(client["rows"] for client in terms["clients"])
    if terms["not_private"]:
        warnings.append(f"NOT private, because of --unsafe-diagnostics: {', '.join(terms['not_private'])}.")
    if terms["lost_share"]:
        warnings.append(f"{terms['lost_share']:.0%} of the training was charged, but lost to interruptions.")
    if terms["delta"] * rows >= 1:
        warnings.append(f"Delta is not below 1 / {rows:,} rows, which weakens the guarantee. Consider a lower --delta.")
    return warnings


def monitor_summary(monitor: dict[str, Any]) -> str:
    return (
        f"{monitor['split'].capitalize()} accuracy under {attack_label(monitor_attack(monitor))} was "
        f"{monitor['best_pgd']:.1%} at its best, after epoch {monitor['best_epoch']}, and {monitor['last_pgd']:.1%} at "
        f"the end. The model is that of epoch {monitor['kept_epoch']}."
    )


def monitor_advice(report: dict[str, Any]) -> str:
    """What to do about a run that ended badly; empty for any other."""
    monitor, config = report["monitor"], report["config"]
    strength = "--penalty-share" if config["penalty_weight"] is None else "--penalty-weight"
    if monitor["verdict"] == "overfitted":
        remedy = f"Raise {strength}" if config["penalty"] else "Add --penalty elle-a"
        if config["adversarial"] == "fgsm":
            remedy = "Start from noise with --adversarial rs-fgsm or n-fgsm"
        steps = "--adversarial-steps" if config["adversarial"] in ("pgd", "trades") else "--adversarial pgd"
        return (
            f"Training overfitted catastrophically, first in epoch {monitor['overfitted_epochs'][0]}. "
            f"{remedy}, or take more steps with {steps}."
        )
    if monitor["verdict"] == "collapsed":
        remedy = f"Lower {strength}" if config["penalty"] else "Lower --eps"
        return (
            f"The model collapsed to one class, first in epoch {monitor['collapsed_epochs'][0]}. "
            f"{remedy}, or lengthen --eps-warmup."
        )
    return ""


def robust_figure(row: dict[str, Any]) -> float:
    return row.get("recheck", row["checkup"])["pgd"]


def step_status(loss: float | None, ranks: dict[str, list[int]]) -> str:
    sides = [rank for pair in ranks.values() for rank in pair]
    facts = [] if loss is None else [f"loss {loss:.4f}"]
    return ", ".join(facts + ([f"ranks {min(sides)} to {max(sides)}"] if sides else []))


def epoch_summary(row: dict[str, Any], epochs: int) -> str:
    facts = [step_status(row["loss"], row["ranks"]), f"{row['parameters']:,} parameters"]
    if row["validation_accuracy"] is not None:
        facts.append(f"validation {row['validation_accuracy']:.1%}")
    if checkup := row.get("checkup"):
        facts.append(f"APGD {checkup['pgd']:.1%}{_FAILURES.get(checkup['verdict'], '')}")
    if row["skipped_steps"]:
        facts.append(f"{row['skipped_steps']} non-finite steps skipped")
    if "epsilon" in row:
        facts.append(f"epsilon {budget(row['epsilon'])}")
    time = "" if row["seconds"] is None else f" ({row['seconds']:.1f} s)"
    return f"Epoch {row['epoch']}/{epochs}: {', '.join(filter(None, facts))}{time}"
