"""A site: it trains on its own rows, within its own budget, whatever it is asked."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import Any

import numpy as np
from flwr.app import RecordDict

from robustlr import privacy
from robustlr._tree import named_leaves
from robustlr.flower import _wire
from robustlr.flower._budget import Budget, ledger_folder
from robustlr.flower._delay import UPDATE_NOISE, delays, secret_draw
from robustlr.flower._invitation import Invitation
from robustlr.flower._portions import Portions
from robustlr.flower._rehearsal import Rehearsal
from robustlr.flower._site_rows import read_site_rows
from robustlr.flower._standing import Standing
from robustlr.flower._wire import Reply, Request
from robustlr.models import is_import_path
from robustlr.options import JointOptions, SiteConfig
from robustlr.runtime import locked
from robustlr.simulation import Clients, Job, make_learner, make_setup
from robustlr.weights import combine

_BUSY = "Stop that site first. Only for rows of other people, choose another --ledger."
_CLIPS = 1e-6, 1e6  # Far below, a gradient's squared norm could vanish in float32, and it would escape the clip.


class Site:
    """Every mistake in its data, its model or its budget is found here, before it speaks to anyone.

    The coordinator chooses the weights, so under a budget no row may decide how another is read or padded.

    Attributes:
        failure: What went wrong in training. Going on would spend the budget on nothing.
    """

    def __init__(self, config: SiteConfig, invitation: Invitation, say: Callable[[str], None]) -> None:
        self.run, self._say, terms = invitation.run, say, invitation.terms
        own = {name: getattr(config, name) for name in ("epsilon", "person_column", "microbatch")}
        joint = JointOptions.among(terms["config"] | own | {"model": _model(config, terms)})
        if config.epsilon and not _CLIPS[0] <= joint.clip <= _CLIPS[1]:
            raise ValueError(f"--epsilon needs the coordinator's --clip to be from 1e-6 to 1e6; it is {joint.clip:g}.")
        self._place = terms["config"]["sites"].index(invitation.site)
        rows = read_site_rows(config, terms["facts"], self._place)
        self.columns = list(rows.names.values())
        learner = make_learner(joint, terms["facts"], terms["reading"])
        invitation.check(learner, joint.model)
        setup = make_setup(joint, terms["facts"], learner, {"train": rows})
        arrays = {"train": learner.in_public_shape(setup.arrays["train"])} if config.epsilon else setup.arrays
        self.setup = setup = dataclasses.replace(setup, params=combine(setup.params, invitation.start), arrays=arrays)

        size = len(np.unique(setup.arrays["train"]["person"])) if joint.unit == "person" else len(rows)
        self._standing, self._budget = Standing(invitation.site, joint.unit, size, None), None
        rate, self._noise = min(joint.batch_size / size, 1.0), 0.0
        if config.epsilon:
            self._budget = Budget(config, self.run, self._standing, joint.batch_size, setup.limits()[self._place])
            assert self.standing.ledger is not None
            (account,) = self.standing.ledger.accounts
            rate, self._noise = account.sample_rate, UPDATE_NOISE * account.noise_multiplier
        microbatch, lengths = learner.batching(train := setup.arrays["train"], fill=False)
        widths = None if lengths is None else list(microbatch)
        self._portions = Portions(train["person"], lengths, widths) if joint.unit == "person" else None
        used = self._portions.draw() if self._portions else np.arange(len(rows))
        self._client = Clients(setup, [used], [self.standing.size], [rate], fill=not config.epsilon)
        self._rehearsal = Rehearsal(setup, microbatch) if config.epsilon else None
        self._last: dict[int, tuple[Any, _wire.Arrays]] = {}  # By exchange.
        self.failure: Exception | None = None

    @property
    def standing(self) -> Standing:
        return self._budget.standing if self._budget else self._standing

    def introduce(self, content: RecordDict) -> Reply:
        if _wire.run_of(content) != self.run:
            return Reply(None, refusal="invitation")
        known, late = _wire.read_greeting(content)
        if known and not self.standing.continues(known):
            return Reply(self.standing, refusal="ledger")
        if late:
            self._say("The last answer came after the coordinator's --timeout.")
        return Reply(self.standing, refusal="slow" if self._budget and late >= _wire.MOST_LATE else None)

    def train(self, content: RecordDict) -> Reply:
        """A request that is repeated, as by a coordinator that resumes, gets the same answer again at no cost."""
        if _wire.run_of(content) != self.run:
            return Reply(None, refusal="invitation")
        request, exchanges = _wire.read_request(content), self.setup.exchanges
        self._check(request.message.arrays)
        if request.known and not self.standing.continues(request.known):
            self._say(f"Round {request.index + 1} is refused: this site began the run with another ledger or budget.")
            return Reply(self.standing, refusal="ledger")
        exchange, asked = request.message.phase if len(exchanges) > 1 else 0, _wire.identity(content)
        if self._last.get(exchange, [None])[0] != asked:
            if exchanges[exchange] > self.standing.left():
                self._say(f"Round {request.index + 1} is refused: the budget is spent.")
                return Reply(self.standing, refusal="budget")
            with self._failing():
                wait = self._wait(request, exchanges[exchange])
                if wait and (needed := wait.mean + 3 * wait.stdev) > request.timeout:
                    self._say(
                        f"To hide its time an answer waits up to {needed:.0f} s; --timeout is {request.timeout:g}."
                    )
                    return Reply(self.standing, refusal="wait")
                self._last[exchange] = asked, self._update(request, exchange, secret_draw(wait) if wait else 0)
        return Reply(self.standing, self._last[exchange][1])

    def _check(self, arrays: _wire.Arrays) -> None:
        """A request sets what the method sends, and no other part of the model."""
        first = self.setup.first.arrays
        paths = {*named_leaves(self.setup.params), *first}

        def forms(arrays: _wire.Arrays) -> dict[str, Any]:
            return {path: (x.shape, x.dtype) for path, x in arrays.items() if path in paths}

        if forms(arrays) != forms(first):
            raise ValueError("It does not hold the arrays that this method sends.")

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = error
            raise

    def _wait(self, request: Request, steps: int) -> NormalDist | None:
        if not (self._rehearsal and self.standing.ledger):
            return None
        return delays(self.standing.ledger, steps, self._rehearsal.most_added(request) / steps)

    def _update(self, request: Request, exchange: int, wait: float) -> _wire.Arrays:
        setup, began = self.setup, time.monotonic()
        key = privacy.secret_key() if self._budget else setup.key("clients", request.index, exchange, self._place)
        job = Job(0, key, self._noise, request.previous, self._portions.draw() if self._portions else None)
        if self._budget:
            self._budget.charge(setup.exchanges[exchange])
        ((update, _),) = self._client.run(request.message, setup.learning_rate(request.index), [job])
        held = f" The answer waits {wait:.2f} s, to hide that time." if self._budget else ""
        self._say(
            f"Round {request.index + 1}/{setup.config.rounds}: trained in {time.monotonic() - began:.2f} s.{held}"
        )
        time.sleep(wait)
        return update


@contextlib.contextmanager
def opened(config: SiteConfig, invitation: Invitation, say: Callable[[str], None]) -> Iterator[Site]:
    """No other process can use its ledger meanwhile."""
    with locked(ledger_folder(config), "--ledger", remedy=_BUSY) if config.epsilon else contextlib.nullcontext():
        yield Site(config, invitation, say)


def _model(config: SiteConfig, terms: dict[str, Any]) -> str:
    """The coordinator may name a model of the zoo or the hub. Code and files of this machine are the site's to name."""
    name: str = terms["config"]["model"]
    if config.model is None and (is_import_path(name) or os.path.isabs(name) or os.path.lexists(name)):
        raise ValueError(
            f"The coordinator's model is {name!r}, a function or a folder. Name your own copy with --model."
        )
    return config.model or name
