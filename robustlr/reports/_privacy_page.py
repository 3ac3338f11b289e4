"""The part of report.html about the guarantee."""

from html import escape
from typing import Any

from robustlr.reports import _html
from robustlr.reports._wording import budget, privacy_warnings

_MOST_CLIENTS = 50


def privacy(report: dict[str, Any]) -> str:
    terms = report["privacy"]
    clients = sorted(enumerate(terms["clients"]), key=lambda pair: -pair[1]["epsilon"])[:_MOST_CLIENTS]
    table = _html.table(
        ["Client", "Rows", "Sample rate", "Noise multiplier", "Steps", "Epsilon"],
        (
            [
                c["name"],
                f"{c['rows']:,}",
                f"{c['sample_rate']:.3g}",
                f"{c['noise_multiplier']:.3f}",
                f"{c['steps']:,}",
                budget(c["epsilon"]),
            ]
            for _, c in sorted(clients)
        ),
    )
    hidden = len(terms["clients"]) - len(clients)
    return (
        f"<h2>Privacy</h2>{''.join(map(_html.warning, privacy_warnings(terms)))}"
        f"<p>This run folder is ({budget(terms['epsilon'])}, {terms['delta']:g})-differentially private, by the "
        f"{terms['accountant'].upper()} accountant. The unit is one row: a person or a document with several rows is "
        "protected less. <b>Another run on the same rows spends more</b>, and so does choosing among runs. "
        f"Taken as public: {escape('; '.join(terms['public']))}. Timestamps, which show how long the run "
        f"took, are not covered.</p>{table}"
        + (f"<p>report.json has the other {hidden:,} clients, none of whom spent more.</p>" if hidden else "")
    )
