"""The options of `coordinate` and `site`, which need no Flower."""

import sys

import pytest

from robustlr.cli import main
from robustlr.options import CoordinateConfig, LinkOptions, SiteConfig, host_and_port

RUN = {"sites": ["north", "south"], "data": "public.csv"}
SITE = {"invitation": "north.invitation", "data": "rows.csv"}


@pytest.mark.parametrize(
    ("kind", "options", "complaint"),
    [
        (CoordinateConfig, {"sites": ["north"]}, "public rows with --data"),
        (CoordinateConfig, RUN | {"sites": ["../north"]}, "file names"),
        (CoordinateConfig, RUN | {"sites": ["north", "North"]}, "one name twice"),
        (CoordinateConfig, RUN | {"sites": list(map(str, range(1001)))}, "at most 1,000"),
        (CoordinateConfig, RUN | {"epsilon": 6}, "--epsilon is each site's own choice"),
        (CoordinateConfig, RUN | {"concentration": 1}, "simulated clients"),
        (CoordinateConfig, RUN | {"clients": 3}, "number of --sites"),
        (SiteConfig, SITE, "either a privacy budget"),
        (SiteConfig, SITE | {"epsilon": 6, "no_privacy": True}, "either a privacy budget"),
        (SiteConfig, SITE | {"no_privacy": True, "person_column": "who"}, "no meaning with --no-privacy"),
        (LinkOptions, {"address": "0.0.0.0:9092"}, "as --listen"),
        *((LinkOptions, {"address": odd}, "HOST:PORT") for odd in ("hub", "hub:0", "hub:x", "https://hub:1", "a@b:1")),
    ],
)
def test_a_mistake_is_named(kind, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        kind(**options)


def test_an_address_may_be_a_name_or_a_number():
    addresses = "Hub.example.org:9092", "[::1]:1", "münchen.example:2"
    expected = [("hub.example.org", 9092), ("::1", 1), ("xn--mnchen-3ya.example", 2)]
    assert list(map(host_and_port, addresses)) == expected


def test_without_the_extra_the_command_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flwr", None)
    monkeypatch.delitem(sys.modules, "robustlr.flower", raising=False)
    monkeypatch.delattr("robustlr.flower", raising=False)
    assert main(["site", "north.invitation", "--data", "rows.csv", "--epsilon", "6"]) == 2
    assert "pip install '.[flower]'" in capsys.readouterr().err
