"""The commands as real processes: ours with kills, and Flower's own with the manual's app."""

import doctest
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

pytest.importorskip("flwr")

from experiments.federation.parties import COORDINATOR, Parties, free_address, write_digits
from robustlr import flower
from robustlr.store import checkpoints
from tests.flower.parties import MODEL
from tests.helpers import ROOT, run
from tests.manual import PAGES, blocks
from tests.test_docs import names_on_the_api_page

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]


def test_a_run_outlasts_a_killed_site_and_a_killed_coordinator(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    model, data = ["--model", MODEL], write_digits(tmp_path, ["north", "south"])
    flags = [*model, "--rounds", "16", "--measure-every", "16"]
    parties = Parties(tmp_path / "run", tmp_path, data, flags, ["--epsilon", "6", "--accountant", "rdp", *model])
    with parties.running():
        parties.wait_until(lambda: parties.rounds() >= 2, 300)
        for process in parties.processes.values():
            sockets = psutil.Process(process.pid).net_connections()
            assert sockets and {end.ip for s in sockets for end in (s.laddr, s.raddr) if end} == {"127.0.0.1"}
        parties.kill("south")
        parties.kill(COORDINATOR)
        before = parties.account("south")["steps"]
        parties.start("south")
        parties.start(COORDINATOR)
        report = parties.finish(300)
        assert [process.wait(30) for process in parties.processes.values()] == [0, 0, 0]
    assert "Resuming after round" in parties.log(COORDINATOR).read_text()
    assert report["federation"]["transport"] == "flower" and report["federation"]["rounds"] == 16
    assert report["clean_accuracy"] > 0.5 and report["privacy"]["epsilon"] <= 6
    for client in report["privacy"]["clients"]:
        assert before < client["steps"] == parties.account(client["name"])["steps"] <= client["limit"] == 80
    assert "epsilon 6 of 6 at delta 1e-05, for one row" in parties.log("north").read_text()


def test_the_manuals_app_runs_under_flowers_own_commands(tmp_path):
    (program,) = blocks(PAGES["docs/sites.md"], "python")
    options = {"sites": ["north"], "data": "digits", "model": MODEL, "rounds": 1}
    (app := tmp_path / "app").mkdir()
    (app / "joint.py").write_text(f"{program}\nconfig = flower.CoordinateConfig(**{options})\n")
    (app / "pyproject.toml").write_text(
        '[project]\nname = "joint"\nversion = "1.0.0"\n[tool.flwr.app]\npublisher = "robustlr"\n'
        '[tool.flwr.app.components]\nserverapp = "joint:server"\nclientapp = "joint:client"\n'
        f'[tool.flwr.app.config]\nout = "{tmp_path}/model"\n'
    )
    (invitation,) = flower.Strategy(flower.CoordinateConfig(**options)).invite(tmp_path)
    link, node, home, scripts = free_address(), free_address(), tmp_path / "home", Path(sys.executable).parent
    home.mkdir()
    (home / "config.toml").write_text(f'[superlink.test]\naddress = "{link}"\ninsecure = true\n')
    env = os.environ | {"FLWR_HOME": str(home), "PATH": f"{scripts}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    own = f'invitation="{invitation}" data="digits" epsilon=6 model="{MODEL}" ledger="{tmp_path}/ledger"'

    def start(name, address, *flags):
        bound = "--insecure", "--host", "127.0.0.1", "--port", address.split(":")[1]
        return psutil.Popen([scripts / name, *bound, *flags], env=env, stdout=subprocess.DEVNULL)

    started = [
        start("flower-superlink", link),
        start("flower-supernode", node, "--superlink", link, "--node-config", own),
    ]
    try:
        while not any(s.status == "LISTEN" for s in started[0].net_connections()):
            assert started[0].poll() is None
            time.sleep(0.1)
        printed = run([scripts / "flwr", "run", app, "test", "--stream"], env=env, timeout=300).stdout
    finally:
        for process in [each for parent in started for each in (*parent.children(recursive=True), parent)]:
            process.kill()
        psutil.wait_procs(started)
    assert "north has joined" in printed and "'sites': '1'" in printed and "accuracy" in printed
    assert 5.9 < float(printed.rpartition("'epsilon': ")[2].split(",")[0].strip("}]\n")) <= 6
    assert any("middle" in path for path in checkpoints.read(tmp_path / "model").arrays)
    assert '"steps": 5' in (tmp_path / "ledger/ledger.json").read_text()


def test_the_public_names_are_listed_and_their_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert names_on_the_api_page(None) - names_on_the_api_page() == {f"robustlr.flower.{n}" for n in flower.__all__}
    runner = doctest.DocTestRunner(verbose=False)
    for name in flower.__all__:
        runner.run(doctest.DocTestParser().get_doctest(getattr(flower, name).__doc__, {}, name, None, 0))
    assert runner.tries > 10 and not runner.failures
