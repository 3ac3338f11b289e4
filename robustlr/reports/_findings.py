"""The figures, warnings and advice that the terminal and the pages both take from a report."""

from collections.abc import Sequence
from typing import Any

from matplotlib.ticker import EngFormatter

from robustlr.reports._notation import attack_label

byte_size = EngFormatter("B", places=1)


def metrics(report: dict[str, Any]) -> Sequence[dict[str, Any]]:
    """Returns the name and value of each test figure that is not an accuracy."""
    return report["metrics"]


def per_text(report: dict[str, Any]) -> str:
    """Says for which length a text model's multiply-adds are counted. Other models need no such words."""
    return f" at {report['tokens']:,} tokens" if report.get("tokens") else ""


def weakest_first(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Sorts the classes by their accuracy. Those without test examples come last."""
    return sorted(report["class_accuracy"], key=lambda row: row["accuracy"] if row["examples"] else 2)


def attack_warnings(rows: list[dict[str, Any]]) -> list[str]:
    """Returns one warning of each kind, as it was worded at the smallest radius."""
    return list({found["name"]: found["message"] for row in rows[::-1] for found in row["warnings"]}.values())


def protected(terms: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the clients, each with its `unit`, its `delta`, and its `size` in `units`. A site may have its own."""
    clients = []
    for client in terms["clients"]:
        client = {"unit": terms["unit"], "delta": terms["delta"]} | client
        units = "people" if client["unit"] == "person" else "rows"
        clients.append(client | {"units": units, "size": client[units]})
    return clients


def privacy_unit(terms: dict[str, Any]) -> str:
    """Says what the guarantee protects."""
    units = {client["unit"] for client in protected(terms)}
    return "one row or one person, by client" if len(units) > 1 else f"one {min(units, default=terms['unit'])}"


def privacy_warnings(terms: dict[str, Any]) -> list[str]:
    warnings = []
    if terms["not_private"]:
        warnings.append(f"NOT private, because of --unsafe-diagnostics: {', '.join(terms['not_private'])}.")
    if terms["lost_share"]:
        warnings.append(f"{terms['lost_share']:.0%} of the training was charged, but lost to interruptions.")
    if weak := [client for client in protected(terms) if client["delta"] * client["size"] >= 1]:
        size = "{size:,} {units}".format_map(max(weak, key=lambda client: client["size"]))
        warnings.append(f"Delta is not below 1 / {size}, which weakens the guarantee. Consider a lower --delta.")
    return warnings


def robust_figure(row: dict[str, Any]) -> float:
    """Returns an epoch's accuracy under attack. If the epoch was measured again, the later figure counts."""
    return row.get("recheck", row["checkup"])["pgd"]


def monitor_summary(monitor: dict[str, Any]) -> str:
    return (
        f"{monitor['split'].capitalize()} accuracy under {attack_label(monitor['attack'])} was "
        f"{monitor['best_pgd']:.1%} at its best, after epoch {monitor['best_epoch']}, and {monitor['last_pgd']:.1%} at "
        f"the end. The model is that of epoch {monitor['kept_epoch']}."
    )


def monitor_advice(report: dict[str, Any]) -> str:
    """Says what to do about a run that ended badly. Any other run gets an empty string."""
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


def held_out_measure(report: dict[str, Any]) -> str:
    kind = "next-token " if report["federation"]["task"] == "language-model" else ""
    return f"{kind}accuracy on {report['examples']['test']:,} held-out rows"


def traffic(facts: dict[str, Any]) -> str:
    return f"sent: {byte_size(facts['bytes_up'])} by the clients, and {byte_size(facts['bytes_down'])} to them"
