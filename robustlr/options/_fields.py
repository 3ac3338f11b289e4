"""Declares and checks options. Each is a field of a frozen dataclass, and also a flag."""

import dataclasses
import inspect
import os
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from robustlr._checks import check_choice, check_integer, check_number

MOST_COUNT = 10**6  # For every whole-number option that sets no limit of its own.
MOST_INNER_STEPS = 10**4  # Within one step of training: an attack's, or a solver's.
MOST_RADII = 100


class Unchosen:
    """Marks a default value. A preset or a stored run may replace it, unlike the same value from the user."""


class _UnchosenStr(Unchosen, str): ...


class _UnchosenInt(Unchosen, int): ...


class _UnchosenFloat(Unchosen, float): ...


class _UnchosenTuple(Unchosen, tuple[Any, ...]): ...


_UNCHOSEN: dict[type, type] = {str: _UnchosenStr, int: _UnchosenInt, float: _UnchosenFloat, tuple: _UnchosenTuple}


def option(text: str, default: Any = None, *, usual: Any = None, common: bool = False, **limits: Any) -> Any:
    """Declares an option. Its annotation is the type that it has once the defaults are resolved.

    Args:
        text: The help. The default is added to it, unless it states one itself.
        default: The value that always applies unless the user gives another.
        usual: The default of an option that only some runs have. The field is None until a run resolves it.
        common: Whether `--help` lists it first.
        limits: `choices`; `radii=True` for a set of radii; `switch=True` for a flag with no `--no-` form;
            or the limits of `check_integer` or `check_number`.
    """
    shown = usual if default is None else default
    if shown is not None and "(default" not in text:
        words = " ".join(shown) if isinstance(shown, tuple) else {"True": "yes", "False": "no"}.get(str(shown), shown)
        text += f" (default: {words})"
    metadata = {"help": text, "usual": usual, "common": common, "limits": limits}
    return dataclasses.field(default=None if default is None else _UNCHOSEN[type(default)](default), metadata=metadata)


class Declaration(NamedTuple):
    """An option as `option` declared it. With `many`, its value is a tuple of its `kind`."""

    name: str
    group: type
    kind: type
    many: bool
    help: str
    usual: Any
    common: bool
    limits: dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. A command's options inherit from all its groups, so that their keywords are flat."""

    def __post_init__(self) -> None:
        for declared in declarations(type(self)):
            if self.is_given(declared.name):
                object.__setattr__(self, declared.name, _checked(declared, getattr(self, declared.name)))
            elif getattr(self, declared.name) is None:
                object.__setattr__(self, declared.name, getattr(type(self), declared.name))
        self._check()

    def _check(self) -> None:
        """Refuses options that do not go together. An override calls `super()._check()`."""

    def is_given(self, name: str) -> bool:
        return not isinstance(getattr(self, name), Unchosen | None)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if self.is_given(name)}

    def filled(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which the options that are not given have these values."""
        missing = {name: value for name, value in defaults.items() if not self.is_given(name)}
        return dataclasses.replace(self, **missing)

    def settled(self) -> Self:
        """A copy in which the remaining defaults are plain values."""
        plain = {marked: kind for kind, marked in _UNCHOSEN.items()}
        return self.filled({name: plain[type(v)](v) for name, v in vars(self).items() if isinstance(v, Unchosen)})

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Raises if any of these options is given."""
        for name in filter(self.is_given, names):
            raise ValueError(f"{flag(name)} {reason}")

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """This group, from the options of a whole command. Those that it lacks have their defaults."""
        return cls(**{name: values[name] for name in cls.names() if name in values})

    @classmethod
    def usual_values(cls) -> dict[str, Any]:
        return {each.name: each.usual for each in declarations(cls) if each.usual is not None}

    @classmethod
    def names(cls) -> list[str]:
        return [each.name for each in declarations(cls)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def declarations(options: type) -> list[Declaration]:
    """Those of a class and of its groups, in the order in which it lists them. A class may declare one anew."""
    found: dict[str, Declaration] = {}
    for declared in (declared for group in options.__mro__ for declared in _declared_by(group)):
        found.setdefault(declared.name, declared)
    return list(found.values())


def _declared_by(group: Any) -> Iterator[Declaration]:
    for field in dataclasses.fields(group) if dataclasses.is_dataclass(group) else ():
        if field.name in inspect.get_annotations(group):
            kind: Any = typing.get_args(field.type)[0] if isinstance(field.type, types.UnionType) else field.type
            many = typing.get_origin(kind) is tuple
            yield Declaration(field.name, group, typing.get_args(kind)[0] if many else kind, many, **field.metadata)


def _checked(declared: Declaration, value: Any) -> Any:
    """`value` in the declared type."""
    name, limits = flag(declared.name), declared.limits
    if limits.get("radii"):
        radii = value if isinstance(value, tuple | list) else [value]
        check_integer(f"The number of radii in {name}", len(radii), low=0, most=MOST_RADII)
        return tuple(sorted({_checked_one(name, radius, float) for radius in radii}))
    if declared.many:
        values = value if isinstance(value, tuple | list) and value else [value]
        return tuple(_checked_one(name, each, declared.kind, **limits) for each in values)
    return _checked_one(name, value, declared.kind, **limits)


def _checked_one(name: str, value: Any, kind: type, choices: Any = None, **limits: Any) -> Any:
    if choices:
        check_choice(name, value, choices)
    elif kind is int:
        check_integer(name, value, **{"most": MOST_COUNT} | limits)
    elif kind is float:
        check_number(name, value, **limits)
    elif isinstance(value, os.PathLike) and kind is str:
        return os.fspath(value)
    elif not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {value!r}.")
    return kind(value)
