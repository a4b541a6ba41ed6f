"""Columns that have names are matched by them. Every model and command does it here."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyzsl._io.convert import Indices, as_array, is_missing
from pyzsl._io.names import loose, match
from pyzsl._io.reading import some


class NamedArray(np.ndarray[Any, Any]):
    """A matrix that knows its columns' names. A slice of it, or a result, does not."""

    columns: Sequence[str] | None = None


def with_columns(matrix: NDArray[Any], columns: Sequence[str] | None) -> NDArray[Any]:
    if columns is None:
        return matrix
    named = matrix.view(NamedArray)
    named.columns = columns
    return named


def _is_arrow(values: Any) -> bool:
    return hasattr(type(values), "column_names")


def _headers(values: Any) -> Any:
    # In an Arrow table, `columns` is the data.
    return values.column_names if _is_arrow(values) else getattr(values, "columns", None)


def columns_of(values: Any) -> list[str] | None:
    """As text, which is how a file or a saved model holds them. None for an array."""
    headers = _headers(values)
    return None if headers is None else ["" if is_missing(h) else str(h) for h in headers]


def check_order(name: str, names: Sequence[object], attributes: Any, axis: str) -> None:
    """Names are given by position, so a frame's own in another order would be swapped."""
    own = [] if _headers(attributes) is None else list(getattr(attributes, axis, ()))
    if all(isinstance(one, str) for one in own) and own != list(names) and set(own) == set(names):
        raise ValueError(
            f"{name} has the names of attributes.{axis} in another order; put both in one order"
        )


def only_numbered(columns: Sequence[str]) -> bool:
    """As pandas numbers the columns of an array."""
    return all(name == str(place) for place, name in enumerate(columns))


def places_of(
    name: str, given: Sequence[str] | None, wanted: Sequence[str] | None, *, others: bool
) -> Indices | None:
    """Where each wanted column lies among the given ones. None if they go by position.

    They do so if they are the same, or if one side has no names. `others` allows more columns.
    """
    if given is None or wanted is None or list(given) == list(wanted):
        return None
    places = match(wanted, given)
    if (places < 0).all() and (only_numbered(given) or only_numbered(wanted)):
        return None
    used = set(map(loose, wanted))
    for columns in (wanted, [column for column in given if loose(column) in used]):
        if twice := [column for column, count in Counter(columns).items() if count > 1]:
            raise ValueError(
                f"{name} cannot be matched to the model's columns, because more than one column "
                f"is named {some(twice)}"
            )
    # Where the model has "a" and "A", one given column must not stand for both.
    absent = [
        column
        for column, place, uses in zip(
            wanted, places, np.bincount(places + 1)[places + 1], strict=True
        )
        if place < 0 or (uses > 1 and given[place] != column)
    ]
    spare = [given[place] for place in np.setdiff1d(np.arange(len(given)), places)]
    rule = f"{name} must have the model's columns, which match by name"
    if absent and others:
        hint = f" but the unknown column {some(spare)}" * bool(spare)
        raise ValueError(f"{rule}, and has no column {some(absent)}{hint}")
    if (absent or spare) and not others:
        raise ValueError(f"{rule}; {some(absent + spare)} is in only one")
    return places


def _as_frame(values: Any) -> Any:
    """A list of a DataFrame's rows, as `iterrows` gives them, has the names too."""
    if not isinstance(values, list | tuple) or not values:
        return values
    kinds = (getattr(getattr(row, "index", None), "inferred_type", None) for row in values)
    is_named = all(kind in ("string", "mixed", "mixed-integer") for kind in kinds)
    return type(values[0].to_frame())(list(values)) if is_named else values


def in_order(name: str, values: Any, wanted: Sequence[str] | None, *, others: bool = True) -> Any:
    """`values` with the wanted columns in their order. Other columns may hold anything."""
    values = values if wanted is None else _as_frame(values)
    places = places_of(name, given := columns_of(values), wanted, others=others)
    if places is None or given is None:
        return values
    if isinstance(values, NamedArray) or len(places) == len(given):
        return as_array(name, values)[:, places]
    headers = list(_headers(values))
    chosen = [headers[place] for place in places]
    return as_array(name, values.select(chosen) if _is_arrow(values) else values[chosen])
