"""The rows of a table: what each one changes, and the model that it trains."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import product
from math import prod
from typing import Any

import numpy as np

from pyzsl._checks import choice
from pyzsl._core import as_settings
from pyzsl.report.tables import method_title, settings_text
from pyzsl.zeroshot import GCMCF, TFVAEGAN, ZeroShotModel, model_of

METHODS = (*GCMCF.methods, *TFVAEGAN.methods)
# What a row may change beside the settings.
OPTIONS = ("method", "preset", "transductive", "protocol")
_MOST_ROWS = 1000


@dataclass(frozen=True)
class Row:
    """`changes` are to `base`, the options and settings that the whole table is given."""

    base: Mapping[str, Any]
    changes: Mapping[str, Any]

    @classmethod
    def checked(cls, base: Mapping[str, Any], changes: Mapping[str, Any]) -> "Row":
        """With each value as a model would hold it, so that 1 and 1.0 are one row."""
        row = cls(base, changes)
        choice("method", row["method"], METHODS)
        choice("protocol", row["protocol"], ("validated", "published"))
        if not isinstance(row["transductive"], bool | np.bool_):
            raise TypeError(f"transductive must be true or false, not {row['transductive']!r}")
        held = row.model(0).configs()[1]["settings"] | {"transductive": bool(row["transductive"])}
        return cls(base, {name: held.get(name, value) for name, value in changes.items()})

    def __getitem__(self, name: str) -> Any:
        return {**self.base, **self.changes}[name]

    @property
    def varied(self) -> dict[str, Any]:
        return {name: value for name, value in self.changes.items() if name != "method"}

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [method_title(self["method"]), settings_text(self.varied)]))

    @property
    def key(self) -> str:
        """For the names of its files."""
        changes = sha256(json.dumps(self.varied, sort_keys=True).encode()).hexdigest()[:10]
        return str(self["method"]) + f"-{changes}" * bool(self.varied)

    @property
    def has_recipes(self) -> bool:
        return (self["method"], self["preset"]) == ("gcm-cf", "fast")

    def model(self, seed: int, recipe: str = "auto", **arguments: Any) -> ZeroShotModel:
        """Untrained. Every row is of its own method, so none falls back on the prototypes."""
        given = {"fallback": False, **self.base, **self.changes}
        settings = {name: value for name, value in given.items() if name not in OPTIONS}
        if not self.has_recipes and "recipe" not in self.changes:
            settings.pop("recipe", None)
        elif recipe != "auto" and settings.get("recipe", "auto") == "auto":
            settings["recipe"] = recipe
        return model_of(
            self["method"], preset=self["preset"], settings=settings, seed=seed, **arguments
        )


def _values(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"vary must hold a list of values for {name}, not {values!r}")
    if not (values := list(values)):
        raise ValueError(f"vary has no value for {name}")
    return values


def rows_of(
    base: Mapping[str, Any],
    methods: str | Sequence[str],
    vary: Mapping[str, Any] | None,
    more: Sequence[Mapping[str, Any]],
) -> list[Row]:
    """Every method with every combination of the varied values, and then `more`."""
    methods = [methods] if isinstance(methods, str) else list(methods)
    if not methods:
        raise ValueError("methods must name at least one method")
    if not isinstance(vary, Mapping | None):
        raise TypeError(f"vary must be a dict, not {type(vary).__name__}")
    axes = {name: _values(name, values) for name, values in (vary or {}).items()}
    for name, instead in [("method", "methods, or --method"), ("seed", "seeds, or --seeds")]:
        if name in axes:
            raise ValueError(f"{name} is not varied as a setting is; use {instead}")
    axes = {"method": methods} | axes
    if (count := prod(map(len, axes.values())) + len(more)) > _MOST_ROWS:
        raise ValueError(f"the table would have {count:,} rows, and the limit is {_MOST_ROWS:,}")
    changes = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    changes += [{"method": methods[0]} | as_settings(own) for own in more]
    rows = [Row.checked(base, own) for own in changes]
    if "recipe" in base and not any(row.has_recipes for row in rows):
        raise ValueError("recipe applies to GCM-CF with the preset fast, and no row is that")
    return list({row.key: row for row in rows}.values())
