"""A site from its options to the end of the run."""

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from robustlr.flower import _wire
from robustlr.flower._invitation import Invitation
from robustlr.flower._site import Site, opened
from robustlr.flower._standing import described
from robustlr.flower._supernode import messages
from robustlr.options import SiteConfig
from robustlr.reports import budget
from robustlr.runtime import Progress

_ENDINGS: dict[str | None, str] = {
    "invitation": "The coordinator's run is not that of this invitation. Ask for the new file.",
    "ledger": "This site began the run with another ledger or budget. Repeat that command, with that --ledger folder.",
    "slow": f"{_wire.MOST_LATE} answers in a row came too late, and each was paid for. Ask the coordinator to resume "
    "with a longer --timeout. The same command then rejoins.",
    "wait": "The wait that hides an answer's time does not fit the coordinator's --timeout, so this round was not paid "
    "for. Ask the coordinator to resume with a longer one. The same command then rejoins.",
}


def site(config: SiteConfig, *, progress: bool = True) -> dict[str, Any]:
    """Takes part in a coordinator's run until it ends: `robustlr site` in Python.

    It reads and checks everything before it connects, and connects again whenever the link breaks. The same call
    again rejoins the run, with the budget that is left.

    Args:
        config: The options.
        progress: Whether to show progress on standard error.

    Returns:
        The site's entry in the coordinator's report, with the `epsilon` that it has spent.

    Raises:
        ValueError: For a mistake in the options or the data, or if the site and the coordinator do not agree.
    """
    if not isinstance(config, SiteConfig):
        raise TypeError(f"config must be a robustlr.flower.SiteConfig, got {type(config).__name__}.")
    invitation, say = Invitation.read(config.invitation), Progress(progress).say
    if invitation.connection is None:
        raise ValueError(f"{config.invitation!r} has no address. It is for a SuperNode that runs flower.client_app.")
    with opened(config, invitation, say) as own:
        say(_introduction(own))
        app = app_of(lambda _: contextlib.nullcontext(own), say)
        for asked, answered in messages(invitation.connection, app, say, config.wait):
            if own.failure:
                raise own.failure
            if cause := _ENDINGS.get(_wire.read_reply(answered.content).refusal):
                raise ValueError(cause)
            if asked.metadata.message_type == _wire.FAREWELL:
                break
        return described(own.standing)


def client_app() -> ClientApp:
    """A site as a `ClientApp`, for Flower's own `flower-supernode`.

    Its `--node-config` has the options of `SiteConfig`. That command starts a new process for each message, which
    loads and compiles the model again, and it runs whatever code the coordinator sends. `site` does neither.

    Examples:
        >>> from robustlr import flower
        >>> type(flower.client_app()).__name__
        'ClientApp'
    """
    say = Progress(True).say

    def open_site(context: Context) -> AbstractContextManager[Site]:
        options: dict[str, Any] = {name.replace("-", "_"): value for name, value in context.node_config.items()}
        config = SiteConfig(**options)
        return opened(config, Invitation.read(config.invitation), say)

    return app_of(open_site, say)


def app_of(open_site: Callable[[Context], AbstractContextManager[Site]], say: Callable[[str], None]) -> ClientApp:
    def handle(method: Callable[..., _wire.Reply], message: Message, context: Context) -> Message:
        try:
            with open_site(context) as own:
                reply = method(own, message.content)
        except Exception as error:  # Flower would send its text to the coordinator.
            say(f"A request is refused. {type(error).__name__}: {error}")
            reply = _wire.Reply(None, refusal="error")
        return Message(_wire.answer(reply), reply_to=message)

    app = ClientApp()
    app.train()(functools.partial(handle, Site.train))
    for kind in (_wire.HELLO, _wire.FAREWELL):
        app.query(kind.removeprefix("query."))(functools.partial(handle, Site.introduce))
    return app


def _introduction(own: Site) -> str:
    config, standing = own.setup.config, own.standing
    promise = "They have no privacy guarantee."
    if ledger := standing.ledger:
        promise = f"Each gets epsilon {budget(ledger.epsilon)} at delta {ledger.delta:g}. Their number is public."
        promise += " That --delta is not below 1 / their number, which is weak." * (ledger.delta * standing.size >= 1)
    columns = ", ".join(map(repr, own.columns))
    return (
        f"{standing.site} trains {config.model} with {config.method} for {config.rounds} rounds, on "
        f"{standing.size:,} {'rows' if standing.unit == 'row' else 'people'}{columns and f' ({columns})'}. {promise}"
    )
