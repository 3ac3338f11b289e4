"""report.html: one file with no scripts and no links to anything outside it."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from robustlr.training import _plots
from robustlr.training._config import flag
from robustlr.training._wording import ATTACK_NAMES, NORM_NAMES, interval, radius

_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1040px;
       margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; overflow-wrap: anywhere; } h2 { font-size: 1.15em; margin-top: 2em; }
.row { display: flex; flex-wrap: wrap; gap: 16px; align-items: flex-start; }
.row img { width: 500px; max-width: 100%; }
.card { flex: 1 1 180px; background: #f1f4f9; border-radius: 8px; padding: 12px 16px; }
.card b { display: block; font-size: 1.7em; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: 3px 18px 3px 0; border-bottom: 1px solid #dde2ea; }
"""


def render(report: dict[str, Any], history: list[dict[str, Any]]) -> str:
    config = report["config"]
    title = escape(f"{config['model']} on {config['data']}, trained with {config['method']}")
    sections = [_headline(report), _robustness(report), _training(report, history), _layers(report), _settings(report)]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_CSS}</style></head>\n<body><h1>{title}</h1>\n"
        + "\n".join(sections)
        + "\n</body></html>\n"
    )


def _headline(report: dict[str, Any]) -> str:
    size, examples = report["compression"], report["examples"]["test"]
    low, high = interval(report["clean_accuracy"], examples)
    cards = [
        (
            f"{report['clean_accuracy']:.1%}",
            f"test accuracy on {examples:,} examples (95% interval {low:.1%} to {high:.1%})",
        ),
        (
            f"{size['rate']:.1%}",
            f"of all parameters removed: {size['parameters']:,} are left of {size['dense_parameters']:,}",
        ),
        (
            f"{size['multiply_adds']:,}",
            f"multiply-adds per example; the dense model takes {size['dense_multiply_adds']:,}",
        ),
    ]
    return _row(f'<div class="card"><b>{figure}</b>{text}</div>' for figure, text in cards)


def _robustness(report: dict[str, Any]) -> str:
    rows = report["robust_accuracy"]
    if not rows:
        return "<h2>Robustness</h2><p>This run was not attacked.</p>"
    accuracy = {(row["attack"], row["eps"]): f"{row['accuracy']:.1%}" for row in rows}
    radii = sorted({row["eps"] for row in rows})
    table = _table(
        [f"{NORM_NAMES[rows[0]['norm']]} radius", *ATTACK_NAMES.values()],
        ([radius(eps), *(accuracy[attack, eps] for attack in ATTACK_NAMES)] for eps in radii),
    )
    text = (
        f"Accuracy on {rows[0]['examples']:,} random test examples, with 95% intervals. An example counts under PGD if "
        f"it withstands FGSM, and {rows[-1]['steps']} steps on each of the margin and the cross-entropy. "
        "<b>These are upper bounds:</b> a stronger attack may find more. FGSM alone is weak."
    )
    if troubled := rows[-1]["nonfinite_examples"]:
        text += f" <b>{troubled} examples had non-finite gradients, which weakens these attacks.</b>"
    return f"<h2>Robustness</h2><p>{text}</p>" + _row(
        [_image("Accuracy against radius", _plots.robustness, rows), table]
    )


def _training(report: dict[str, Any], history: list[dict[str, Any]]) -> str:
    examples = report["examples"]
    images = [_image(f"Learning curve: {m}", _plots.learning_curve, history, m) for m in ("loss", "accuracy")]
    if factorised := [layer for layer in report["layers"] if layer["rank"]]:
        images += [
            _image("Ranks over time", _plots.ranks, history, factorised),
            _image("Size over time", _plots.size, history),
        ]
    return (
        f"<h2>Training</h2><p>{examples['train']:,} training and {examples['validation']:,} validation examples; "
        f"{report['training_seconds']:,.0f} s on {escape(report['environment']['devices'])}, compilation included; "
        f"{report['skipped_steps']} non-finite steps skipped.</p>{_row(images)}"
    )


def _layers(report: dict[str, Any]) -> str:
    layers = report["layers"]
    shown = [layer for layer in layers if layer["rank"]] or layers
    table = _table(
        ["Kernel", "Shape", "Rank", "Parameters", "Multiply-adds", "Condition number", "Stays dense because"],
        (
            [
                layer["path"],
                " x ".join(map(str, layer["shape"])),
                " x ".join(map(str, layer["rank"] or ())),
                f"{layer['parameters']:,}",
                f"{layer['multiply_adds']:,}",
                "infinite" if layer["condition_number"] is None else f"{layer['condition_number']:.3g}",
                layer["reason"] or "",
            ]
            for layer in layers
        ),
    )
    return (
        "<h2>Spectra and layers</h2><p>The regulariser flattens each core's spectrum. A low condition number is a "
        "diagnostic, not a certificate of robustness.</p>" + _row([_image("Spectra", _plots.spectra, shown)]) + table
    )


def _settings(report: dict[str, Any]) -> str:
    config = report["config"] | {"eps": " ".join(map(radius, report["config"]["eps"]))}
    rows = [[flag(name), value] for name, value in config.items() if value is not None]
    versions = ", ".join(f"{name} {version}" for name, version in report["environment"]["versions"].items())
    return f"<h2>Settings</h2>{_table(['Option', 'Value'], rows)}<p>{escape(versions)}</p>"


def _row(items: Iterable[str]) -> str:
    return f'<div class="row">{"".join(items)}</div>'


def _image(description: str, draw: Any, *args: Any) -> str:
    encoded = base64.b64encode(_plots.svg(draw, *args)).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{encoded}">'


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(tag: str, cells: Sequence[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>\n"

    return f'<div class="scroll"><table>{line("th", header)}{"".join(line("td", row) for row in rows)}</table></div>'
