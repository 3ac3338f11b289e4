"""A federated run's report, as a page and for the terminal."""

from html import escape
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from robustlr.reports import _html
from robustlr.reports._plots import Rows
from robustlr.reports._privacy_page import privacy
from robustlr.reports._training_page import settings
from robustlr.reports._wording import budget, privacy_summary

_BYTES = EngFormatter("B", places=1)
_MOST_CLIENTS, _MOST_CLASSES = 50, 10


def federation_page(report: dict[str, Any], history: Rows) -> str:
    config, facts, terms = report["config"], report["federation"], report["privacy"]
    cards = [
        (f"{report['clean_accuracy']:.1%}", _measured_on(report)),
        (budget(terms["epsilon"]), f"epsilon for one row, at delta {terms['delta']:g}")
        if terms
        else ("None", "no privacy guarantee"),
        (_BYTES(facts["bytes_up"] + facts["bytes_down"]), _traffic(facts)),
    ]
    plots = [
        _html.plot(f"{name} by round", _curve, history, name)
        for name in ("accuracy", "loss", *(["epsilon"] if terms else []))
    ]
    plots += [_html.plot("Bytes sent by round", _bytes, history), _html.plot("The clients' rows", _clients, facts)]
    notes = [
        f"{config['per_round']} of {len(facts['client_rows']):,} clients took part in each of {facts['rounds']} rounds."
    ]
    if facts["row_space_drift"] is not None:
        notes.append(
            f"The span of A's rows moved by {facts['row_space_drift']:.2f}, where 0 is not at all and 1 a right angle."
        )
    sections = [
        _html.cards(cards),
        privacy(report) if terms else "",
        f"<h2>Rounds</h2><p>{escape(' '.join(notes))}</p>{_html.row(plots) if history else ''}",
        settings(report),
    ]
    return _html.page(f"{config['model']} on {', '.join(config['data'])}, federated with {config['method']}", sections)


def federation_summary(report: dict[str, Any]) -> str:
    facts = report["federation"]
    lines = [
        f"Test           {report['clean_accuracy']:.1%} {_measured_on(report)}",
        privacy_summary(report["privacy"]),
        f"Traffic        {_BYTES(facts['bytes_up'] + facts['bytes_down'])} {_traffic(facts)}",
    ]
    return "\n".join(lines)


def _measured_on(report: dict[str, Any]) -> str:
    kind = "next-token " if report["federation"]["task"] == "language-model" else ""
    return f"{kind}accuracy on {report['examples']['test']:,} held-out rows"


def _traffic(facts: dict[str, Any]) -> str:
    return f"sent: {_BYTES(facts['bytes_up'])} by the clients, and {_BYTES(facts['bytes_down'])} to them"


def _curve(axes: Axes, history: Rows, name: str) -> None:
    lines = {"held out": f"validation_{name}", "training (not private)": name} if name != "epsilon" else {"": name}
    for label, key in lines.items():
        if rows := [row for row in history if row.get(key) is not None]:
            axes.plot([row["round"] for row in rows], [row[key] for row in rows], marker=".", label=label)
    if name == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if name == "epsilon":
        axes.set_ylim(bottom=0)
    elif axes.lines:
        axes.legend()
    _by_round(axes, "epsilon of the client who has spent most" if name == "epsilon" else name)


def _bytes(axes: Axes, history: Rows) -> None:
    for label, key, style in (("to the clients", "bytes_down", "-"), ("by the clients", "bytes_up", "--")):
        axes.plot([row["round"] for row in history], np.cumsum([row[key] for row in history]), style, label=label)
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    axes.legend()
    _by_round(axes, "sent so far")


def _clients(axes: Axes, facts: dict[str, Any]) -> None:
    sizes, counts = facts["client_rows"], facts["label_counts"]
    classes = sorted({label for own in counts or () for label in own})
    if len(sizes) > _MOST_CLIENTS:
        axes.hist(sizes, 30)
        axes.set(xlabel="rows", ylabel="clients")
        return
    if 0 < len(classes) <= _MOST_CLASSES:
        heights = np.array([[own.get(label, 0) for own in counts] for label in classes])
        bars = [
            axes.bar(range(len(sizes)), row, bottom=below)
            for row, below in zip(heights, heights.cumsum(0) - heights, strict=True)
        ]
        axes.legend(
            bars,
            classes,
            title="label (not private)",
            fontsize=8,
            title_fontsize=8,
            loc="center left",
            bbox_to_anchor=(1, 0.5),
        )
    else:
        axes.bar(range(len(sizes)), sizes)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="client", ylabel="rows")


def _by_round(axes: Axes, label: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="round", ylabel=label)
    axes.set_xlim(left=0)
