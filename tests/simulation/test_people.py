"""`federate --person-column`, from the command to the run folder."""

import json
import re

import numpy as np
import pytest

from robustlr import training
from robustlr.cli import main
from robustlr.store import checkpoints
from tests.text import checkpoint, reviews, write_rows

SECRET = "not a secret at all"


def written(run):
    """All text of the folder, but for the paths and the pictures."""
    texts = [(run / name).read_text() for name in ("run.json", "report.json", "metrics.jsonl", "ledger.json")]
    texts.append(re.sub(r"base64,[^\"]*|<svg.*?</svg>", "", (run / "report.html").read_text(), flags=re.S))
    return "\n".join(texts).replace(str(run.parent), "")


@pytest.mark.slow
def test_a_person_with_many_rows_counts_once_and_their_number_is_told_nowhere(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ROBUSTLR_SECRET", SECRET)
    model, seen = checkpoint(tmp_path / "bert"), []
    people = [row | {"who": f"p{n % 20}"} for n, row in enumerate(reviews(40))]
    for name, copies in (("few", 1), ("many", 1237)):
        # Copies of one row have that row's mean gradient.
        rows = people + copies * [{"text": "very good film", "label": "bad", "who": "q"}]
        data = write_rows(tmp_path / name / "rows", train=rows, dev=reviews(10, seed=1))
        command = f"federate --data {data} --model {model} --person-column who --epsilon 6 --accountant rdp --clients 2"
        command += f" --rounds 2 --local-steps 1 --max-tokens 8 --out {tmp_path / name / 'run'}"
        assert main(command.split()) == 0
        printed = "".join(capsys.readouterr()).replace(str(tmp_path / name), "")
        seen.append(printed + written(tmp_path / name / "run"))
    assert "10 to 11 people" in seen[1] and "for one person" in seen[1] and not re.search(r"\b1,?2[37]7\b", seen[1])
    few, many = (re.sub(r"\d\.\d{4,}", "", text) for text in seen)
    assert few == many
    few, many = (checkpoints.read(tmp_path / name / "run/checkpoints/2").arrays for name in ("few", "many"))
    for path in (path for path in few if "head" in path):
        np.testing.assert_allclose(few[path], many[path], atol=1e-4)

    report = json.loads((tmp_path / "many/run/report.json").read_text())
    assert report["privacy"]["unit"] == "person" and report["examples"]["train"] is None
    assert (report["federation"]["client_people"], report["federation"]["client_rows"]) == ([11, 10], None)
    with pytest.raises(ValueError, match="--person-column was who"):
        training.federate(training.FederateConfig(epsilon=6, person_column="text"), tmp_path / "many/run")
