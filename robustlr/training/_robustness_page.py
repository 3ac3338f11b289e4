"""The part of report.html about robustness: the attacks made after training, and those of `robustlr evaluate`."""

from collections.abc import Mapping
from html import escape
from typing import Any

from robustlr.training import _html, _plots
from robustlr.training._wording import ATTACK_NAMES, NORM_NAMES, figure, radius, stage_name, threat

Rows = list[dict[str, Any]]

_WEAK = ("fgsm", "pgd")


def robustness(rows: Rows, pictures: Mapping[str, bytes]) -> str:
    """`pictures` holds a PNG for each evaluation's `folder` that has one."""
    weak, strong = [row for row in rows if row["attack"] in _WEAK], [row for row in rows if row["attack"] not in _WEAK]
    parts = ["<h2>Robustness</h2>"]
    if rows:
        parts.append(
            "<p><b>Every figure is an upper bound:</b> a stronger attack may find more. Ranges are 95% intervals.</p>"
        )
    if not strong:
        parts.append("<p>For figures to quote, run <code>robustlr evaluate</code> on this folder.</p>")
    curves = [[row for row in rows if row["norm"] == norm] for norm in NORM_NAMES]
    figures = [_html.plot("Accuracy against radius", _plots.robustness, curve) for curve in curves if curve]
    parts.append(_html.row(figures + ([_weak(weak)] if weak else [])))
    parts += (_evaluation(row, pictures.get(row["folder"])) for row in strong)
    return "\n".join(parts)


def _weak(rows: Rows) -> str:
    accuracy = {(row["attack"], row["eps"]): f"{row['accuracy']:.1%}" for row in rows}
    table = _html.table(
        [f"{NORM_NAMES[rows[0]['norm']]} radius", *(ATTACK_NAMES[attack] for attack in _WEAK)],
        ([radius(eps), *(accuracy[attack, eps] for attack in _WEAK)] for eps in sorted({row["eps"] for row in rows})),
    )
    text = (
        f"On {rows[0]['examples']:,} random test examples. One counts under PGD if it withstands FGSM, and "
        f"{rows[-1]['steps']} steps on each of the margin and the cross-entropy. FGSM alone is weak."
    )
    if troubled := rows[-1]["nonfinite_examples"]:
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
