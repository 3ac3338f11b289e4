"""Writes a run's report, with every evaluation that its folder holds."""

from typing import Any

from robustlr.reports import compression_page, training_page
from robustlr.runtime import entries
from robustlr.store._folder import RunFolder
from robustlr.store._upgrade import upgraded

EVALUATIONS = "evaluations"


def publish(folder: RunFolder, report: dict[str, Any]) -> None:
    """Writes report.html, and then report.json. The caller holds the folder's lock."""
    evaluations, pictures = [], {}
    for path in entries(folder.path / EVALUATIONS):
        if (path / "result.json").is_file():
            name = f"{EVALUATIONS}/{path.name}"
            evaluations.append(read_evaluation(folder, name))
            if not report["privacy"] and (picture := path / "pictures.png").is_file():
                pictures[name] = picture.read_bytes()
    evaluations.sort(key=lambda row: [row[key] for key in ("attack", "norm", "eps", "examples", "seed")])
    rows = [row for row in report["robust_accuracy"] if "folder" not in row] + evaluations
    report = report | {"robust_accuracy": rows}
    page = compression_page if "dense" in report else training_page
    folder.write("report.html", page(upgraded("report.json", report), folder.read_metrics(), pictures))
    folder.write_json("report.json", report)


def read_evaluation(folder: RunFolder, name: str) -> Any:
    """A finished evaluation's row of `robust_accuracy`, or None."""
    content = folder.read_json(f"{name}/result.json")
    return content and {key: value for key, value in content.items() if key != "format_version"} | {"folder": name}
