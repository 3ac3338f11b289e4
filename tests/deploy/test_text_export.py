"""Text runs as files, and the file that a driver measures."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from robustlr import deploy, training
from tests.helpers import assert_close
from tests.text_runs import TEXTS, text_run


def test_a_classifier_s_export_stands_alone_for_any_batch_and_length():
    run = text_run(Path("run"), "bert")
    paths, model = training.export(run, "out", formats=["safetensors", "stablehlo"]), training.load(run)
    shutil.rmtree(run)
    card = json.loads(Path("out/model.json").read_text())
    assert card["inputs"] == ["input_ids", "attention_mask", "token_type_ids"]
    assert card["data"]["classes"] == list(model.classes)

    tokens, expected = model.text.tokenize(TEXTS, TEXTS[::-1]), model(TEXTS, TEXTS[::-1])
    call = jax.export.deserialize(bytearray(paths["stablehlo"].read_bytes())).call
    assert_close(call(*(tokens[name].astype(np.int64) for name in ("ids", "mask", "types"))), expected)
    assert_close(training.load(paths["safetensors"])(TEXTS, TEXTS[::-1]), expected)
    Path("new.txt").write_text("\n".join(TEXTS))
    assert_close(training.predict("out", "new.txt").logits, model(TEXTS))

    Path("out/tokenizer.json").unlink()
    with pytest.raises(ValueError, match="tokenizer.json' is missing"):
        training.load("out")


def test_a_shipment_runs_the_bytes_that_it_writes_and_overwrites_no_other_tokenizer():
    run = text_run(Path("run"), "gpt2", "language-model")
    opened, model = deploy.open_run(run), training.load(run)
    shipment = deploy.ship(opened, format="safetensors")
    assert_close(shipment.apply(model.tokenize(TEXTS)), model(TEXTS))
    assert shipment.write(run / "export").read_bytes() == shipment.content
    assert training.load(run / "export").generate(["a film"], tokens=2) == model.generate(["a film"], tokens=2)
    assert training.export(run, formats="safetensors")["safetensors"].read_bytes() == shipment.content

    card = json.loads((run / "export/model.json").read_text())
    fixed, per_parameter = deploy.estimate_size(opened)
    assert 0 <= fixed + per_parameter * card["parameters"] - len(shipment.content) < 10_000
    assert card["inputs"] == ["input_ids", "attention_mask"]

    Path("tokenizer.json").write_text("mine")
    with pytest.raises(ValueError, match="'tokenizer.json' exists"):
        shipment.write(".")
    assert Path("tokenizer.json").read_text() == "mine" and not Path("model.json").exists()
