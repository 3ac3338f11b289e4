"""The part of report.html about robustness: the attacks made after training, and those of `robustlr evaluate`."""

from collections.abc import Mapping
from html import escape
from typing import Any

from robustlr.reports import _html, _plots
from robustlr.reports._wording import (
    ATTACK_NAMES,
    DIAGNOSTIC,
    NORM_NAMES,
    WEAK_ATTACKS,
    attack_label,
    attack_warnings,
    figure,
    radius,
    stage_name,
    threat,
)

Rows = list[dict[str, Any]]


def robustness(rows: Rows, pictures: Mapping[str, bytes]) -> str:
    """`pictures` holds a PNG for each evaluation's `folder` that has one."""
    own, evaluations = [row for row in rows if "folder" not in row], [row for row in rows if "folder" in row]
    parts = ["<h2>Robustness</h2>"]
    if rows:
        parts.append(
            "<p><b>Every figure is an upper bound:</b> a stronger attack may find more. Ranges are 95% intervals.</p>"
        )
    if not evaluations:
        parts.append("<p>For figures to quote, run <code>robustlr evaluate</code> on this folder.</p>")
    curves = [[row for row in rows if row["norm"] == norm] for norm in NORM_NAMES]
    figures = [_html.plot("Accuracy against radius", _plots.robustness, curve) for curve in curves if curve]
    parts += map(_html.warning, attack_warnings(own))
    parts.append(_html.row(figures + ([_by_radius(own)] if own else [])))
    parts += (_evaluation(row, pictures.get(row["folder"])) for row in evaluations)
    return "\n".join(parts)


def _by_radius(rows: Rows) -> str:
    accuracy = {(row["attack"], row["eps"]): figure(row["accuracy"], row["examples"]) for row in rows}
    attacks, last = list(dict.fromkeys(row["attack"] for row in rows)), rows[-1]
    table = _html.table(
        [f"{NORM_NAMES[last['norm']]} radius", *map(attack_label, attacks)],
        ([radius(eps), *(accuracy[attack, eps] for attack in attacks)] for eps in sorted({row["eps"] for row in rows})),
    )
    name = ATTACK_NAMES[last["attack"]]
    text = f"On {last['examples']:,} random test examples. One counts under {name} if it withstands "
    if last["attack"] in WEAK_ATTACKS:
        text += f"FGSM, and {last['steps']} steps on each of two losses. <b>Each figure is {DIAGNOSTIC}.</b>"
    else:
        text += f"{last['steps']} steps on the cross-entropy, and as many towards each of up to three wrong classes."
    if troubled := last["nonfinite_examples"]:
        text += f" <b>{troubled} examples had non-finite gradients, which weakens these attacks.</b>"
    return f'<div style="flex: 1 1 300px">{table}<p>{text}</p></div>'


def _evaluation(row: dict[str, Any], picture: bytes | None) -> str:
    title = (
        f"{ATTACK_NAMES[row['attack']]} at {threat(row)}: {row['accuracy']:.1%} of {row['examples']:,} test examples"
    )
    stages = row["stages"]
    table = _html.table(
        ["After", *(stage_name(stage["name"]) for stage in stages)],
        [["Accuracy", *(figure(stage["accuracy"], row["examples"]) for stage in stages)]],
    )
    warnings = "".join(_html.warning(found["message"]) for found in row["warnings"])
    checks = "" if warnings else " The checks for masked gradients found nothing."
    text = f"<p>The largest perturbation is {row['largest_perturbation']:.4g}.{checks}</p>"
    shown = _html.image("Clean and adversarial inputs", picture, "png") if picture else ""
    return f"<h3>{escape(title)}</h3>{warnings}{table}{text}{shown}"
