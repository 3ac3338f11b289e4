"""Under a budget, data sets that differ in one row or person give the same files and messages, but for the model."""

import datetime
import functools
import shutil

import jax
import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from robustlr import training
from robustlr.cli import main
from robustlr.privacy import _gradient
from robustlr.simulation import _rows
from robustlr.store import checkpoints
from tests.helpers import KEY, load_data
from tests.text import checkpoint, reviews, write_rows

SECRET, LINEAR = "not a secret at all", "tests.training.user_models:flat"
PRIVATE = {"epsilon": 1, "public_split": None, "validation": 0.1, "seed": 0}
TRAIN = f"train --model {LINEAR} --method dense --epochs 1 --batch-size 4 --attack-examples 0"
FEDERATE = "federate --clients 3 --per-round 2 --rounds 1 --local-steps 1 --method dense"


def table(folder, row="31,2.5,north,,0", public="test.csv"):
    rows = "age,dose,site,note,label\n"
    rows += "".join(f"{30 + n},{n % 7}.125,{['north', 'south'][n % 3 > 0]},,{n % 2}\n" for n in range(20))
    folder.mkdir(exist_ok=True)
    (folder / public).write_text(rows, encoding="utf-8")
    (folder / "train.csv").write_text(f"{rows}{row}\n", encoding="utf-8")
    return folder


def pictures(folder, name="ill/9.png", shape=(8, 12, 3), value=200, parts=("train", "test")):
    for part in parts:
        for n in range(12):
            (place := folder / part / ["ill", "well"][n % 2]).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (12, 8), (20 * n, 9, 9)).save(place / f"{n + 10}.png")
    Image.fromarray(np.full(shape, value, "u1")).save(folder / parts[0] / name)
    return folder


def arrays(folder, value=0.5, label=0):
    x, y = np.random.default_rng(0).random((30, 4, 4, 1), "float32"), np.arange(30) % 2
    folder.mkdir()
    np.savez(folder / "test.npz", x=x[:10], y=y[:10])
    x[10], y[10] = value, label
    np.savez(folder / "train.npz", x=x[10:], y=y[10:])


def texts(folder, text="a good film", label="good"):
    write_rows(folder, train=[*reviews(20), {"text": text, "label": label}], dev=reviews(4))


def patients(folder, visits=1, row="31,2.5,north,,0"):
    table(folder)
    header, *rows = (folder / "test.csv").read_text().splitlines()
    rows = [f"{row},jane doe"] * visits + [f"{row},{n // 2}" for n, row in enumerate(2 * rows)]
    (folder / "train.csv").write_text("\n".join([f"{header},who", *rows]))


def scans(folder, visits=1, shape=(8, 12, 3)):
    """A random fifth of the people is public, and jill is not among them."""
    folder.mkdir()
    people = [n // 2 for n in range(60)] + ["jill"] * visits
    for n, person in enumerate(people):
        Image.fromarray(np.full(shape if person == "jill" else (8, 12, 3), n, "u1")).save(folder / f"{n}.png")
    rows = "".join(f"{n}.png,{person},{n % 2}\n" for n, person in enumerate(people))
    (folder / "labels.csv").write_text(f"image,who,label\n{rows}")


SLOW = "clients' texts", "a person's pictures"
BY_PERSON = f"{TRAIN.replace('--batch-size 4', '')} --person-column who"
NEIGHBOURS = {
    "a person in a table": (BY_PERSON, patients, {"visits": 1000, "row": "9999999,,SOUTH,ill,1"}),
    "a person's pictures": (f"{BY_PERSON} --public-split", scans, {"visits": 150, "shape": (30, 9, 4)}),
    "table": (TRAIN, table, {"row": "9999999,,SOUTH,jane doe,1"}),
    "pictures": (TRAIN, pictures, {"name": "well/jane-doe.png", "shape": (300, 40, 4), "value": 255}),
    "clients' arrays": (f"{FEDERATE} --model {LINEAR}", arrays, {"value": 1, "label": 1}),
    "clients' texts": (f"{FEDERATE} --model ../bert --max-tokens 8", texts, {"text": "bad " * 99, "label": "bad"}),
}


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] * (k in SLOW)) for k in NEIGHBOURS])
def test_without_its_signal_a_run_says_nothing_about_a_row(kind, tmp_path, monkeypatch, capfd):
    """With the clipped sums removed, even the model and its figures must be the same."""
    command, write, change = NEIGHBOURS[kind]
    noise, without = _gradient._with_noise, functools.partial(jax.tree.map, lambda g: 0 * g)
    monkeypatch.setattr(_gradient, "_with_noise", lambda key, total, deviation: noise(key, without(total), deviation))
    monkeypatch.setenv("ROBUSTLR_SECRET", SECRET)
    checkpoint(tmp_path / "bert")
    (place := tmp_path / "place").mkdir()
    monkeypatch.chdir(place)
    outputs = []
    for changes in ({}, change):
        write(place / "data", **changes)
        assert main(f"{command} --data data --epsilon 2 --accountant rdp --out run".split()) == 0
        stored = [path.parent for path in sorted(place.glob("run/**/_CHECKPOINT_METADATA"))]
        files = [path for path in sorted(place.glob("run/**/*")) if path.is_file()]
        assert stored and not any(SECRET.encode() in path.read_bytes() for path in files)
        plain = {path: path.read_bytes() for path in files if not set(path.parents) & set(stored)}
        contents = [(c.notes, {k: a.tobytes() for k, a in c.arrays.items()}) for c in map(checkpoints.read, stored)]
        outputs.append((capfd.readouterr(), plain, contents))
        for name in ("data", "run"):
            shutil.rmtree(place / name)
    assert outputs[0] == outputs[1]


def but_the_last_row(dataset):
    splits = dataset.train.take(slice(-1)), dataset.validation, dataset.test
    facts = dataset.classes, dataset.bounds, dataset.preprocessing, dataset.notes, len(dataset.train)
    return facts, [(split.x.dtype, split.x.tolist(), split.y.tolist()) for split in splits]


def assert_same_or_refused(read, expected):
    try:
        dataset = read()
    except ValueError:
        return
    assert but_the_last_row(dataset) == but_the_last_row(expected)


CELLS = st.sampled_from(["", "NA", "7", "-0", '"2,5"', '"1,234"', "1e30", "North", "east", "5%", "é"])


@settings(max_examples=25)
@given(st.tuples(CELLS | st.just("3"), CELLS | st.just("3"), CELLS | st.just("north"), CELLS, st.sampled_from("01")))
def test_no_private_cell_decides_how_other_rows_are_read(tmp_path_factory, cells):
    folder = tmp_path_factory.getbasetemp() / "cells"
    expected = load_data(str(table(folder)), PRIVATE)
    assert_same_or_refused(lambda: load_data(str(table(folder, ",".join(cells))), PRIVATE), expected)


@pytest.mark.parametrize("value", [-1, 2, 255, 1e9])
def test_no_private_value_decides_the_range_of_inputs(tmp_path, value):
    arrays(tmp_path / "usual"), arrays(tmp_path / "odd", value)
    usual = load_data(str(tmp_path / "usual"), PRIVATE)
    try:
        odd = load_data(str(tmp_path / "odd"), PRIVATE)
    except ValueError:
        return
    assert odd.bounds == usual.bounds == (0, 1) and (odd.train.inputs()[1:] == usual.train.inputs()[1:]).all()


def test_a_private_picture_s_name_and_label_do_not_decide_which_others_are_public(tmp_path):
    def public(name):
        folder = pictures(tmp_path / name[:3], name, value=1, parts=[""])
        reds = load_data(str(folder), PRIVATE | {"public_split": True, "validation": 0.5}).test.x[:, 0, 0, 0]
        return set(reds.tolist()) - {1}

    assert public("ill/0.png") == public("well/99.png") != set()


def test_a_library_s_warning_tells_of_no_private_cell(tmp_path, recwarn):
    for part in ("test", "train"):
        book = openpyxl.Workbook()
        for row in [("born", "x", "label"), *((datetime.date(1984, 3, 12), n, n % 2) for n in range(8))]:
            book.active.append(row)
        if part == "train":
            book.active["A5"] = 19840312  # No date, though the cell has that format.
        book.save(tmp_path / f"{part}.xlsx")
    assert len(load_data(str(tmp_path), PRIVATE).train) == 8
    assert len(_rows.read_rows(training.FederateConfig(data=tmp_path, epsilon=1, text="x")).train) == 8
    assert not recwarn.list


def test_a_column_may_name_the_public_part(tmp_path):
    pictures(tmp_path / "images", parts=[""])
    rows = "".join(f"{n + 10}.png,{n % 2},{'test' if n < 4 else 'train'}\n" for n in range(12))
    (tmp_path / "labels.csv").write_text("image,label,split\n" + rows)
    assert len(load_data(str(tmp_path), PRIVATE).test) == 4


@pytest.mark.parametrize("name", ["blood_test_results.csv", "test_2024.csv", "testing.csv"])
def test_a_word_in_a_name_makes_nothing_public(tmp_path, name):
    source = str(table(tmp_path, public=name))
    federated = functools.partial(training.FederateConfig, data=source, epsilon=1, text="site")
    for read in (lambda: load_data(source, PRIVATE), lambda: _rows.read_rows(federated())):
        with pytest.raises(ValueError, match=f"--public-parts '{name}'"):
            read()
    assert len(load_data(source, PRIVATE | {"public_parts": (name,)}).test) == 20
    assert len(_rows.read_rows(federated(public_parts="*test*")).test) == 20


def test_a_row_s_client_depends_on_no_label_and_on_no_other_row(tmp_path):
    def clients(x, y):
        np.savez(tmp_path / "rows.npz", x_train=x[:, None], y_train=y, x_test=x[:2, None], y_test=[0, 1])
        config = training.FederateConfig(data=tmp_path / "rows.npz", epsilon=1, clients=4)
        train = _rows.read_rows(config).train
        rows, sizes = _rows.divide(KEY, config, train, None)
        return [set(train.columns["x"][own, 0].tolist()) for own in rows], sizes

    x = np.arange(201.0)
    held, sizes = clients(x, x < 37)
    assert sizes == [51, 50, 50, 50] and min(map(len, held)) > 30 and set().union(*held) == set(x)
    assert clients(x, x < 150) == (held, sizes)
    assert clients(np.delete(x, 99), x[1:] < 37)[0] == [own - {99} for own in held]
