"""Settings that users change by name, checked against the types of a dataclass's fields."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

import numpy as np

from pyzsl._checks import choice, integer, number


@dataclass(frozen=True)
class Changeable:
    """A whole number starts at 1 and any other at 0, unless `_LEAST` says otherwise."""

    _LEAST: ClassVar[Mapping[str, float]] = {}
    _MOST: ClassVar[Mapping[str, float]] = {}

    def changed(self, settings: Mapping[str, Any]) -> Self:
        kinds = {field.name: field.type for field in fields(self)}
        for name in settings:
            if name not in kinds:
                near = get_close_matches(str(name), kinds, n=1)
                hint = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(kinds)}"
                raise ValueError(f"there is no setting {name!r}; {hint}")
        return replace(self, **{n: self._checked(n, v, kinds[n]) for n, v in settings.items()})

    def _checked(self, name: str, value: Any, kind: Any) -> Any:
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
        least, most = self._LEAST.get(name, int(base is int)), self._MOST.get(name, 10**9)
        if base is int:
            return integer(name, value, int(least), int(most))
        return number(name, value, least, most, f"from {least} to {most}")


def as_settings(settings: Any) -> dict[str, Any]:
    if not isinstance(settings, Mapping | None):
        raise TypeError(f"settings must be a dict, not {type(settings).__name__}")
    return dict(settings or {})
