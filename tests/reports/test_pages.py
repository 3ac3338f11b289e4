import re

import pytest

from robustlr.reports import ComparedRun, comparison_page, federation_page, is_comparison_page, summary, training_page
from tests.reports import examples
from tests.reports.examples import Page

MARKUP = "</title><script>a</script> <i id=\"b\" lang='c'> &amp; {{ 7 * 7 }} $x_$"


def training(text):
    report, history = examples.classification(text)
    report |= {"privacy": examples.privacy(text), "metrics": [{"name": text, "value": 1.0}]}
    return training_page(report, history, {"evaluations/a": b"png"})


def federation(text):
    return federation_page(*examples.federation(text))


def comparison(text):
    report, _ = examples.classification(text)
    return comparison_page([ComparedRun(name, report, "0", [examples.evaluation(text)]) for name in (text, "other")])


@pytest.mark.parametrize("render", [training, federation, comparison])
def test_a_user_s_markup_stays_text(render):
    plain, marked = Page(render("PLAIN")), Page(render(MARKUP))
    assert "PLAIN" in plain.text
    assert marked.tags == plain.tags
    assert marked.text == plain.text.replace("PLAIN", MARKUP)


def test_a_regression_page_shows_its_metrics_and_losses_and_nothing_of_classification():
    page = Page(training_page(*examples.regression({"R²": 0.4721, "RMSE": 54.23}), {}))
    assert "0.472 test R² on 88 examples 54.2 test RMSE on 88 examples" in page.text
    assert page.images == ["Learning curve: loss", "Ranks over time", "Size over time", "Spectra"]
    assert not re.search("accura|class|attack|evaluate|--eps|--norm|None", page.text, re.IGNORECASE)


def test_a_classifier_that_was_not_attacked_is_pointed_to_evaluate():
    report, _ = examples.classification()
    page = Page(training_page(report | {"robust_accuracy": []}, [], {}))
    assert "90.0% test accuracy on 88 examples" in page.text and "run robustlr evaluate" in page.text
    assert "--eps 8/255" in page.text and page.images == ["Spectra"]


def test_of_many_clients_those_who_spent_most_are_listed_in_their_own_order():
    report, _ = examples.federation()
    (client,) = report["privacy"]["clients"]
    report["privacy"]["clients"] = [client | {"name": f"site-{i}", "epsilon": 1 + i / 100} for i in range(53)]
    text = Page(federation_page(report, [])).text
    assert re.findall(r"site-(\d+)", text) == [str(i) for i in range(3, 53)]
    assert "the other 3 clients" in text


def test_comparisons_are_recognised_and_other_pages_are_not(tmp_path):
    earlier = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="robustlr">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><title>Runs side by side</title><style>'
    )
    report, _ = examples.federation()
    pages = {
        comparison("mine"): True,
        earlier: True,
        federation_page(report, []): False,
        "<title>Runs side by side</title>": False,
    }
    for page, expected in pages.items():
        (tmp_path / "page.html").write_text(page, encoding="utf-8")
        assert is_comparison_page(tmp_path / "page.html") == expected


def test_the_page_and_the_summary_speak_of_each_client_s_own_unit_and_delta():
    report, history = examples.classification()
    terms = examples.privacy()
    (by_row,) = terms["clients"]
    by_person = by_row | {"name": "south", "rows": None, "people": 40}

    def told(**changes):
        changed = report | {"privacy": terms | changes}
        return " ".join(f"{Page(training_page(changed, history, {})).text} {summary(changed)}".split())

    rows, people = told(), told(unit="person", clients=[by_person])
    assert "The unit is one row: a person" in rows and "for one row." in rows and "Delta" not in rows
    assert "The unit is one person, with all their rows." in people and "for one person." in people
    assert re.search(r"Client ?People.*south ?40", people) and "protected less" not in people
    mixed = told(clients=[by_row, by_person | {"unit": "person", "delta": 0.03}])
    assert "for one row or one person, by client." in mixed and re.search(r"300 rows.*1e-05.*40 people.*0\.03", mixed)
    assert "Delta is not below 1 / 40 people" in mixed
