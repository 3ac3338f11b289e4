"""The life cycle of every run: open its folder, plan, lock, resume or begin, finish, and read the report back."""

import abc
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from robustlr.options import RunOptions
from robustlr.privacy import Ledger
from robustlr.runtime import Progress
from robustlr.store import checkpoints
from robustlr.store._folder import RunFolder
from robustlr.store._guarantee import Guarantee, Secret
from robustlr.store._identity import check_options, check_run, decisive, with_stored_defaults
from robustlr.store._witness import witness


class RunPlan(abc.ABC):
    """A run that is ready to start. Every mistake in its options has been found, and every default resolved.

    Attributes:
        ledger: The empty one; None without a privacy budget.
        product: The finished model's name in the run folder.
    """

    config: RunOptions
    ledger: Ledger | None
    product: str

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """What run.json says of the model and the data, with `data.sha256` and `earlier_runs_sha256`."""

    @abc.abstractmethod
    def private_rows(self) -> Iterable[bytes]:
        """A digest of each training row. No file in the run folder may hold these."""

    def read_product(self, path: Path) -> object:
        """Raises `ValueError` unless the finished model can be read."""
        return checkpoints.read(path)


class OpenRun(NamedTuple):
    """What a driver works with while it holds the folder's lock. The last two are None without a privacy budget."""

    folder: RunFolder
    progress: Progress
    guarantee: Guarantee | None
    secret: Secret | None


ConfigT = TypeVar("ConfigT", bound=RunOptions)
PlanT = TypeVar("PlanT", bound=RunPlan)


def run_to_end(
    command: str,
    config: ConfigT,
    out: str | os.PathLike[str],
    *,
    make_plan: Callable[[ConfigT, dict[str, Any] | None], PlanT],
    finish: Callable[[PlanT, OpenRun], None],
    secret: str | bytes | None,
    progress: bool,
    tensorboard: bool,
) -> dict[str, Any]:
    """Returns the contents of report.json.

    Args:
        command: The driver's name.
        config, out, secret, progress, tensorboard: The driver's own arguments.
        make_plan: It takes the options and, if the run has begun, its run.json. It writes nothing.
        finish: Trains from the newest checkpoint, and writes the model and the reports.
    """
    folder, told = RunFolder(out, tensorboard=tensorboard), Progress(progress)
    source = Secret(secret) if config.epsilon else None
    stored = check_options(folder, command, config.given())
    plan = make_plan(with_stored_defaults(config, stored), stored)
    description = {"command": command, "config": vars(plan.config), "given": decisive(config.given())} | plan.describe()
    with folder.locked():
        if new := not check_run(folder, description):
            folder.write_json("run.json", description)
        if config.epsilon:
            witness(folder, plan.private_rows(), told.say, new=new)
        if not folder.is_finished(folder.path / plan.product, plan.read_product, told.say):
            guarantee = Guarantee(folder, plan.ledger) if plan.ledger else None
            finish(plan, OpenRun(folder, told, guarantee, source))
        report = folder.read_json("report.json", as_stored=True)
    assert report is not None
    return report


def purpose_key(seed: int, purposes: Sequence[str], purpose: str) -> jax.Array:
    """A run's key for one of its driver's `purposes`. New ones go last, as the place in the list decides the key."""
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), purposes.index(purpose))
