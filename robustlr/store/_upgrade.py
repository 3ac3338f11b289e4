"""Lets a run that an earlier release began go on with the choices that it was begun with."""

from collections.abc import Mapping
from typing import Any, TypeVar

from robustlr.models import is_import_path
from robustlr.options import filled

T = TypeVar("T")


def upgraded(description: dict[str, Any]) -> dict[str, Any]:
    """A run.json whose options say all that the run does."""
    config = description["config"]
    skewed = config.get("concentration") or config.get("shares")
    if config.get("epsilon") and skewed and "public_labels" not in config:
        return description | {"config": config | {"public_labels": True}}
    return description


def with_earlier_defaults(config: T, description: dict[str, Any] | None) -> T:
    """`config` with the values that its stored run of `train` took by default, and that a new run must ask for."""
    if description is None or description.get("command", "train") != "train" or not is_earlier(description):
        return config
    before = description["config"]
    defaults = {"augment": before["augment"]} if "flip" in before["augment"] else {}
    if is_import_path(before["model"]) and before["start"] == "scratch":
        defaults["start"] = "scratch"
    if (before["preset"], before.get("adversarial")) in (("robust", "n-fgsm"), ("compress", "fgsm")):
        defaults["adversarial"] = before["adversarial"]
    if before.get("delta") == 1e-5 and getattr(config, "epsilon", None):
        defaults["delta"] = before["delta"]
    return filled(config, defaults)


def is_earlier(description: Mapping[str, Any] | None) -> bool:
    """Whether the run was begun by a release that mirrored pictures, and split them by their places in the list."""
    return description is not None and "public_parts" not in description["config"]
