"""Tells whether a command is the one that made a run folder, and gives it the defaults that the run began with."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, TypeVar

from robustlr.options import EARLIER_RUNS, Options, flag
from robustlr.runtime import entries
from robustlr.store._folder import RunFolder

OptionsT = TypeVar("OptionsT", bound=Options)

# On resuming, the data and earlier runs may have moved, and the devices may be others. Digests identify the first two.
_MAY_CHANGE = "data", "public_parts", "microbatch", "mesh"
_MOVABLE = *_MAY_CHANGE, *EARLIER_RUNS, "run"


def decisive(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set and may not change, as JSON reads them back."""
    return _as_json({name: value for name, value in options.items() if value is not None and name not in _MAY_CHANGE})


def with_stored_defaults(config: OptionsT, stored: Mapping[str, Any] | None) -> OptionsT:
    """`config` with the defaults of its `stored` run.json. It must have passed `check_options`.

    If it gives more or fewer options than the run was given, it gets today's defaults, which `check_run` then compares.
    """
    if stored is None:
        return config
    with contextlib.suppress(ValueError):  # They do not fit another command.
        if stored["given"] is None:
            return config.filled(stored["changed_defaults"])
        if _named(stored["given"]) == _named(config.given()):
            return type(config)(**stored["config"] | {name: v for name, v in vars(config).items() if name in _MOVABLE})
    return config


def has_stored_defaults(config: Options, stored: Mapping[str, Any] | None) -> bool:
    """Whether `config` is that of its run, with nothing left to resolve."""
    return stored is not None and not _differences(vars(config), stored)


def check_options(folder: RunFolder, command: str, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """The folder's run.json, if it has one. Refuses a folder that holds anything but a run with these options."""
    if folder.path.exists() and not folder.path.is_dir():
        raise ValueError(f"--out must be a folder, but {str(folder.path)!r} is a file. Choose another.")
    if (stored := folder.read_json("run.json")) is None:
        if any(not entry.name.startswith(".") for entry in entries(folder.path)):
            raise ValueError(f"{str(folder.path)!r} holds files that are not a run. Choose an empty or new --out.")
        return None
    if stored["command"] != command:
        raise _foreign(folder, f"it is a run of `robustlr {stored['command']}`")
    for name, value in _differences(options, stored).items():
        raise _foreign(folder, f"{flag(name)} was {_spoken(stored['config'][name])}, and is now {_spoken(value)}")
    return stored


def check_run(folder: RunFolder, description: Mapping[str, Any]) -> bool:
    """Whether the run of this run.json has begun in the folder. Refuses a folder that holds anything else."""
    if (stored := check_options(folder, description["command"], description["config"])) is None:
        return False
    if description["data"]["sha256"] != stored["data"]["sha256"]:
        raise _foreign(folder, f"its --data was {_spoken(stored['config']['data'])}, with other contents")
    for name in (*EARLIER_RUNS, "run", "model"):
        if description["earlier_runs_sha256"].get(name) != stored["earlier_runs_sha256"].get(name):
            raise _foreign(folder, f"its {flag(name)} was {_spoken(stored['config'][name])}, with other weights")
    return True


def _named(given: Mapping[str, Any]) -> set[str]:
    """The seed 0 counts as left out. No default depends on it, and a run of `federate` may list it either way."""
    return {name for name, value in decisive(given).items() if (name, value) != ("seed", 0)}


def _differences(options: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    fixed = {name: value for name, value in _as_json(options).items() if name not in _MOVABLE}
    return {name: value for name, value in fixed.items() if value != stored["config"][name]}


def _as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(options))


def _foreign(folder: RunFolder, difference: str) -> ValueError:
    return ValueError(
        f"{str(folder.path)!r} was made by another command: {difference}. "
        "Repeat that command to resume it, or choose another --out."
    )


def _spoken(value: Any) -> str:
    return "not set" if value is None else " ".join(map(str, value)) if isinstance(value, list) else str(value)
