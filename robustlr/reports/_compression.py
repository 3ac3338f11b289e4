"""What the terminal and the page say of a compressed model."""

from typing import Any

from robustlr.reports._findings import byte_size
from robustlr.reports._notation import budget, metric_value, threat

# A model has lost much beyond these.
_MOST_ACCURACY_LOST = 0.05
_MOST_PERPLEXITY_RATIO = 1.25
_LEAST_AGREEMENT = 0.9
_MOST_UNEXPLAINED = 0.1

_FEW_EXAMPLES = 100
_MOST_INT8_BYTES = 2.5  # For each parameter. A file with more is mostly floats or overhead.

Figures = dict[str, Any]


def quality(figures: Figures) -> tuple[str, str]:
    """The key and the name of the figure that tells most."""
    names = {"perplexity": "perplexity", "clean_accuracy": "accuracy", "agreement": "agreement with the dense model"}
    usable = ((key, name) for key, name in names.items() if figures[key] is not None)
    return next(usable, ("divergence", "squared error over the dense outputs' variance"))


def likeness_status(figures: Figures) -> str:
    key, name = quality(figures)
    divergence = "" if key == "divergence" else f", divergence {_shown('divergence', figures['divergence'])}"
    if "attacked_divergence" in figures:
        divergence += f", under attack {_shown('divergence', figures['attacked_divergence'])}"
    return f"validation {name} {_shown(key, figures[key])}{divergence}"


def recovery_status(row: dict[str, Any], steps: int) -> str:
    return f"Step {row['step']}/{steps}: {likeness_status(row['validation'])} ({row['seconds']:.0f} s)"


def headline(report: dict[str, Any]) -> str:
    (key, name), size, count = quality(report), report["compression"], report["examples"]["test"]
    change = f"{name} {_shown(key, report[key])}"
    change += f", from {_shown(key, report['dense'][key])}" if report["dense"].get(key) is not None else ""
    if key == "divergence" and report["metrics"]:
        after, before = report["metrics"][0], report["dense"]["metrics"][0]
        change = f"{after['name']} {metric_value(after['value'])}, from {metric_value(before['value'])}"
    if attacked := report["under_attack"]:
        change += f", and {attacked['small']:.1%} under attack, from {attacked['dense']:.1%}"
    change += f", on only {count} test examples" if count < _FEW_EXAMPLES and key != "perplexity" else ""
    smaller = f"{size['dense_bytes'] / size['bytes']:.1f} times smaller"
    smaller += " than its dense form" if size["earlier_parameters"] else ""
    smaller = "no smaller" if size["dense_bytes"] < 1.05 * size["bytes"] else smaller
    if has_lost_much(report):
        advice = "remove less, or give more --recover-steps."
        advice += " A lower --eps keeps more of the clean figure, and less under attack." if attacked else ""
        return f"This model has lost much: {change}. It is {smaller}; {advice}"
    return f"The model is {smaller}, with {change}."


def has_lost_much(report: dict[str, Any]) -> bool:
    key, dense = quality(report)[0], report["dense"]
    if report["divergence"] is None or (dense["perplexity"] is not None and key != "perplexity"):
        return True
    if (attacked := report["under_attack"]) and attacked["small"] < attacked["dense"] - _MOST_ACCURACY_LOST:
        return True
    if key == "perplexity":
        return bool(report[key] > _MOST_PERPLEXITY_RATIO * (dense[key] or report[key]))
    if key == "clean_accuracy":
        return bool(report[key] < dense[key] - _MOST_ACCURACY_LOST)
    return bool(report[key] < _LEAST_AGREEMENT if key == "agreement" else report[key] > _MOST_UNEXPLAINED)


def side_by_side(report: dict[str, Any]) -> list[tuple[str, ...]]:
    """Each figure's name, with its value for the dense model and for the small one."""
    size, dense = report["compression"], report["dense"]
    rows: list[tuple[str, ...]] = []
    if report["clean_accuracy"] is not None:
        rows.append(("Accuracy", f"{dense['clean_accuracy']:.1%}", f"{report['clean_accuracy']:.1%}"))
    if attacked := report["under_attack"]:
        name = "Accuracy" if report["clean_accuracy"] is not None else "Dense model's clean answer"
        rows.append((f"{name} under APGD at {threat(attacked)}", *(f"{attacked[n]:.1%}" for n in ("dense", "small"))))
    for before, after in zip(dense["metrics"], report["metrics"], strict=True):
        rows.append(
            (after["name"][0].upper() + after["name"][1:], *map(metric_value, (before["value"], after["value"])))
        )
    error = "KL divergence" if report["agreement"] is not None else "Relative squared error"
    names = {"agreement": "Same answer", "cosine": "Cosine of features", "divergence": error}
    rows += [(name, "", _shown(key, report[key])) for key, name in names.items() if report[key] is not None]
    rows.append(("File", byte_size(size["dense_bytes"]), byte_size(size["bytes"])))
    for key, name in (("parameters", "Parameters"), ("multiply_adds", "Multiply-adds")):
        rows.append((name, f"{size[f'dense_{key}']:,}", f"{size[key]:,}"))
    for row in report["latency"]:
        times = (f"{row[key]:.4g} ms" for key in ("dense_milliseconds", "milliseconds"))
        rows.append((f"Time for a batch of {row['batch']}", *times))
    return rows


def method(report: dict[str, Any]) -> str:
    size, runtime = report["compression"], "onnxruntime" if report["file"].endswith(".onnx") else "JAX"
    text = f"On {report['examples']['test']:,} test examples, and timed in {runtime}."
    if report["config"]["quantize"] == "int8":
        helped = size["bytes"] <= _MOST_INT8_BYTES * size["parameters"]
        text += " The small model is int8." if helped else " Its arrays are so small that int8 saves little or nothing."
    if attacked := report["under_attack"]:
        text += f" The attack is on {attacked['examples']:,} of them and on the models in floats: an upper bound."
    if earlier := size["earlier_parameters"]:
        text += f" The model came as {earlier:,} parameters in factors, which the dense column has multiplied out."
    return text


def compression_summary(report: dict[str, Any]) -> str:
    rows = [("", "dense", "small"), *side_by_side(report)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [f"{name:{widths[0]}}  {dense:>{widths[1]}}  {small:>{widths[2]}}" for name, dense, small in rows]
    lines = [headline(report), *table, method(report)]
    if terms := report["privacy"]:
        lines.append(f"It keeps epsilon {budget(terms['epsilon'])} at delta {terms['delta']:g}, if --data is public.")
    return "\n".join(lines)


def _shown(key: str, value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.1%}" if key in ("clean_accuracy", "agreement") else f"{value:.4g}"
