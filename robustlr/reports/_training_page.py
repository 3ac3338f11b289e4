"""report.html."""

from collections.abc import Mapping
from html import escape
from typing import Any

from robustlr.options import flag
from robustlr.reports import _html, _plots
from robustlr.reports._monitor_page import monitor
from robustlr.reports._privacy_page import privacy
from robustlr.reports._robustness_page import robustness
from robustlr.reports._wording import figure, interval, radius, weakest_first


def training_page(report: dict[str, Any], history: list[dict[str, Any]], pictures: Mapping[str, bytes]) -> str:
    config = report["config"]
    sections = [_headline(report), privacy(report) if report["privacy"] else ""]
    sections += [robustness(report["robust_accuracy"], pictures)]
    sections += [monitor(report, history)] if history and report.get("monitor") else []
    sections += [_training(report, history) if history else "", _classes(report), _layers(report), settings(report)]
    methods = " + ".join(filter(None, map(config.get, ("method", "adversarial", "penalty"))))
    return _html.page(f"{config['model']} on {config['data']}, trained with {methods}", sections)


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
    return _html.cards(cards)


def _training(report: dict[str, Any], history: list[dict[str, Any]]) -> str:
    examples, objective = report["examples"], report["config"].get("adversarial")
    if exponent := report["config"].get("loss_exponent"):
        objective += f", loss exponent {exponent:g}"
    measures = "loss", "accuracy"
    images = [_html.plot(f"Learning curve: {m}", _plots.learning_curve, history, m, objective) for m in measures]
    if factorised := [layer for layer in report["layers"] if layer["path"] in history[-1].get("ranks", ())]:
        images += [
            _html.plot("Ranks over time", _plots.ranks, history, factorised),
            _html.plot("Size over time", _plots.size, history),
        ]
    facts = f"{examples['train']:,} training and {examples['validation']:,} validation examples"
    if report["training_seconds"] is not None:
        facts += f"; {report['training_seconds']:,.0f} s on {report['environment']['devices']}, compilation included"
    facts += "" if report["privacy"] else f"; {report['skipped_steps']} non-finite steps skipped"
    return f"<h2>Training</h2><p>{escape(facts)}.</p>{_html.row(images)}"


def _classes(report: dict[str, Any]) -> str:
    rows = [
        [row["class"], f"{row['examples']:,}", figure(row["accuracy"], row["examples"]) if row["examples"] else ""]
        for row in weakest_first(report)
    ]
    table = _html.table(["Class", "Test examples", "Accuracy, with its 95% interval"], rows)
    return f"<h2>Accuracy by class</h2>{table}" if rows else ""


def _layers(report: dict[str, Any]) -> str:
    layers = report["layers"]
    shown = [layer for layer in layers if layer["rank"]] or layers
    table = _html.table(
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
        "<h2>Spectra and layers</h2><p>A flat spectrum has a low condition number. That is a diagnostic, not a "
        "certificate of robustness.</p>" + _html.row([_html.plot("Spectra", _plots.spectra, shown)]) + table
    )


def settings(report: dict[str, Any]) -> str:
    rows = [
        [
            flag(name),
            " ".join(map(radius if name == "eps" else str, value)) if isinstance(value, list | tuple) else value,
        ]
        for name, value in report["config"].items()
        if value is not None
    ]
    versions = ", ".join(f"{name} {version}" for name, version in report["environment"]["versions"].items())
    return f"<h2>Settings</h2>{_html.table(['Option', 'Value'], rows)}<p>{escape(versions)}</p>"
