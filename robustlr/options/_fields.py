"""Declares and checks the fields of a command's options, each of which is also a flag."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, TypeVar

from robustlr._checks import check_choice, check_integer, check_number
from robustlr.privacy import ACCOUNTANTS

T = TypeVar("T")

EARLIER_RUNS = "warm_start", "teacher"  # The options that name a finished run.
PRIVATE_ONLY = "delta", "accountant", "public_split", "public_parts", "unsafe_diagnostics"
MOST_COUNT = 10**6  # For every whole-number option that sets no limit of its own.
MOST_INNER_STEPS = 10**4  # Within one step of training: an attack's, or a solver's.
MOST_STEPS = 10**9  # Of a whole run, which counts them in 32 bits.
MOST_RADII = 100
LARGEST_SEED = 2**32 - 1


class Unchosen(str):
    """A default that a preset may replace, unlike the same word from the user."""


def option(kind: type, text: str, default: Any = None, **limits: Any) -> Any:
    """`tuple` is the kind of a set of radii. With `many=True`, the field is a tuple of its kind."""
    return dataclasses.field(default=default, metadata={"kind": kind, "help": text, **limits})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacyOptions:
    """What `train` and `federate` share."""

    epsilon: float | None = option(float, "train with differential privacy, within this budget", positive=True)
    delta: float | None = option(
        float, "the guarantee's delta (default: 1e-5, or less to stay below 1 / rows)", low=1e-12, below=1
    )
    accountant: str | None = option(str, "how epsilon is bounded (default: pld)", choices=ACCOUNTANTS)
    public_split: bool | None = option(bool, "declare the rows that a random split holds out to be public")
    public_parts: tuple[str, ...] | None = option(
        str, "declare held-out files or folders public, where their names are not just dev or test", many=True
    )
    unsafe_diagnostics: bool | None = option(
        bool, "also record training losses, times and label counts, which are NOT private"
    )
    microbatch: int | None = option(int, "how many examples' own gradients are held at once; lower it to save memory")


def private_defaults(rows: int) -> dict[str, Any]:
    """A delta of 1 / rows would allow for publishing one row outright, so the default is a power of ten below that."""
    return {"delta": float(f"1e-{max(len(str(rows)), 5)}"), "accountant": "pld"}


def check_fields(config: Any) -> None:
    """Checks each field of a frozen dataclass, and converts it to its kind."""
    for field in dataclasses.fields(config):
        value, limits = getattr(config, field.name), dict(field.metadata)
        if value is field.default:
            continue
        if limits.pop("many", False):
            values = value if isinstance(value, tuple | list) and value else [value]
            value = tuple(_checked(flag(field.name), each, **limits) for each in values)
        else:
            value = _checked(flag(field.name), value, **limits)
        object.__setattr__(config, field.name, value)


def refuse(config: Any, names: Iterable[str], reason: str) -> None:
    """Raises if any of these options is given."""
    for name in names:
        if getattr(config, name) is not None:
            raise ValueError(f"{flag(name)} {reason}")


def filled(config: T, defaults: dict[str, Any]) -> T:
    missing = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return dataclasses.replace(config, **missing)  # type: ignore[type-var]


def _checked(name: str, value: Any, *, kind: type, help: str, choices: Any = None, **limits: Any) -> Any:
    if choices:
        check_choice(name, value, choices)
    elif kind is int:
        check_integer(name, value, **{"most": MOST_COUNT} | limits)
    elif kind is float:
        check_number(name, value, **limits)
    elif kind is tuple:
        radii = value if isinstance(value, tuple | list) else [value]
        check_integer(f"The number of radii in {name}", len(radii), low=0, most=MOST_RADII)
        for radius in radii:
            check_number(name, radius)
        return tuple(sorted(set(map(float, radii))))
    elif isinstance(value, os.PathLike) and kind is str:
        return os.fspath(value)
    elif not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {value!r}.")
    return kind(value)
