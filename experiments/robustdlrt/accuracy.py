"""Runs the studies of RobustDLRT's paper, and writes each one's table and plot.

    python -m experiments.robustdlrt.accuracy --scale cpu --data ucmerced=photos/ --out runs/robustdlrt

The same command again resumes. Processes and hosts that share --out divide the runs among themselves.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path

from experiments.arguments import chosen_studies, data_sources, study_arguments
from experiments.records import Record
from experiments.robustdlrt.plots import Results, overview
from experiments.robustdlrt.studies import SCALES, STRONG_EPS, Study
from experiments.robustdlrt.trials import Runner
from experiments.runs import Runs
from experiments.tables import diagnostic, percentages, write_table
from robustlr.reports import radius
from robustlr.runtime import is_first


def main(argv: Sequence[str] | None = None) -> None:
    with study_arguments(argv, __doc__, SCALES, "runs/robustdlrt") as arguments:
        studies = chosen_studies(SCALES[arguments.scale](), arguments.studies)
        sources = data_sources(arguments.data, {study.setting.dataset for study in studies.values()})
        for name, study in studies.items():
            for work in arguments.passes:
                runner = Runner(study, Runs(dataset := study.setting.dataset, sources[dataset], arguments.out, work))
                results = [(row, records) for row in study.rows if (records := runner.seeds(row))]
            if is_first():
                _publish(arguments.out / name, study, results)


def _publish(stem: Path, study: Study, results: Results) -> None:
    setting = study.setting
    header = ["Method", "Removed %", "Clean %", *(diagnostic(f"{name} {eps:g}") for name, eps in study.attacks)]
    header += [f"{setting.strong} ensemble at Linf {radius(STRONG_EPS)}", "Beta or decay"]
    header += ["Seconds an epoch"] * (setting.dataset == "imagenet")
    rows, measured = [], []
    for row, records in results:
        if sound := [record for record in records if not record.get("diverged")]:
            measured.append((row, sound))
            rows.append(_ours(row.label, sound, "top1"))
            rows += [_ours("top-5", sound, "top5")[:-3]] * (setting.dataset == "imagenet")
        if len(sound) < len(records):
            rows.append([f"{row.label}: {len(records) - len(sound)} of {len(records)} seeds diverged"])
        rows += [["published", *(figure.strip("-") for figure in row.published.split())]] * bool(row.published)
    table = write_table(stem, header, [(row + [""] * len(header))[: len(header)] for row in rows])
    count = f"{sum(len(records) for _, records in results)} of {setting.seeds * len(study.rows)} runs are finished."
    text = f"{study.description} Attacks are on up to {setting.examples:,} test images. {count}\n\n{table}"
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text)
    if measured:
        overview(measured, study.attacks).savefig(stem.with_suffix(".png"), dpi=90)


def _ours(label: str, records: list[Record], top: str) -> list[str]:
    columns = zip(*([record["clean"], *record["attacked"]] for record in records), strict=True)
    warned = ", ".join(sorted({name for record in records for name in record["strong"]["warnings"]}))
    strengths = {record["options"].get("beta") or record["options"].get("weight_decay") for record in records}
    return [
        label,
        percentages([record["compression"] for record in records]),
        *(percentages([figures[top] for figures in column]) for column in columns),
        percentages([record["strong"]["accuracy"] for record in records]) + f" ({warned})" * bool(warned),
        ", ".join(map(str, sorted(filter(None, strengths)))),
        f"{statistics.mean(record['epoch_seconds'] for record in records):.0f}",
    ]


if __name__ == "__main__":
    main()
