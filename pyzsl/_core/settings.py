"""Settings that are grouped by what they configure, and that users change by one flat name."""

from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from difflib import get_close_matches
from os import PathLike
from typing import Any, Literal, Self, get_args, get_origin

import numpy as np

from pyzsl._checks import choice, integer, number


def bounded(default: Any, **bounds: float) -> Any:
    """A setting with a `least` or a `most`. Others start at 1 if they are whole, or else at 0."""
    return field(default=default, metadata=bounds)


def _checked(setting: Field[Any], value: Any) -> Any:
    name, kind = setting.name, setting.type
    if get_origin(kind) is Literal:
        choice(name, value, get_args(kind))
        return value
    base, *optional = get_args(kind) or [kind]
    if optional and (value is None or value == "none"):
        return None
    if base is bool:
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be true or false, not {value!r}")
        return bool(value)
    if base is str:
        if not isinstance(value, str | PathLike):
            raise TypeError(f"{name} must be a name or a path, not {value!r}")
        return str(value)
    least = setting.metadata.get("least", int(base is int))
    most = setting.metadata.get("most", 10**9)
    if base is int:
        return integer(name, value, least, most)
    return number(name, value, least, most, f"from {least} to {most}")


@dataclass(frozen=True)
class Settings:
    """A field is a setting, or a group of them that is itself a `Settings`."""

    def _fields(self) -> Iterator[tuple[Field[Any], Any]]:
        return ((own, getattr(self, own.name)) for own in fields(self))

    def flat(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for own, value in self._fields():
            found |= value.flat() if isinstance(value, Settings) else {own.name: value}
        return found

    def changed(self, changes: Mapping[str, Any]) -> Self:
        names, new = self.flat(), {}
        for name in changes:
            if name not in names:
                near = get_close_matches(str(name), names, n=1)
                hint = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(names)}"
                raise ValueError(f"there is no setting {name!r}; {hint}")
        for own, value in self._fields():
            if isinstance(value, Settings):
                new[own.name] = value.changed({n: changes[n] for n in value.flat() if n in changes})
            elif own.name in changes:
                new[own.name] = _checked(own, changes[own.name])
        return replace(self, **new)


def as_settings(settings: Any) -> dict[str, Any]:
    if not isinstance(settings, Mapping | None):
        raise TypeError(f"settings must be a dict, not {type(settings).__name__}")
    return dict(settings or {})
