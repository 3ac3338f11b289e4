"""Each experiment's studies, and its script at the smoke scale."""

import csv
import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import stats

from experiments import demo, summarize
from experiments.compress import quality
from experiments.deploy import streaming
from experiments.elle import accuracy as elle
from experiments.fedsvd import accuracy as fedsvd
from experiments.fedsvd import hessian, search, tuning_split
from experiments.frontier import accuracy as frontier
from experiments.gtsono import accuracy as gtsono
from experiments.harness import runs as harness_runs
from experiments.harness.records import Workspace
from experiments.harness.runs import earlier_runs, seeded
from experiments.harness.studies import Row
from experiments.multiindex import counterexamples, risks
from experiments.multiindex.dimension import Dimension
from experiments.robustdlrt import accuracy as robustdlrt
from experiments.robustdlrt.published import Attack
from experiments.speed import wide_layer
from robustlr import data, models, multiindex, training
from robustlr.training._defaults import with_defaults
from tests.helpers import KEY
from tests.pictures import blank_dataset, write_folder
from tests.text import checkpoint, reviews, write_rows


def test_runs_that_differ_only_in_seed_share_a_row(tmp_path, capsys):
    for seed, (method, accuracy) in enumerate([("dlrt", 0.8), ("dlrt", 0.9), ("dense", 0.7)]):
        report = {
            "config": {
                "data": "a/set.npz",
                "model": "cnn",
                "method": method,
                "epochs": 1,
                "seed": seed,
                "norm": "linf",
            },
            "clean_accuracy": accuracy,
            "robust_accuracy": [
                {"attack": "pgd" if method == "dense" else "apgd", "norm": "linf", "eps": 1 / 255, "accuracy": 0.5}
            ],
            "compression": {"parameters": 1000, "rate": 0.5},
            "training_seconds": 60,
        }
        (tmp_path / str(seed)).mkdir()
        (tmp_path / str(seed) / "report.json").write_text(json.dumps(report))
    summarize.main([*(str(tmp_path / str(seed)) for seed in range(3)), "--out", str(tmp_path / "table")])
    first, second = capsys.readouterr().out.splitlines()[2:4]
    assert "| 0, 1 | 85.0 ± 7.1 |" in first and "50.0 ± 0.0 at Linf 1/255" in first and "| 2 | 70.0 |" in second
    assert "by APGD |" in first and "by PGD (diagnostic) |" in second


def test_the_wide_layer_learns(capsys):
    wide_layer.main(["--scale", "smoke"])
    before, after = map(float, re.search(r"loss (\S+) to (\S+)", capsys.readouterr().out).groups())
    assert after < 0.5 * before


@pytest.mark.parametrize("scale", elle.SCALES)
def test_every_run_of_the_elle_studies_has_valid_options(scale):
    dataset = blank_dataset(classes=2)
    for study in elle.SCALES[scale].values():
        configs = {with_defaults(training.Config(**row.options), dataset, pretrained=False) for row in study.rows}
        assert len(configs) == len(study.rows) > 0


@pytest.mark.slow
def test_the_elle_script_writes_its_tables_and_resumes_from_its_records_alone(tmp_path, capsys, monkeypatch):
    arguments = ["--scale", "smoke", "--out", str(tmp_path)]
    elle.main(arguments)
    table = (tmp_path / "radii.md").read_text()
    assert "1 of 1 runs" in table and "| 0.1 | fgsm + elle-a | 1 |" in table
    (record,) = (json.loads(path.read_text()) for path in (tmp_path / "records").iterdir())
    (row,) = (study := elle.SCALES["smoke"]["radii"]).rows
    twice = dataclasses.replace(study, rows=[row, Row(row.label, [row.options | {"eps": 0.2}])])
    with monkeypatch.context() as patch:
        patch.setattr(elle.ELLE, "records", lambda *_: [record])
        elle.ELLE(twice, Workspace(tmp_path, study="two")).publish()
    assert {path.stem for path in tmp_path.glob("*.png")} == {"radii-curves", "two-curves", "two-accuracy"}
    monkeypatch.delattr(training, "train")
    elle.main(arguments)
    assert (tmp_path / "radii.md").read_text() == table

    digits = data.load("digits").train
    np.savez(tmp_path / "other.npz", x=digits.x, y=digits.y)
    with pytest.raises(SystemExit):
        elle.main([*arguments, "--data", str(tmp_path / "other.npz")])
    assert "measured on other data" in capsys.readouterr().err


@pytest.mark.parametrize("scale", fedsvd.SCALES)
def test_every_run_of_the_fedsvd_studies_has_valid_options(scale):
    for study in fedsvd.SCALES[scale].values():
        configs = {(row.dataset, training.FederateConfig(**row.options | study.tuning)) for row in study.rows}
        assert len(configs) == len(study.rows) > 0


def test_a_held_out_sentence_takes_its_phrases_with_it():
    texts = ["a b c d e f g h", "b c", "h", "a", "h i j", "i j", "a b c d e f g h"]
    assert tuning_split.by_sentence(texts, 1) == ([2, 4, 5], [0])
    with pytest.raises(ValueError, match="one of 8 words or more"):
        tuning_split.by_sentence(texts[1:-1], 1)


def test_the_hessians_condition_number_obeys_the_papers_bound():
    x = np.random.default_rng(0).normal(size=(200, 20)) * np.arange(1, 21)
    firsts = {}
    for name, (start, refactorize) in hessian.methods(x).items():
        figures = list(hessian.train(x, x[:, -1] > 0, start(0), refactorize, 4))
        assert all(1 - 1e-9 <= condition <= bound * (1 + 1e-9) for condition, bound in figures)
        firsts[name] = figures[0][0]
    assert firsts["Whitened on the features"] == pytest.approx(1)


@pytest.mark.slow
def test_the_fedsvd_scripts_write_their_tables(tmp_path, monkeypatch):
    tiny = str(checkpoint(tmp_path / "model"))
    monkeypatch.setitem(fedsvd.SCALES["smoke"]["methods"].rows[0].options, "model", tiny)
    monkeypatch.setitem(hessian.SCALES, "smoke", (tiny, 64, 10, 1))
    sentences = [row | {"text": " ".join(4 * [row["text"]])} for row in reviews(8, seed=1)]
    source = write_rows(tmp_path / "rows", train=reviews(56) + sentences, dev=reviews(4))
    arguments = ["--scale", "smoke", "--data", str(source), "--out", str(tmp_path)]
    hessian.main(arguments)
    monkeypatch.setitem(search.SCALES["smoke"]["smoke"], "model", tiny)
    search.main(arguments)
    assert "| smoke |" in (tmp_path / "search.md").read_text()
    fedsvd.main(arguments)
    table = (tmp_path / "methods.md").read_text()
    assert "1 of 1 runs" in table and "| FFA-LoRA |" in (tmp_path / "hessian.md").read_text()
    monkeypatch.delattr(training, "federate")
    fedsvd.main(arguments)
    assert (tmp_path / "methods.md").read_text() == table


@pytest.mark.parametrize("scale", gtsono.SCALES)
def test_every_run_of_the_gtsono_studies_has_valid_options_and_every_arm_the_same_tuning(scale):
    for study in gtsono.SCALES[scale].values():
        sizes = {len({training.Config(**study.options | c, eps=0.1) for c in row.candidates}) for row in study.rows}
        assert sizes in ({1}, {6})


@pytest.mark.benchmark
def test_the_time_to_a_loss_is_its_epochs_times_the_time_of_their_steps(tmp_path, monkeypatch):
    study = dataclasses.replace(gtsono.SCALES["smoke"]["digits"], choose="speed", target_loss=10)
    study = dataclasses.replace(study, rows=[Row("GTSONO", [{"optimizer": "gtsono"}])])
    monkeypatch.setattr(gtsono, "_ROUNDS", 1)
    monkeypatch.setitem(gtsono.SCALES, "smoke", {"speed": study})
    gtsono.main(["--scale", "smoke", "--out", str(tmp_path)])
    (timed,), (trained,) = (list(tmp_path.glob(f"records/*-{name}-*")) for name in ("times", "gtsono"))
    seconds, record = json.loads(timed.read_text())["seconds"]["GTSONO"], json.loads(trained.read_text())
    assert f"| 1 of 1 | 1 (1 to 1) | {seconds:.2f} (" in (tmp_path / "speed.md").read_text()
    assert record["adversary_parameters"] == record["parameters"]


@pytest.mark.slow
def test_the_gtsono_script_writes_its_table_and_resumes_from_its_records_alone(tmp_path, monkeypatch):
    for name in ("AutoAttack", "CW", "Square"):  # They would only add compilation.
        monkeypatch.delitem(gtsono.ATTACKS, name)
    arguments = ["--scale", "smoke", "--out", str(tmp_path)]
    loads = harness_runs._load.cache_info().misses
    gtsono.main(arguments)
    table = (tmp_path / "digits.md").read_text()
    assert harness_runs._load.cache_info().misses - loads == 2  # One for each solver, not for each attack.
    assert "1 of 1 runs" in table and "| SGD | 0.01 | 0.0266 |" in table and "| Another (quoted) |" in table
    monkeypatch.delattr(training, "train")
    gtsono.main(arguments)
    assert (tmp_path / "digits.md").read_text() == table and (tmp_path / "digits.png").exists()


@pytest.mark.parametrize(("name", "risk", "floor"), [("linf", 0.810, 0.83), ("coupled", 0.833, 0.89)])
def test_a_linear_predictor_beats_every_function_of_the_direction_in_each_counterexample(name, risk, floor):
    record = counterexamples.Counterexamples(test_examples=20_000).measure(None, name, 0)
    assert record["risk"] == pytest.approx(risk, abs=0.001) and record["attacked"] == pytest.approx(risk, abs=0.03)
    assert floor <= record["floor"] < record["along"]


def test_the_examples_needed_are_interpolated_on_a_logarithmic_scale():
    needed = Dimension(target=0.8).needed
    assert needed({"sizes": [2, 4, 16], "closed": [0, 0.7, 0.9]}) == pytest.approx(8)
    assert needed({"sizes": [1, 2, 4, 16], "closed": [0.9, 0.7, 0.9, 1]}) == pytest.approx(8**0.5)
    assert needed({"sizes": [2, 4], "closed": [0, 0.7]}) is None


@pytest.mark.slow
def test_the_multiindex_script_writes_its_tables_and_resumes_from_its_records_alone(tmp_path, monkeypatch):
    arguments = ["--scale", "smoke", "--out", str(tmp_path)]
    risks.main(arguments)
    tables = {path.stem: path.read_text() for path in tmp_path.glob("*.md")}
    assert set(tables) == {path.stem for path in tmp_path.glob("*.png")} == set(risks.SCALES["smoke"])
    assert "5 of 5 runs" in tables["arms"] and "| 0.227 ± 0.016 |" in tables["arms"]
    monkeypatch.delattr(training, "train")
    monkeypatch.delattr(multiindex, "teacher")
    risks.main(arguments)
    assert {path.stem: path.read_text() for path in tmp_path.glob("*.md")} == tables


@pytest.mark.benchmark
def test_the_benchmarks_of_reading_and_of_onnx_write_their_tables(tmp_path):
    from experiments.deploy import onnx_speed  # It needs the extra.

    arguments = [
        "--scale",
        "smoke",
        "--data",
        str(write_folder(tmp_path / "photos", range(60))),
        "--out",
        str(tmp_path),
    ]
    streaming.main(arguments)
    onnx_speed.main(arguments)
    tables = {path.stem: list(csv.reader(path.read_text().splitlines()))[1:] for path in tmp_path.glob("*.csv")}
    assert [len(tables[name]) for name in ("streaming", "reading", "onnx")] == [1, 1, 2]
    assert all(float(row[-1]) < 1e-4 for row in tables["onnx"]) and float(tables["onnx"][1][3]) > 1


@pytest.mark.parametrize("scale", ["smoke", "cpu", "paper"])
def test_every_run_of_the_robustdlrt_studies_has_valid_options_and_each_published_row_fits_its_table(scale):
    for study in robustdlrt.SCALES[scale].values():
        for row in study.rows:
            assert len({training.Config(**options) for options in row.candidates}) == len(row.candidates)
            assert len(row.published.split()) in (0, 2 + len(study.attacks))


def test_a_published_figure_stands_under_its_own_attack_in_a_table_with_other_columns():
    study = robustdlrt.SCALES["smoke"]["main"]
    assert study.attacks == [("black-box", 0.1), ("mixup", 0.1)] and study.rows[1].published == "95.84 94.61 - 70.12"


@pytest.mark.parametrize("scale", ["cpu", "paper"])
def test_no_rank_keeps_a_rival_of_robustdlrt_smaller_than_its_label(scale):
    rows = [row for row in robustdlrt.SCALES[scale]["methods"].rows if row.label.endswith("%")]
    configs = [with_defaults(training.Config(**row.candidates[0]), blank_dataset(10), pretrained=True) for row in rows]
    assert rows and [(f"{c.compression:.0%}", c.rank) for c in configs] == [(row.label[-3:], None) for row in rows]


@pytest.mark.parametrize("name", ["l1-fgsm", "l2-fgsm", "l2-pgd"])
def test_each_column_of_robustdlrt_s_tables_has_the_paper_s_units(name):
    """A linear model's gradient has one direction, so the steps have closed forms."""
    w, x, eps, std = np.float32([0.5, -2, 1]), np.full((4, 1, 1, 3), 128 / 255, "float32"), 0.1, np.full(3, 0.2)
    model = lambda w, x: (x[:, 0, 0] @ w)[:, None] * np.float32([0, 1]) + np.float32([2, 0])
    attack = robustdlrt.ATTACKS[name](eps, 0.5, std)
    step = (attack(KEY, model, w, x, np.zeros(4, int)).adversarial - x)[:, 0, 0]
    if name == "l2-pgd":  # Ten short steps from a random start end near the best point of the ball.
        assert np.linalg.norm(step, axis=1).max() < eps + 1e-6 and np.mean(step @ w) > 0.7 * eps * np.linalg.norm(w)
    else:
        expected = eps * np.sign(w) if name == "l1-fgsm" else np.round(255 * eps * std * w / 2) / 255
        np.testing.assert_allclose(step, np.broadcast_to(expected, step.shape), atol=1e-6)


@pytest.mark.parametrize(("name", "resplit"), [("ucmerced-vgg16", True), ("cifar10-vgg16", False)])
def test_a_seed_with_its_own_test_split_tunes_on_its_own_validation_split(name, resplit, monkeypatch):
    study = robustdlrt.SCALES["paper"][name]
    row = study.rows[2]
    best = lambda seed: row.candidates[seed % 3]["beta"]
    stand_ins = {
        "trained": lambda self, run: {"options": run},
        "_evaluated": lambda self, run, part: {"accuracy": (run["beta"] == best(run["seed"])) == (part != "test")},
        "_attacked": lambda self, run, attack: {"top1": 0},
    }
    for method, stand_in in stand_ins.items():
        monkeypatch.setattr(robustdlrt.RobustDLRT, method, stand_in)
    chosen = [
        record["options"]["beta"] for record in robustdlrt.RobustDLRT(study, None).records(row, range(study.seeds))
    ]
    assert chosen == [best(seed * resplit) for seed in range(10)]


def test_no_black_box_attack_is_crafted_on_a_model_that_diverged(tmp_path, monkeypatch):
    monkeypatch.setattr(robustdlrt.RobustDLRT, "trained", lambda self, run: {"diverged": True})
    study = robustdlrt.SCALES["smoke"]["main"]
    runner = robustdlrt.RobustDLRT(study, Workspace(tmp_path, {"digits": "digits"}))
    assert runner._attacked(seeded(study.rows[1].options, 0), Attack("black-box", 1)) is None


@pytest.mark.slow
def test_the_robustdlrt_script_writes_its_table_and_resumes_from_its_records_alone(tmp_path, monkeypatch):
    arguments = ["--scale", "smoke", "--out", str(tmp_path)]
    robustdlrt.main(arguments)
    table = (tmp_path / "main.md").read_text()
    assert "2 of 2 runs" in table and "| published | 95.84 | 94.61 |" in table and (tmp_path / "main.png").exists()
    shutil.rmtree(tmp_path / "runs")
    monkeypatch.delattr(training, "train")
    robustdlrt.main(arguments)
    assert (tmp_path / "main.md").read_text() == table


@pytest.mark.parametrize("scale", frontier.SCALES)
def test_every_run_of_the_frontier_has_valid_options_and_one_seed_throughout(scale):
    for study in frontier.SCALES[scale].values():
        for run in (seeded(arm.options, 7) for arm in study.rows):
            for stage in (run, *earlier_runs(run)):
                assert training.Config(**{n: "run" if isinstance(v, dict) else v for n, v in stage.items()}).seed == 7


def test_the_paired_interval_is_that_of_the_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 3, 200)) < [[[0.5]], [[0.4]]]
    ours, theirs = (
        [{"robust": "".join(map(str, held * 1)), "options": {"seed": seed}} for seed, held in enumerate(side)]
        for side in ([*first, second[0]], second)  # A seed that only one side has finished does not count.
    )
    expected = stats.ttest_rel(first.mean(0), second.mean(0)).confidence_interval()
    assert frontier.paired_interval(ours, theirs) == pytest.approx([first.mean() - second.mean(), *expected])


@pytest.mark.slow
def test_the_frontier_counts_a_warm_start_s_time_and_resumes_from_its_records_alone(tmp_path, monkeypatch):
    frontier.main(arguments := ["--scale", "smoke", "--out", str(tmp_path)])
    table, reports = (tmp_path / "digits.md").read_text(), tmp_path.glob("runs/*/report.json")
    assert "2 of 2 runs" in table and (tmp_path / "digits.png").exists()
    seconds = [r["training_seconds"] for r in (json.loads(p.read_text()) for p in reports) if not r["config"]["width"]]
    (cost,) = tmp_path.glob("records/*simultaneous*cost.json")
    assert len(seconds) == 2 and json.loads(cost.read_text())["seconds"] == pytest.approx(sum(seconds))
    shutil.rmtree(tmp_path / "runs")
    monkeypatch.delattr(training, "train")
    frontier.main(arguments)
    assert (tmp_path / "digits.md").read_text() == table


@pytest.mark.slow
def test_compress_and_its_controls_have_one_size_and_ours_is_closest(tmp_path, capsys):
    quality.main(["--scale", "smoke", "--out", str(tmp_path)])
    records = {path.name.split("-seed")[0]: json.loads(path.read_text()) for path in tmp_path.glob("records/*.json")}
    sizes = [record["parameters"] / record["dense"]["parameters"] for record in records.values()]
    assert len(sizes) == 6 and 0.09 < min(sizes) <= max(sizes) <= 0.1
    assert records["mlp-ours-0"]["divergence"] < records["mlp-svd-0"]["divergence"]
    assert "Input whitening" in capsys.readouterr().out and (tmp_path / "quality.png").is_file()


@pytest.mark.slow
def test_only_the_control_of_a_robust_model_recovers_without_attacks(tmp_path, monkeypatch):
    case = quality.SCALES["smoke"]["mlp"]
    robust = dataclasses.replace(case, trained=case.trained | {"adversarial": "fgsm", "eps": 0.05})
    monkeypatch.setitem(quality.SCALES["smoke"], "mlp", robust)
    chosen = ["--methods", "ours", "unattacked", "--recoveries", "none"]
    quality.main(["--scale", "smoke", *chosen, "--out", str(tmp_path)])
    radii = {}
    for method in ("ours", "unattacked"):
        (report,) = tmp_path.glob(f"runs/mlp-{method}-*/report.json")
        radii[method] = max(json.loads(report.read_text())["config"]["eps"], default=0)
    assert radii == {"ours": 0.05, "unattacked": 0}


def test_the_demo_s_narrow_net_has_the_size_that_it_was_chosen_for():
    model = models.create(KEY, "mlp", (8, 8, 1), 10, width=demo.units_for(16_600) / 512)
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == pytest.approx(16_600, rel=0.01)


@pytest.mark.slow
def test_the_demo_shows_falling_ranks_and_three_rows(tmp_path, capsys):
    demo.main(["--out", str(tmp_path / "demo"), "--epochs", "3"])
    printed = capsys.readouterr().out
    assert all(int(rank) < 32 for rank in re.findall(r"and (\d+) at the end", printed)) and "at the end" in printed
    dense, narrow, ours = (int(size.replace(",", "")) for size in re.findall(r"([\d,]+) +[\d.]+% +[\d.]+%", printed))
    assert narrow == pytest.approx(ours, rel=0.02) and ours < 0.7 * dense
