"""With --person-column, `federate` keeps each person in one split and at one client."""

import numpy as np
import pytest

from robustlr import training
from robustlr.simulation import _rows
from tests.data.test_people import PEOPLE, arrays, pictures, table
from tests.helpers import KEY

BUDGET, OPEN = {"epsilon": 1, "public_split": True}, {"no_privacy": True}


def texts(folder, people=PEOPLE):
    return table(folder / "rows.csv", people, x=[f"text {row}" for row in range(len(people))])


def divided(source, **options):
    """The people of the test rows, those of each client's rows, and the clients' sizes."""
    config = training.FederateConfig(data=source, person_column="who", **options)
    rows = _rows.read_rows(config)
    names, numbers = rows.train.columns["person"], rows.train.people()
    assert numbers.dtype == np.int32 and (np.unique(names)[numbers] == names).all()
    owners, _ = _rows.own_clients(config, rows.train) or (None, None)
    clients, sizes = _rows.divide(KEY, config, rows.train, owners)
    return rows.test.columns["person"].tolist(), [names[own].tolist() for own in clients], sizes


@pytest.mark.parametrize("write", [texts, arrays, pictures])
@pytest.mark.parametrize(
    "options",
    [BUDGET, OPEN | {"concentration": 0.5}, BUDGET | {"public_labels": True, "shares": (0.6, 0.2, 0.2, 0.2, 0.2, 0.6)}],
    ids=["even", "open", "skewed"],
)
def test_each_person_is_in_one_place_and_a_budget_counts_people(write, options, tmp_path):
    test, clients, sizes = divided(write(tmp_path), clients=3, **options)
    assert sorted(int(name) for own in (test, *clients) for name in own) == PEOPLE.tolist()
    people = [len(set(own)) for own in clients]
    assert sum(people) + len(set(test)) == 40 and test and all(people)
    if options is BUDGET:
        assert sum(sizes) == sum(people) and np.ptp(sizes) <= 1
    else:
        assert sizes == (people if "epsilon" in options else list(map(len, clients)))


def test_a_person_s_client_depends_on_nobody_else_and_no_size_on_their_rows(tmp_path):
    def sets(people):
        test, clients, sizes = divided(texts(tmp_path, people), clients=3, **BUDGET)
        return set(test), list(map(set, clients)), sizes

    test, clients, sizes = sets(PEOPLE)
    someone = min(clients[0])
    assert sets(np.r_[[int(someone)] * 200, PEOPLE[::-1]]) == (test, clients, sizes)
    assert sets(PEOPLE[int(someone) != PEOPLE])[:2] == (test, [own - {someone} for own in clients])


def test_a_person_goes_where_most_of_their_labels_do(tmp_path):
    table(tmp_path / "test.csv", ["di", "ed"])
    table(tmp_path / "train.csv", [*["ann"] * 3, *["bo"] * 3, "cy"], label=[0, 1, 1, 1, 0, 0, 1])
    _, clients, _ = divided(tmp_path, clients=2, shares=(1, 0, 0, 1), **OPEN)
    assert list(map(set, clients)) == [{"bo"}, {"ann", "cy"}]
    with pytest.raises(ValueError, match="at most the 3 training people"):
        divided(tmp_path, clients=4, epsilon=1)


def test_named_clients_declare_their_people_and_share_none(tmp_path):
    def write(last):
        table(tmp_path / "train.csv", ["ann", "ann", "bo", "cy", last], ward=[*"aaabb"])
        return tmp_path

    table(tmp_path / "test.csv", ["di", "ed"])
    assert divided(write("cy"), client_column="ward", epsilon=1)[2] == [2, 1]
    with pytest.raises(ValueError, match="would list the people"):
        divided(tmp_path, client_column="Who", text="x", epsilon=1)
    with pytest.raises(ValueError, match="'ann' has rows at the clients '[ab]' and '[ab]'"):
        divided(write(" ann"), client_column="ward", epsilon=1)
    with pytest.raises(ValueError, match="'ed' has both test and train rows"):
        divided(write("ed"), client_column="ward", epsilon=1)


@pytest.mark.parametrize("write", [texts, arrays, pictures])
def test_several_sources_share_no_person(write, tmp_path):
    def sites(shift):
        for name in ("north", "south"):
            (tmp_path / name).mkdir(exist_ok=True)
        return write(tmp_path / "north"), write(tmp_path / "south", PEOPLE + shift)

    test, clients, sizes = divided(sites(40), **BUDGET)
    assert sizes == [len(set(own)) for own in clients] and sum(sizes) + len(set(test)) == 80
    with pytest.raises(ValueError, match=r"has rows at the clients .*(north|south)"):
        divided(sites(30), **BUDGET)
