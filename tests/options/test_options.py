import dataclasses
import pickle

import pytest

from robustlr import training
from robustlr.cli._flags import add_flags
from robustlr.cli._options import parser
from robustlr.options import LowRankOptions, flag
from robustlr.options._fields import Options, declarations, option
from robustlr.store._folder import RunFolder
from robustlr.training import _defaults


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kitchen(Options):
    """Kitchen."""

    pots: int = option("how many", 2, most=9)
    lids: bool = option("cover them", usual=True)
    spices: tuple[str, ...] | None = option("which", choices=("salt", "cumin"), common=True)


def test_one_declaration_gives_the_flag_its_help_and_its_checks():
    command = type(parser())()
    add_flags(command, Kitchen)
    parsed = vars(command.parse_args(["--pots", "3", "--no-lids", "--spices", "salt"]))
    assert Kitchen(**parsed).given() == {"pots": 3, "lids": False, "spices": ("salt",)}
    common, own = command.format_help().split("Kitchen:")
    assert "which" in common and "how many (default: 2)" in own and "cover them (default: yes)" in own
    with pytest.raises(ValueError, match="--pots must be at most 9"):
        Kitchen(pots=10)


def test_a_default_gives_way_and_the_same_value_from_the_user_does_not():
    unchosen = pickle.loads(pickle.dumps(dataclasses.replace(Kitchen(), lids=False)))
    assert (unchosen.pots, unchosen.filled({"pots": 5}).pots, Kitchen(pots=2).filled({"pots": 5}).pots) == (2, 5, 2)
    assert Kitchen(pots=None) == Kitchen()
    assert type(unchosen.settled().pots) is int


@pytest.mark.parametrize(("command", "config"), [("train", training.Config), ("federate", training.FederateConfig)])
def test_every_keyword_is_declared_once_and_is_a_flag(command, config, capsys):
    assert sorted(each.name for each in declarations(config)) == sorted(f.name for f in dataclasses.fields(config))
    with pytest.raises(SystemExit):
        parser().parse_args([command, "--help"])
    words = capsys.readouterr().out.replace(",", " ").split()
    assert [name for name in config.names() if flag(name) not in words] == []
    assert words.index("--data") < words.index("--encoding")


def test_a_run_keeps_its_defaults_when_they_change(tmp_path, monkeypatch):
    options = {"model": "convnet", "method": "dense", "epochs": 1, "attack_examples": 0}
    first = training.train(training.Config(**options), tmp_path, progress=False)
    (tmp_path / "report.json").unlink()
    monkeypatch.setattr(_defaults, "_LARGE_SET", 1)  # So that the batch size would be 64.
    monkeypatch.setitem(training.Config.__init__.__kwdefaults__, "clip", type(training.Config.clip)(2))
    monkeypatch.setattr(LowRankOptions, "usual_values", lambda: {"batch_adversary": 0.1})
    assert training.train(training.Config(**options), tmp_path, progress=False)["config"] == first["config"]
    for changed, message in (({"clip": 2}, "--clip was 1.0"), ({"epochs": training.Config.epochs}, "another command")):
        with pytest.raises(ValueError, match=message):
            training.train(training.Config(**options | changed), tmp_path)


def test_an_option_that_changes_other_defaults_makes_another_run(tmp_path):
    options = {"model": "tests.training.user_models:stack", "rank": 8}
    plan = training.make_plan(training.Config(**options))
    stored = {"command": "train", "config": vars(plan.config), "given": options} | plan.describe()
    RunFolder(tmp_path).write_json("run.json", stored)
    with pytest.raises(ValueError, match="--kernel-scale was 0.0, and is now 3.0"):
        training.train(training.Config(**options, start=plan.config.start), tmp_path)
