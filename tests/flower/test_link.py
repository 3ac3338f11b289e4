"""The coordinator, on a real link on loopback, with sites that fail in each way and strangers that knock."""

import contextlib
import dataclasses
import json
import socket
import ssl
import threading
import types
from statistics import NormalDist

import numpy as np
import pytest

pytest.importorskip("flwr")

import httpx
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.supercore.primitives.asymmetric import generate_key_pairs, private_key_to_bytes

from experiments.federation.parties import free_address
from robustlr import flower
from robustlr.cli import main
from robustlr.flower import _credentials, _wire
from robustlr.flower._invitation import Invitation
from robustlr.flower._join import app_of
from robustlr.flower._site import Site
from robustlr.flower._standing import Standing
from robustlr.flower._superlink import listening, superlink
from robustlr.flower._supernode import messages
from robustlr.privacy import Account, Ledger
from robustlr.reports import sites_lines
from tests.flower import parties

pytestmark = pytest.mark.slow


def serve(connection, app):
    for asked, _ in messages(connection, app, print, 0):
        if asked.metadata.message_type == _wire.FAREWELL:
            return


def changed(change):
    def reply(update, standing):
        return _wire.answer(_wire.Reply(standing, {path: change(x) for path, x in update.items()}))

    return reply


FAULTS = {
    "its update has the wrong shape": changed(lambda x: x[1:]),
    "its update is not finite": changed(lambda x: x * np.nan),
    "its update's values are oversized": changed(lambda x: x + 1e9),
    "its reply is oversized": changed(lambda x: np.stack(9 * [x])),
    "its reply cannot be read": lambda *_: RecordDict({"robustlr": ConfigRecord({"json": "[["})}),
    "it could not answer, and its own log says why": lambda *_: _wire.answer(_wire.Reply(None, refusal="error")),
}


def test_bad_replies_are_dropped_and_reported_and_change_nothing(tmp_path):
    faults = [*FAULTS.values(), lambda _, s: _wire.answer(_wire.Reply(s, {"x": np.zeros(2**22)}))]
    options = parties.pictures(tmp_path) | {"rounds": len(faults)}
    report = parties.coordinator(tmp_path, options)
    invitation = Invitation.read(str(tmp_path / "run-invitations/south.invitation"))
    standing = Standing("south", "row", 10**6, None)

    def faulty(message, context):
        if message.metadata.message_type != _wire.TRAIN:
            return Message(_wire.answer(_wire.Reply(standing)), reply_to=message)
        request = _wire.read_request(message.content)
        return Message(faults[request.index](request.message.arrays, standing), reply_to=message)

    south, north = parties.in_thread(serve, invitation.connection, faulty), parties.join(tmp_path, "north", options)
    parties.until(report.done, report, north, south)
    facts = report.result()["federation"]
    reasons = [*FAULTS, "its reply is oversized"]
    assert facts["dropped"] == [{"round": n + 1, "site": "south", "reason": why} for n, why in enumerate(reasons)]
    assert [site["rounds"] for site in facts["sites"]] == [len(faults), 0]
    assert "its update is not finite" in (tmp_path / "run/report.html").read_text()
    assert "Left out       south, of 2 round(s): its reply is oversized" in sites_lines(facts)

    parties.pictures(alone := tmp_path / "alone")
    expected = parties.coordinator(alone, options | {"sites": "north"})
    parties.join(alone, "north", options)
    assert report.result()["test_loss"] == pytest.approx(expected.result(120)["test_loss"], abs=1e-6)


def test_a_late_and_slow_site_holds_nobody_up_and_rejoins(tmp_path, monkeypatch, capsys):
    options = parties.pictures(tmp_path) | {"rounds": 6}
    report = parties.coordinator(tmp_path, options, wait=0, timeout=60)
    sites = {}
    for name, epsilon in (("north", 3), ("south", 1)):
        config = parties.site_config(tmp_path, name, options, epsilon=epsilon)
        invitation = Invitation.read(config.invitation)
        (tmp_path / f"{name}-ledger").mkdir()
        sites[name] = Site(config, invitation, print), invitation.connection
    reached, train, slow = [threading.Event() for _ in range(6)], Site.train, []
    send = flower._grid.LinkGrid.send_and_receive

    def hurried(grid, requests, timeout):
        return send(grid, requests, timeout=3 if requests[0].metadata.group_id == "3" else timeout)

    def paced(site, content):
        index, name = _wire.read_request(content).index, site.standing.site
        reached[index].set()
        if (name, index) == ("north", 1):
            slow.append(parties.in_thread(serve, sites["south"][1], app("south")))
            threading.Event().wait(1)
        if (name, index) == ("south", 2):
            reached[3].wait()
            return _wire.Reply(site.standing)
        if (name, index) == ("north", 3):
            threading.Event().wait(1)
        return train(site, content)

    def app(name):
        return app_of(lambda _: contextlib.nullcontext(sites[name][0]), print)

    monkeypatch.setattr(Site, "train", paced)
    monkeypatch.setattr(flower._grid.LinkGrid, "send_and_receive", hurried)
    north = parties.in_thread(serve, sites["north"][1], app("north"))
    parties.until(report.done, report, north)
    report = report.result()
    missed = [(drop["round"], drop["reason"]) for drop in report["federation"]["dropped"]]
    absent, late = "it was absent", "it did not answer in time"
    assert missed == [(1, absent), (2, absent), (3, late), (4, absent)]
    own = {name: site.standing.ledger.spent()[0] for name, (site, _) in sites.items()}
    assert {client["name"]: client["epsilon"] for client in report["privacy"]["clients"]} == own
    assert 2.99 < report["privacy"]["epsilon"] <= 3 and own["south"] < 0.7
    compress = ["compress", "--model", str(tmp_path / "run"), "--compression", "0.3", "--out", str(tmp_path / "small")]
    assert main([*compress, "--data", str(tmp_path / "south")]) == 2
    assert "would void its guarantee" in capsys.readouterr().err
    assert report["training_seconds"] is None and "PRIVATE KEY" not in "".join(
        file.read_text(errors="replace") for file in (tmp_path / "run").rglob("*") if file.is_file()
    )


def test_a_round_that_all_sites_are_too_slow_for_is_repeated_at_no_cost(tmp_path, monkeypatch):
    monkeypatch.setattr("robustlr.flower._site.delays", lambda *_: NormalDist(0, 0))
    monkeypatch.setattr("robustlr.flower._site.secret_draw", lambda _: 3)
    options = parties.pictures(tmp_path) | {"sites": "south", "rounds": 2}
    report = parties.coordinator(tmp_path, options, timeout=2)
    site = parties.join(tmp_path, "south", options, epsilon=3)
    parties.until(report.done, report, site)
    (south,) = report.result()["federation"]["sites"]
    assert (south["rounds"], south["steps"], site.result(30)["steps"]) == (2, 4, 4)


def test_a_site_whose_wait_cannot_fit_the_timeout_spends_nothing_and_no_round_is_lost(tmp_path, monkeypatch):
    options, waits = parties.pictures(tmp_path) | {"sites": "south", "rounds": 2}, [NormalDist(500, 50)]
    monkeypatch.setattr("robustlr.flower._site.delays", lambda *_: waits.pop() if waits else NormalDist(0, 0))
    report = parties.coordinator(tmp_path, options, timeout=600)
    with pytest.raises(ValueError, match="does not fit the coordinator's --timeout"):
        parties.join(tmp_path, "south", options, epsilon=3).result(120)
    assert not (tmp_path / "south-ledger/ledger.json").exists()
    parties.until(report.done, report, parties.join(tmp_path, "south", options, epsilon=3))
    (south,) = report.result()["federation"]["sites"]
    assert (south["rounds"], south["steps"]) == (2, 4)


def test_a_greeting_tells_a_site_of_its_late_answers_and_its_last_account(link):
    grid, connection = link
    heard, standing = [], Standing("south", "row", 5, None)

    def app(message, _):
        heard.append(_wire.read_greeting(message.content))
        return Message(_wire.answer(_wire.Reply(standing)), reply_to=message)

    site, roster = parties.in_thread(serve, connection, app), flower._roster.Roster("a run", {"south": 5}, print)
    for _ in range(5):
        roster.gather(grid, 0)
        roster.used.add("south")
        with pytest.raises(flower._roster.DroppedError, match="in time"):
            roster.read("south", None, 0)
    roster.dismiss(grid, 30)
    site.result(30)
    assert heard[:5] == [(None, 0), *((standing, late) for late in (1, 2, 3, 1))]


@pytest.fixture
def link(tmp_path):
    """A grid with one registered site, and that site's connection."""
    address, key, tls = free_address(), generate_key_pairs()[0], _credentials.certificate(tmp_path, "127.0.0.1")
    with listening(address) as listener, superlink(listener, tls, {"south": key.public_key()}, 10**4) as grid:
        yield grid, flower._invitation.Connection(address, tls[0].read_text(), private_key_to_bytes(key).decode())


def test_an_unknown_node_and_a_false_coordinator_are_turned_away(link, tmp_path):
    grid, connection = link
    stranger = connection._replace(key=private_key_to_bytes(generate_key_pairs()[0]).decode())
    with pytest.raises(ValueError, match="does not know this site's key"):
        serve(stranger, None)
    (tmp_path / "other").mkdir()
    other = _credentials.certificate(tmp_path / "other", "127.0.0.1")[0].read_text()
    with pytest.raises(ValueError, match="does not show the invitation's certificate"):
        serve(connection._replace(certificate=other), None)
    assert not grid.get_node_ids()

    with httpx.Client(verify=ssl.create_default_context(cadata=connection.certificate), trust_env=False) as client:
        paths = "control/register-node", "control/start-run", "runtime/acquire-task", "fleet/pull-messages"
        protobuf = {"content-type": "application/protobuf"}
        statuses = [client.post(f"https://{connection.address}/v1/{p}", headers=protobuf).status_code for p in paths]
        assert statuses == [404, 404, 404, 401]
        with pytest.raises(httpx.TransportError):
            client.post(f"http://{connection.address}/v1/fleet/pull-messages")
    with pytest.raises(ValueError, match="Cannot listen on"), listening(connection.address):
        pass


def test_metrics_and_errors_get_an_answer_that_says_nothing(link):
    grid, connection = link

    def failing(context):
        raise ValueError("line 7 has the label 'a rare disease'")

    site = parties.in_thread(serve, connection, app_of(failing, print))
    parties.until(grid.get_node_ids, site)
    (node,) = grid.get_node_ids()
    for kind in ("evaluate", "query", "query.metrics", _wire.TRAIN, _wire.FAREWELL):
        (reply,) = grid.send_and_receive([Message(_wire.greet("a run"), node, kind)], timeout=30)
        assert list(reply.content) == ["robustlr"]
        assert json.loads(reply.content["robustlr"]["json"]) == {"standing": None, "refusal": "error"}
    site.result(30)
    assert not len(grid.state.object_store) and not grid.state.message_ins_store


def test_a_site_cannot_pass_for_another_or_give_a_senseless_account(link):
    grid, connection = link
    said, standing = [], Standing("north", "row", 5, None)
    roster = flower._roster.Roster("a run", {"north": 5, "south": 5}, said.append)
    site = parties.in_thread(serve, connection, lambda m, _: Message(_wire.answer(_wire.Reply(standing)), reply_to=m))
    parties.until(grid.get_node_ids, site)
    roster.dismiss(grid, 30)
    assert said == ["south cannot take part: it gives another site's name."] and not roster.standings
    content = dataclasses.asdict(standing)
    for odd in ({"size": -1}, {"size": float("nan")}, {"unit": "<b>"}, {"ledger": {"accounts": []}}):
        with pytest.raises((ValueError, TypeError)):
            Standing.parse(content | odd)


def test_a_site_that_has_trained_cannot_change_its_account():
    roster = flower._roster.Roster("a run", {"north": 50}, print)

    def standing(steps, epsilon=3.0, limit=50):
        return Standing("north", "row", 5, Ledger(epsilon, 1e-5, "rdp", (Account(0.5, 2.0, limit, steps),)))

    roster._note("north", plain := Standing("north", "row", 5, None))
    roster._note("north", standing(0))
    roster.used.add("north")
    roster._note("north", standing(10))
    for odd in (standing(9), standing(10, epsilon=4.0), standing(10, limit=2**31), plain):
        with pytest.raises(flower._roster.DroppedError):
            roster._note("north", odd)
    assert roster.standings == {"north": standing(10)}

    roster.nodes["north"] = 1
    refusal = types.SimpleNamespace(content=_wire.answer(_wire.Reply(standing(0), None, "ledger")), has_error=bool)
    with pytest.raises(flower._roster.DroppedError, match="ledger has gone back"):
        roster.read("north", refusal, 0)
    assert not roster.nodes


def test_a_node_that_only_fails_holds_nobody_up_and_a_site_gives_up_in_the_end(link):
    grid, connection = link
    said = []
    roster = flower._roster.Roster("a run", {"north": 5, "south": 5}, said.append)
    site = parties.in_thread(serve, connection, lambda message, _: Message(Error(0), reply_to=message))
    parties.until(grid.get_node_ids, site)
    (node,) = grid.get_node_ids()
    roster._meet(grid)
    parties.until(lambda: roster._meet(grid) or said)
    roster._meet(grid)
    assert len(said) == 1 and not roster._greeted and node in roster._failed
    roster.dismiss(grid, 30)
    with socket.socket() as silent, pytest.raises(ConnectionError, match="Its run may be over"):
        silent.bind(("127.0.0.1", 0))
        serve(connection._replace(address=f"127.0.0.1:{silent.getsockname()[1]}"), None)


def test_the_two_apps_run_together_and_a_second_run_is_another(link, tmp_path):
    grid, connection = link
    options = parties.pictures(tmp_path) | {"sites": "south", "rounds": 1}
    config, names = parties.coordinator_config(tmp_path, options), []
    for out in ("first", "second"):
        invitation = tmp_path / f"{out}-invitations/south.invitation"
        own = {"invitation": str(invitation), "data": str(tmp_path / "south"), "model": parties.MODEL, "epsilon": 1}
        own |= {"total-epsilon": 2, "ledger": str(tmp_path / "ledger"), "accountant": "rdp"}
        server = parties.in_thread(flower.server_app(config, tmp_path / out), grid, context(own))
        parties.until(invitation.exists, server)
        site = parties.in_thread(
            serve, connection, lambda message, _, own=own: flower.client_app()(message, context(own))
        )
        parties.until(server.done, server, site)
        site.result(30)
        report = json.loads((tmp_path / out / "report.json").read_text())
        assert 0.99 < report["privacy"]["epsilon"] <= 1 and not report["federation"]["dropped"]
        names.append(Invitation.read(str(invitation)).run)
    assert list(json.loads((tmp_path / "ledger/ledger.json").read_text())["runs"]) == [f"{n} south" for n in names]


def context(node_config):
    return Context(0, 0, node_config, RecordDict(), {})
