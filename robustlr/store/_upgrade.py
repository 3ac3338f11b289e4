"""The one reader of older files. It gives their contents today's form, so that no other code knows an older one.

Every file so far has format 1. Keys have been added to it, and a file that lacks one gets the value that it meant.
"""

import dataclasses
from pathlib import PurePosixPath
from typing import Any

from robustlr.data import for_pixels
from robustlr.models import is_import_path
from robustlr.options import MODEL_OPTIONS, CompressConfig, Config, CoordinateConfig, FederateConfig, Options

Content = dict[str, Any]

_OPTIONS: dict[str, type[Options]] = {
    "train": Config,
    "federate": FederateConfig,
    "coordinate": CoordinateConfig,
    "compress": CompressConfig,
}


def upgraded(name: str, content: Content) -> Content:
    """The contents of a JSON file of that name, from a run folder or an export."""
    upgrades = {"run.json": _description, "report.json": _report, "model.json": _card}
    upgrade = upgrades.get(PurePosixPath(name).name)
    return upgrade(content) if upgrade else content


def upgraded_history(rows: list[Content]) -> list[Content]:
    """The lines of metrics.jsonl. A checkup that names no attack used PGD-20."""
    return [row | {"checkup": {"attack": "pgd"} | row["checkup"]} if "checkup" in row else row for row in rows]


def _description(stored: Content) -> Content:
    command, config = stored.get("command", "train"), stored["config"]
    lacking = {
        "command": command,
        "given": None,
        "changed_defaults": _changed_defaults(config) if command == "train" else {},
        "reading": 1,
        "model_seed": _model_seed(config),
        "earlier_runs_sha256": {},
        "splits_by_name": "public_parts" in config,
    }
    return lacking | stored | {"config": _config(command, config), "data": _data(stored["data"])}


def _config(command: str, stored: Content) -> Content:
    lacking: Content = {field.name: field.default for field in dataclasses.fields(_OPTIONS[command])}
    if command == "train":
        lacking |= {"task": "classification", "kernel_scale": 0.0}
    elif command == "compress":
        lacking["eps"] = []
    elif command == "federate" and stored["epsilon"] and (stored["concentration"] or stored["shares"]):
        lacking["public_labels"] = True  # Private runs divided their rows by the labels without being asked to.
    return lacking | stored


def _changed_defaults(config: Content) -> Content:
    """The values that a run without `given` took by default, and that a new run would have to ask for."""
    changed = {"kernel_scale": 0.0} | ({"augment": config["augment"]} if "flip" in config["augment"] else {})
    if config["start"] != "scratch":
        names = ["beta", "rank", "tolerance"]
        names += ["compression"] if config["preset"] else []  # Beside a rank, the preset would not set it again.
        names += ["learning_rate"] if config["method"] == "simultaneous" else []
        changed |= {name: config[name] for name in names if config[name] is not None}
    if is_import_path(config["model"]) and config["start"] == "scratch":
        changed["start"] = "scratch"
    if (config["preset"], config.get("adversarial")) in (("robust", "n-fgsm"), ("compress", "fgsm")):
        changed["adversarial"] = config["adversarial"]
    if config.get("delta") == 1e-5:
        changed["delta"] = 1e-5
    return changed


def _model_seed(config: Content) -> int | None:
    """A warm start, and an export, were built with no seed."""
    return None if config.get("warm_start") else config.get("seed")


def _data(stored: Content) -> Content:
    """A run on pixels that stored no preprocessing crops picture files."""
    facts = {"task": "classification", "target": None, "preprocessing": None} | stored
    if "input_shape" in facts and not facts["preprocessing"]:
        facts["preprocessing"] = for_pixels(facts["input_shape"], facts["bounds"], "crop")
    return facts


def _card(stored: Content) -> Content:
    if "layouts" in stored:  # A user's own model, which no run describes.
        return stored
    config = dict.fromkeys(MODEL_OPTIONS) | stored["config"]
    return {"model_seed": _model_seed(config)} | stored | {"config": config, "data": _data(stored["data"])}


def _report(stored: Content) -> Content:
    if "dense" in stored:
        return {"under_attack": None} | stored | {"config": _config("compress", stored["config"])}
    if "federation" in stored:
        facts = {"transport": "simulation", "client_people": None, "dropped": []} | stored["federation"]
        command = "federate" if facts["transport"] == "simulation" else "coordinate"
        return stored | {"config": _config(command, stored["config"]), "federation": facts}
    today: Content = {"class_accuracy": [], "metrics": [], "monitor": None, "perplexity": None, "tokens": None} | stored
    return today | {
        "config": _config("train", stored["config"]),
        "robust_accuracy": [{"warnings": []} | row for row in stored["robust_accuracy"]],
        "monitor": today["monitor"] and {"attack": "pgd"} | today["monitor"],
    }
