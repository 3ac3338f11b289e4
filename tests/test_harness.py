"""What the experiments share: tables, records, runs, tuning and benchmarks."""

import csv
import json
import shutil
import sys

import pytest

from experiments.fedsvd import accuracy as fedsvd
from experiments.frontier import accuracy as frontier
from experiments.gtsono import accuracy as gtsono
from experiments.gtsono import step_times as gtsono_times
from experiments.harness import names, timing, workers
from experiments.harness.arguments import data_sources
from experiments.harness.records import Workspace
from experiments.harness.runs import Runs, earlier_runs
from experiments.harness.studies import Row
from experiments.harness.tables import write_table
from experiments.robustdlrt import accuracy as robustdlrt
from robustlr import training
from tests import helpers
from tests.helpers import ROOT


def on_digits(out):
    return Workspace(out, {"digits": "digits"}, "study")


def test_text_stays_text_in_every_format(tmp_path):
    markdown = write_table(tmp_path / "t", ["name"], [["=1|<b>"], ["50% a_b\\"], ["-3"]])
    assert r"| =1\|\<b> |" in markdown
    assert list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))[1:] == [["'=1|<b>"], ["50% a_b\\"], ["-3"]]
    assert r"50\% a\_b\textbackslash{}" in (tmp_path / "t.tex").read_text()


def test_no_cell_ends_a_row_or_starts_a_formula(tmp_path):
    cells = ["[x]", "*y", "--z", "a\n\nb", "-2+3", "\t=1", " @A1", "\uff1d1", "_a_b_", "-1e-3"]
    markdown = write_table(tmp_path / "t", ["name"], [[cell] for cell in cells])
    latex = (tmp_path / "t.tex").read_text(encoding="utf-8").splitlines()
    assert latex[2:6] == [r"{[}x] \\", r"{*}y \\", r"-{}-z \\", r"a  b \\"]
    assert len(markdown.splitlines()) == 2 + len(cells) and r"| \_a_b\_ |" in markdown
    with open(tmp_path / "t.csv", newline="", encoding="utf-8") as file:
        quoted = [cell[1:] for (cell,) in csv.reader(file) if cell.startswith("'")]
    assert quoted == ["--z", "-2+3", "\t=1", " @A1", "\uff1d1"]


def test_tuning_takes_the_best_candidate_that_did_not_diverge(tmp_path, monkeypatch):
    names = "diverged", "losses", "validation_accuracy", "validation_loss"
    figures = [(True,), (False, [1, 0.01, 0.01], 0.9, 0.1), (False, [1, 1, 0.001], 0.95, 0.2), (False, [1], 0.95, 0.3)]
    candidates = [{"record": dict(zip(names, row, strict=False))} for row in figures]
    monkeypatch.setattr(gtsono.GTSONO, "trained", lambda self, run: run.get("record"))
    for name, best in (("speed", 1), ("digits", 2)):
        runner = gtsono.GTSONO(gtsono.SCALES["cpu"][name], on_digits(tmp_path))
        assert runner.chosen(Row("", candidates))["record"] is candidates[best]["record"]
        assert runner.chosen(Row("", [*candidates, {}])) is None


def test_training_again_beside_old_records_is_warned_of(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(training, "train", lambda *_: {})
    runs, run = Runs(on_digits(tmp_path), "digits"), {"method": "dense", "seed": 0}
    runs.recorded(run, "first", lambda: runs.report(run))
    assert not any("no model" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="has records but no model"):
        runs.recorded(run, "second", lambda: runs.report(run))


def test_an_interrupted_ensemble_resumes_from_a_folder_that_goes_once_it_ends(tmp_path, monkeypatch):
    def evaluate(key, apply_fn, params, x, y, *, folder, **_):
        if not folder.exists():
            folder.mkdir(parents=True)
            raise KeyboardInterrupt
        return apply_fn, params

    monkeypatch.setattr(training, "evaluate", evaluate)
    runs, run, model = Runs(on_digits(tmp_path), "digits"), {"method": "dense", "seed": 0}, (print, {})
    problem = {"examples": runs.sample(run, "test", 4), "eps": 0.1, "ensemble": "standard", "model": model}
    with pytest.raises(KeyboardInterrupt):
        runs.attack(run, **problem)
    assert runs.attack(run, **problem) == model and not any((tmp_path / "runs").iterdir())


@pytest.mark.parametrize("runner", [robustdlrt.RobustDLRT, gtsono.GTSONO, frontier.Frontier])
def test_a_row_that_diverges_is_reported_and_stops_no_other(runner, tmp_path, monkeypatch):
    def diverge(*_):
        raise FloatingPointError

    monkeypatch.setattr(training, "train", diverge)
    (study,) = sys.modules[runner.__module__].SCALES["smoke"].values()
    runner(study, on_digits(tmp_path)).publish()
    count, labels = len(study.rows), ", ".join(row.label for row in study.rows)
    expected = f"{count} of {count} runs are finished. These diverged, and are left out: {labels}."
    assert expected in (tmp_path / "study.md").read_text()


def test_a_script_refuses_to_write_under_a_file(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(SystemExit):
        frontier.main(["--scale", "smoke", "--out", str(tmp_path / "file/runs")])
    assert "file is a file" in capsys.readouterr().err and (tmp_path / "file").read_text() == "mine"


def test_data_that_a_script_cannot_place_is_refused():
    assert data_sources(["here"], {"mnist"})["mnist"] == data_sources(["mnist=here"], {"mnist", "svhn"})["mnist"]
    for entry, message in (("here", "which set"), ("cifar=here", "names cifar, and these studies need cifar10")):
        with pytest.raises(ValueError, match=message):
            data_sources([entry], {"cifar10", "mnist"})


def test_a_record_grows_until_it_is_complete_and_only_where_work_is_on(tmp_path):
    workspace, complete = Workspace(tmp_path), lambda record: "second" in record
    workspace.recorded("run", lambda: {"first": 1})
    assert Workspace(tmp_path, work=False).recorded("run", pytest.fail, complete) is None
    grown = workspace.recorded("run", lambda: workspace.read("run") | {"second": 2}, complete)
    assert grown == workspace.recorded("run", pytest.fail, complete) == {"format_version": 1, "first": 1, "second": 2}


def test_each_committed_record_of_elle_has_the_name_that_its_options_give():
    for path in (ROOT / "experiments/elle/results/records").iterdir():
        options = json.loads(path.read_text())["config"]
        config = training.Config(**options)
        assert path.stem.endswith(names.digest(names.settings_of(config, options["data"])))


def test_the_committed_records_of_fedsvd_give_its_committed_tables(tmp_path):
    committed = ROOT / "experiments/fedsvd/results"
    shutil.copytree(committed / "records", tmp_path / "records")
    for name, study in fedsvd.SCALES["cpu"].items():
        fedsvd.FedSVD(study, Workspace(tmp_path, {"sst2": "unread"}, name, work=False)).publish()
        assert (tmp_path / f"{name}.md").read_bytes() == (committed / f"{name}.md").read_bytes()


def test_a_benchmark_averages_refreshes_in_resumes_and_refuses_other_settings(tmp_path, monkeypatch, capsys):
    def measure(package, cases, *_, **__):
        return {case: {"milliseconds": [1100 if case == "refresh" else 100], "peak_bytes": 1e9} for case in cases}

    monkeypatch.setattr(workers, "measure", measure)
    arguments = ["--cases", "sgd", "--allocators", "default", "retaining", "--out", str(tmp_path)]
    gtsono_times.main(arguments)
    table = (tmp_path / "step-times.md").read_text()
    assert "| GTSONO | retaining | 110 (110 to 110) | 1.10 (" in table and "| SGD | default | 100 (" in table
    monkeypatch.delattr(workers, "measure")
    gtsono_times.main(arguments)
    assert (tmp_path / "step-times.md").read_text() == table
    for rounds, message in (("2", "measured with other settings"), ("0", "at least 1")):
        with pytest.raises(SystemExit):
            gtsono_times.main([*arguments, "--rounds", rounds])
        assert message in capsys.readouterr().err


def test_timed_calls_take_turns():
    order = []
    seconds = timing.in_turns([lambda: order.append("a"), lambda: order.append("b")], 3)
    assert "".join(order) == "ababab" and seconds.shape == (2, 3)


def test_a_benchmark_s_script_loads_nothing_that_would_count_in_its_workers_memory():
    scripts = (
        "speed.steps",
        "speed.text.steps",
        "elle.step_times",
        "gtsono.step_times",
        "fedsvd.step_times",
        "attacks.compare",
    )
    program = f"import sys, {', '.join(f'experiments.{script}' for script in scripts)}; print(*sys.modules)"
    assert not {"jax", "matplotlib", "torch"} & set(
        helpers.run([sys.executable, "-c", program], cwd=ROOT).stdout.split()
    )


def test_a_teacher_of_two_lessons_is_one_earlier_run():
    teacher = {"method": "dense"}
    student = {"warm_start": teacher, "teacher": teacher}
    assert earlier_runs({"warm_start": student, "teacher": teacher}) == [teacher, student]
    assert earlier_runs({"warm_start": student}) == [teacher, student]
