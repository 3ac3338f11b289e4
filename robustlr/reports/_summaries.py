"""What the terminal shows during a run and after it."""

from typing import Any

from robustlr.reports import _findings
from robustlr.reports._notation import ATTACK_NAMES, DIAGNOSTIC, NORM_NAMES, WEAK_ATTACKS, budget, metric_value, radius

_FAILURES = {"overfitted": ", catastrophic overfitting", "collapsed": ", collapsed to one class"}


def step_status(loss: float | None, ranks: dict[str, list[int]]) -> str:
    sides = [rank for pair in ranks.values() for rank in pair]
    facts = [] if loss is None else [f"loss {loss:.4f}"]
    return ", ".join(facts + ([f"ranks {min(sides)} to {max(sides)}"] if sides else []))


def epoch_summary(row: dict[str, Any], epochs: int) -> str:
    facts = [step_status(row["loss"], row["ranks"]), f"{row['parameters']:,} parameters"]
    if row.get("validation_perplexity"):
        facts.append(f"validation perplexity {metric_value(row['validation_perplexity'])}")
    elif row["validation_accuracy"] is not None:
        facts.append(f"validation {row['validation_accuracy']:.1%}")
    elif row["validation_loss"] is not None:
        facts.append(f"validation loss {row['validation_loss']:.4f}")
    if checkup := row.get("checkup"):
        facts.append(f"APGD {checkup['pgd']:.1%}{_FAILURES.get(checkup['verdict'], '')}")
    if row["skipped_steps"]:
        facts.append(f"{row['skipped_steps']} non-finite steps skipped")
    if "epsilon" in row:
        facts.append(f"epsilon {budget(row['epsilon'])}")
    time = "" if row["seconds"] is None else f" ({row['seconds']:.1f} s)"
    return f"Epoch {row['epoch']}/{epochs}: {', '.join(filter(None, facts))}{time}"


def truncation_cost(before: float, after: float) -> str:
    """Says what the truncation cost a method that trains nothing afterwards."""
    advice = " Raise --sparsity, or train on with --warm-start and --method simultaneous." * (after < before - 0.05)
    return f"The truncation took validation accuracy from {before:.1%} to {after:.1%}.{advice}"


def summary(report: dict[str, Any]) -> str:
    size = report["compression"]
    lines = [
        _test_summary(report),
        f"Parameters     {size['parameters']:,} of {size['dense_parameters']:,} ({size['rate']:.1%} removed)",
        f"Multiply-adds  {size['multiply_adds']:,} of {size['dense_multiply_adds']:,}{_findings.per_text(report)}",
    ]
    if classes := _findings.weakest_first(report):
        figures = ", ".join(f"{row['class']} {row['accuracy']:.0%}" for row in classes[:5] if row["examples"])
        lines.insert(1, f"{'Worst classes' if len(classes) > 5 else 'By class':15}{figures}")
    lines += _robustness_summary(report["robust_accuracy"])
    if report["privacy"]:
        lines.append(_privacy_summary(report["privacy"]))
    if report["monitor"]:
        course, advice = _findings.monitor_summary(report["monitor"]), _findings.monitor_advice(report)
        lines.append(f"Monitor        {course} {advice}".rstrip())
    return "\n".join(lines)


def federation_summary(report: dict[str, Any]) -> str:
    facts = report["federation"]
    lines = [
        f"Test           {report['clean_accuracy']:.1%} {_findings.held_out_measure(report)}",
        _privacy_summary(report["privacy"]),
        f"Traffic        {_findings.byte_size(facts['bytes_up'] + facts['bytes_down'])} {_findings.traffic(facts)}",
    ]
    return "\n".join(lines)


def _test_summary(report: dict[str, Any]) -> str:
    examples = f"on {report['examples']['test']:,} examples"
    if report["clean_accuracy"] is not None:
        return f"Test accuracy  {report['clean_accuracy']:.1%} {examples}"
    figures = ", ".join(f"{metric['name']} {metric_value(metric['value'])}" for metric in _findings.metrics(report))
    return f"Test           {figures} {examples}"


def _robustness_summary(rows: list[dict[str, Any]]) -> list[str]:
    """Lists the figures of `train`'s own attack, and any reasons to doubt them."""
    if not (rows := [row for row in rows if row["attack"] in ("apgd", "pgd") and row["eps"]]):
        return []
    figures, first = ", ".join(f"{row['accuracy']:.1%} at {radius(row['eps'])}" for row in rows), rows[0]
    meaning = DIAGNOSTIC if first["attack"] in WEAK_ATTACKS else "upper bounds"
    facts = f"{NORM_NAMES[first['norm']]}, {first['examples']} examples; {meaning}"
    warnings = (f"Warning        {message}" for message in _findings.attack_warnings(rows))
    return [f"Under {ATTACK_NAMES[first['attack']]:9}{figures} ({facts})", *warnings]


def _privacy_summary(terms: dict[str, Any] | None) -> str:
    if terms is None:
        return "Privacy        No guarantee."
    unit = _findings.privacy_unit(terms)
    line = f"epsilon {budget(terms['epsilon'])} at delta {terms['delta']:g}, for {unit}. Another run spends more."
    return f"Privacy        {' '.join([line, *_findings.privacy_warnings(terms)])}"
