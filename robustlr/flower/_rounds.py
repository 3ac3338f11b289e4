"""Rounds among real sites, for the loop that measures and stores them."""

import dataclasses
import time
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from robustlr.federated import Message
from robustlr.flower._roster import LATE
from robustlr.flower._standing import Standing, described
from robustlr.flower._strategy import PlannedStrategy, message_of, record_of
from robustlr.flower._wire import REFUSALS
from robustlr.simulation import History
from robustlr.store import RunFolder

_FILE = "sites.json"
_RETURN_SECONDS, _FAREWELL_SECONDS = 120, 30  # For the sites to come back after an interruption, and to say farewell.


class RealRounds:
    """It keeps the sites' last words in the run folder, for those that are gone when the run resumes."""

    def __init__(self, strategy: PlannedStrategy, grid: Grid, folder: RunFolder) -> None:
        self._strategy, self._roster, self._grid, self._folder = strategy, strategy.roster, grid, folder
        stored = folder.read_json(_FILE) or {"sites": [], "used": [], "dismissed": False}
        self._roster.standings |= {entry["site"]: Standing.parse(entry) for entry in stored["sites"]}
        self._roster.used |= set(stored["used"])
        self._dismissed = stored["dismissed"]

    def resume(self, checkpointed: int) -> int:
        if checkpointed:
            self._strategy.patience = min(self._strategy.patience, _RETURN_SECONDS)
        return checkpointed

    def play(self, message: Message, index: int) -> tuple[Message, dict[str, Any]]:
        strategy, began = self._strategy, time.monotonic()
        for retries in reversed(range(len(strategy.plan.exchanges) + 1)):
            requests = strategy.configure_train(index + 1, record_of(message), ConfigRecord(), self._grid)
            replies = self._grid.send_and_receive(requests, timeout=strategy.link.timeout)
            arrays, _ = strategy.aggregate_train(index + 1, replies)
            reasons = {drop["reason"] for drop in strategy.round.dropped}
            if arrays is not None or not retries or not reasons & {LATE, REFUSALS["wait"]}:
                break
            strategy.patience = strategy.link.timeout  # Once they are free, they repeat their answers at no cost.
        self._dismissed = False
        self._store()
        done, private = strategy.round, any(standing.ledger for standing in self._roster.standings.values())
        figures = {"clients": list(map(strategy.plan.config.sites.index, done.updates)), "dropped": done.dropped}
        figures |= {"bytes_down": done.bytes_down, "bytes_up": done.bytes_up, "loss": None, "nonfinite_examples": None}
        seconds = None if private else round(time.monotonic() - began, 2)
        return message if arrays is None else message_of(arrays), figures | {"seconds": seconds}

    def spent(self) -> float | None:
        ledgers = [standing.ledger for standing in self._roster.standings.values()]
        return max(ledger.spent()[0] for ledger in ledgers if ledger) if all(ledgers) else None

    def must_stop(self) -> bool:
        """A signal ends it at once, as it may be waiting for sites. They answer a repeated round at no cost."""
        return False

    def end(self) -> list[Standing]:
        """Lets the sites go, and gives what each has spent."""
        if not self._dismissed:
            deadline = time.monotonic() + self._strategy.patience  # None is left once a round has been played.
            while time.monotonic() < deadline and len(list(self._grid.get_node_ids())) < len(self._roster.standings):
                time.sleep(0.1)
            self._roster.dismiss(self._grid, min(self._strategy.link.timeout, _FAREWELL_SECONDS))
            self._dismissed = True
            self._store()
        standings = self._roster.standings
        return [standings[name] for name in self._strategy.plan.config.sites if name in standings]

    def report(self, history: History) -> dict[str, Any]:
        """What the report's `federation` says of the sites."""
        dropped = [{"round": row["round"], **drop} for row in history for drop in row["dropped"]]
        if not any(row["clients"] for row in history):
            causes = dict.fromkeys(f"{drop['site']}: {drop['reason']}" for drop in dropped)
            raise FloatingPointError(f"No round had an update to use ({'; '.join(causes):.500}). Choose a new --out.")
        names, heard = self._strategy.plan.config.sites, self._roster.standings
        sites: list[dict[str, Any]] = [described(heard[name]) if name in heard else {"name": name} for name in names]
        for place, site in enumerate(sites):
            site["rounds"] = sum(place in row["clients"] for row in history)
        sizes = {f"client_{unit}": [site.get(unit) for site in sites] for unit in ("rows", "people")}
        return {
            "transport": "flower",
            "client_names": names,
            **sizes,
            "label_counts": None,
            "sites": sites,
            "dropped": dropped,
        }

    def _store(self) -> None:
        sites = [dataclasses.asdict(standing) for standing in self._roster.standings.values()]
        self._folder.write_json(
            _FILE, {"sites": sites, "used": sorted(self._roster.used), "dismissed": self._dismissed}
        )
