"""Real sites learn what the simulator learns."""

import json

import numpy as np
import pytest

pytest.importorskip("flwr")

from robustlr import training
from robustlr.cli import main
from robustlr.store import checkpoints
from tests.flower import parties
from tests.flower.parties import NAMES

pytestmark = pytest.mark.slow

CASES = {
    "text, FedSVD with dropout and momentum": (
        parties.texts,
        {"method": "fedsvd", "adapter_dropout": 0.2, "model_dropout": True, "server_momentum": 0.5},
    ),
    "text, FFA-LoRA, one site a round": (parties.texts, {"method": "ffa-lora", "per_round": 1}),
    "pictures, FedAvg": (parties.pictures, {"method": "fedavg", "weighting": "equal"}),
    "pictures, FeDLRT": (parties.pictures, {"method": "fedlrt", "rank": 4, "correction": "simplified"}),
    "text, FedAvg": (parties.texts, {"method": "fedavg"}),
    "text, FeDLRT": (parties.texts, {"method": "fedlrt", "rank": 4}),
    "pictures, FedSVD": (parties.pictures, {"method": "fedsvd", "rank": 2}),
    "pictures, FFA-LoRA": (parties.pictures, {"method": "ffa-lora", "rank": 2}),
}


def arrays_of(run):
    return checkpoints.read(run / "checkpoints" / "3").arrays


@pytest.mark.parametrize(("write", "method"), CASES.values(), ids=CASES)
def test_without_noise_the_model_is_the_simulators(tmp_path, capsys, write, method):
    options = write(tmp_path) | {"per_round": 2, "seed": 3} | method
    config = training.FederateConfig(data=[tmp_path / name for name in NAMES], no_privacy=True, **options)
    simulated = training.federate(config, tmp_path / "simulated", progress=False)

    report = parties.coordinator(tmp_path, options)
    sites = [parties.join(tmp_path, name, options) for name in NAMES]
    parties.until(lambda: all(party.done() for party in (report, *sites)), report, *sites)

    real, expected = arrays_of(tmp_path / "run"), arrays_of(tmp_path / "simulated")
    assert real.keys() == expected.keys()
    for path, array in expected.items():
        np.testing.assert_allclose(real[path], array, rtol=0, atol=1e-5, err_msg=path)
    report = report.result()
    assert report["test_loss"] == pytest.approx(simulated["test_loss"], abs=1e-5)
    facts = report["federation"]
    assert (facts["transport"], simulated["federation"]["transport"]) == ("flower", "simulation")
    assert facts["client_rows"] == simulated["federation"]["client_rows"] == [site.result()["rows"] for site in sites]
    assert report["privacy"] is None and not facts["dropped"]

    new = tmp_path / "north" / ("test.jsonl" if write is parties.texts else "test.npz")
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "run"), str(new)]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1 + report["examples"]["test"]
    assert json.loads((tmp_path / "run/run.json").read_text())["command"] == "coordinate"
