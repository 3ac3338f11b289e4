import numpy as np
import pytest

from robustlr import data, models, tasks
from robustlr.options import DataOptions
from tests.text import WORDS, add_tensors, checkpoint, piece_tokenizer, reviews, write_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    classifier = checkpoint(folder / "bert", id2label={"0": "GOOD", "1": "BAD"})
    add_tensors(classifier, {"classifier.weight": (2, 16), "classifier.bias": (2,)})
    checkpoint(folder / "llama", "llama")
    return folder


@pytest.fixture(scope="module")
def classifier(folder):
    return tasks.trained_text_model(str(folder / "bert"), DataOptions())


@pytest.fixture(scope="module")
def decoder(folder):
    return tasks.trained_text_model(str(folder / "llama"), DataOptions(max_tokens=8))


def relabelled(**names):
    return [row | {"label": names[row["label"]]} for row in reviews(20)]


@pytest.mark.parametrize("names", [{"good": "good", "bad": "Bad"}, {"good": 0, "bad": 1}])
def test_labels_become_the_classes_of_the_model_by_name_or_as_indices(names, classifier, tmp_path):
    options = DataOptions(data=write_rows(tmp_path, rows=relabelled(**names)))
    dataset, task = tasks.load_text(options, classifier)
    assert dataset.classes == task.classes == ("GOOD", "BAD") and dataset.has_labels
    assert (dataset.train.y == (dataset.train.x == WORDS.index("bad")).any(1)).all()
    kept = tasks.load_fine_tuning(options, classifier.source)
    assert kept[2].head == "stock" and data.fingerprint(kept[0]) == data.fingerprint(dataset)


def test_labels_that_the_model_does_not_know_are_refused(classifier, tmp_path):
    with pytest.raises(ValueError, match="labels '1', '2', but the model's classes are 'GOOD', 'BAD'"):
        tasks.load_text(DataOptions(data=write_rows(tmp_path, rows=relabelled(good=1, bad=2))), classifier)


@pytest.mark.parametrize(("name", "header"), [("new.txt", ""), ("new.csv", "review\n")])
def test_texts_without_labels_are_read_only_where_that_is_allowed(name, header, classifier, tmp_path):
    (file := tmp_path / name).write_text(header + "".join(row["text"] + "\n" for row in reviews(10)))
    dataset, _ = tasks.load_text(DataOptions(data=file), classifier, labels_required=False)
    assert not dataset.has_labels and dataset.classes == classifier.classes and {*dataset.train.y} == {data.UNLABELLED}
    assert (len(dataset.train), len(dataset.validation), len(dataset.test)) == (7, 1, 2)
    with pytest.raises(ValueError, match="label"):
        tasks.load_text(DataOptions(data=file), classifier)


def test_a_txt_file_with_a_header_is_a_table(classifier, tmp_path):
    (file := tmp_path / "rows.txt").write_text("text\tlabel\n" + "a film\tgood\nthe plot\tbad\n" * 5)
    assert tasks.load_text(DataOptions(data=file), classifier, labels_required=False)[0].has_labels


def test_running_text_is_cut_to_whole_windows_and_its_end_is_held_out(decoder, tmp_path):
    ids = np.random.default_rng(0).integers(4, len(WORDS), 8 * 5000 + 3)
    (file := tmp_path / "book.txt").write_text(" ".join(WORDS[number] for number in ids))
    dataset, task = tasks.load_text(DataOptions(data=file), decoder)
    splits = dataset.train, dataset.validation, dataset.test
    assert task.name == "language-model" and dataset.has_labels and list(map(len, splits)) == [3600, 400, 1000]
    assert (np.concatenate([split.y for split in splits]).ravel() == ids[:-3]).all()


def test_named_parts_of_running_text_are_used_as_they_are(decoder, tmp_path):
    (tmp_path / "train.txt").write_text("good film\r\n" * 40)
    (tmp_path / "test.txt").write_text("bad " * 17)
    dataset, _ = tasks.load_text(DataOptions(data=tmp_path), decoder)
    assert dataset.test.x.tolist() == [[WORDS.index("bad")] * 8] * 2 and len(dataset.train) == 9
    (tmp_path / "test.txt").write_text("bad")
    with pytest.raises(ValueError, match="test split would not fill one window of 8 tokens"):
        tasks.load_text(DataOptions(data=tmp_path), decoder)


def test_every_window_opens_as_the_tokenizer_opens_a_text(tmp_path):
    piece_tokenizer(source := checkpoint(tmp_path / "llama", "llama"))
    model = tasks.trained_text_model(str(source), DataOptions(max_tokens=8))
    assert models.token_windows(model, " ".join("a" * 15)).tolist() == [[1] + [7] * 7] * 2


def test_a_language_model_learns_only_the_completion_of_a_pair(decoder, tmp_path):
    rows = write_rows(tmp_path, rows=[{"prompt": "the film is", "completion": "good"}] * 5)
    assert tasks.load_text(DataOptions(data=rows), decoder)[0].test.y.tolist() == [[-1, -1, -1, WORDS.index("good")]]


def test_a_table_gets_a_text_model_only_if_it_cannot_be_read_as_features(tmp_path):
    def default(rows):
        return tasks.default_text_model(DataOptions(data=write_rows(tmp_path, rows=rows)))

    rows = [{"id": n, "review": f"film number {n} is fine", "label": n % 2} for n in range(40)]
    assert default(rows) == tasks.TEXT_ENCODER
    assert default([row | {"review": f"very {row['label']} film"} for row in rows]) is None
    assert default([row | {"price": 2.5} for row in rows]) is None
