"""A real federated run, from its options to its report."""

import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.primitives.asymmetric import private_key_to_bytes

from robustlr.flower import _credentials
from robustlr.flower._invitation import Connection
from robustlr.flower._plan import Plan, make_plan
from robustlr.flower._rounds import RealRounds
from robustlr.flower._standing import guarantee
from robustlr.flower._strategy import PlannedStrategy
from robustlr.flower._superlink import listening, superlink
from robustlr.options import CoordinateConfig, LinkOptions, host_and_port
from robustlr.runtime import as_path, in_bucket
from robustlr.simulation import Meter, run_rounds, write_results
from robustlr.store import OpenRun, run_to_end

Say = Callable[[str], None]
Connect = Callable[[Plan, Say], AbstractContextManager[Grid]]


def coordinate(
    config: CoordinateConfig,
    out: str | os.PathLike[str],
    *,
    address: str = LinkOptions.address,
    listen: str | None = None,
    invitations: str | os.PathLike[str] | None = None,
    timeout: float = LinkOptions.timeout,
    wait: float = LinkOptions.wait,
    progress: bool = True,
    tensorboard: bool = False,
) -> dict[str, Any]:
    """Invites the sites, runs the rounds with them and writes the run folder: `robustlr coordinate` in Python.

    The same call again resumes an interrupted run, and returns a finished one's report.

    Args:
        config: The options.
        out: The run folder: new, empty, or made by the same options and data.
        address: The HOST:PORT at which the sites reach this machine.
        listen: The HOST:PORT to listen on, if it is another.
        invitations: The folder for the sites' invitations and all keys. By default it is `out` with `-invitations`.
        timeout: The seconds that a site may take to answer.
        wait: The seconds to wait for the other sites before the first round, once one has joined.
        progress: Whether to show progress on standard error.
        tensorboard: As in `training.train`.

    Returns:
        The contents of report.json.

    Raises:
        ValueError: For a mistake in the options, the data or the folder.
    """
    files: Any = invitations
    link = LinkOptions(address=address, listen=listen, invitations=files, timeout=timeout, wait=wait)
    connect = functools.partial(_own_link, link, _invitations_folder(link, out))
    return _run(config, out, link, connect, progress=progress, tensorboard=tensorboard)


def server_app(
    config: CoordinateConfig,
    out: str | os.PathLike[str],
    *,
    timeout: float = LinkOptions.timeout,
    wait: float = LinkOptions.wait,
) -> ServerApp:
    """The coordinator as a `ServerApp`, for Flower's own `flower-superlink`. Its sites run `client_app`.

    The arguments, the invitations' folder and the run folder are those of `coordinate`.

    Examples:
        >>> from robustlr import flower
        >>> config = flower.CoordinateConfig(sites=["north", "south"], data="public.csv")
        >>> type(flower.server_app(config, "runs/joint")).__name__
        'ServerApp'
    """
    app, link = ServerApp(), LinkOptions(timeout=timeout, wait=wait)
    folder = _invitations_folder(link, out)

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        def connect(plan: Plan, say: Say) -> AbstractContextManager[Grid]:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            plan.invite(folder, {})
            return contextlib.nullcontext(grid)

        _run(config, out, link, connect, progress=True, tensorboard=False)

    return app


def _run(
    config: CoordinateConfig, out: str | os.PathLike[str], link: LinkOptions, connect: Connect, **shown: bool
) -> dict[str, Any]:
    if not isinstance(config, CoordinateConfig):
        raise TypeError(f"config must be a robustlr.flower.CoordinateConfig, got {type(config).__name__}.")

    def finish(plan: Plan, run: OpenRun) -> None:
        strategy, meter = PlannedStrategy(plan, link, run.progress.say), Meter(plan)
        strategy.summary()
        with connect(plan, run.progress.say) as grid:
            rounds = RealRounds(strategy, grid, run.folder)
            message, history = run_rounds(plan, rounds, run.folder, meter, run.progress)
            standings = rounds.end()
        clients = rounds.report(history)
        privacy = guarantee(standings)
        write_results(plan, run.folder, message, history, meter, privacy=privacy, clients=clients, training_rows=None)

    named = functools.partial(make_plan, name=secrets.token_hex(8))
    return run_to_end("coordinate", config, out, make_plan=named, finish=finish, secret=None, **shown)


def _invitations_folder(link: LinkOptions, out: str | os.PathLike[str]) -> Path:
    if in_bucket(as_path(link.invitations or out)):
        raise ValueError("The invitations hold keys. Name a folder of this machine for them with --invitations.")
    folder = as_path(link.invitations or f"{os.path.normpath(as_path(out))}-invitations")
    if not in_bucket(as_path(out)) and folder.resolve().is_relative_to(as_path(out).resolve()):
        raise ValueError("The invitations hold keys, and a run folder gets shared. Choose --invitations outside it.")
    return folder


@contextlib.contextmanager
def _own_link(link: LinkOptions, folder: Path, plan: Plan, say: Say) -> Iterator[Grid]:
    with listening(link.listen or link.address) as listener:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (kept := folder / "keys").mkdir(0o700, exist_ok=True)
        tls = _credentials.certificate(kept, host_and_port(link.address)[0])
        keys = {name: _credentials.private_key(kept / f"{name}.key") for name in plan.config.sites}
        certificate = tls[0].read_text(encoding="ascii")
        pems = {name: private_key_to_bytes(key).decode() for name, key in keys.items()}
        first, *_ = plan.invite(
            folder, {name: Connection(link.address, certificate, pem) for name, pem in pems.items()}
        )
        say(
            f"Listening at {link.address}. Send each site its file from {str(folder)!r}, as you would a password. It "
            f"joins with: robustlr site {first.name} --data ROWS --epsilon 6"
        )
        most_bytes = 2 * sum(x.nbytes for x in jax.tree.leaves(plan.first.arrays))
        with superlink(listener, tls, {name: key.public_key() for name, key in keys.items()}, most_bytes) as grid:
            yield grid
