"""Rows for each class, which never change once they have been written."""

from collections.abc import Callable, Iterable
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

# A tile that is formed or gathered has 16 MB, or a thousand rows if that is more.
_TILE_NUMBERS, _LEAST_TILE_ROWS = 1 << 22, 1024

# Gives a row for each row of attributes.
Form = Callable[[Tensor], Tensor]


def _allocate(like: Tensor, count: int) -> Tensor:
    # One made in inference mode could not be written to later.
    with torch.inference_mode(False):
        return like.new_empty(count + count // 8 + 16, *like.shape[1:])


class Growing:
    """Rows with room to spare after them, so that a longer version seldom copies them.

    The room goes to the first version that asks for it. Any other gets a copy.
    """

    def __init__(self, store: Tensor, count: int) -> None:
        self.rows, self._room = store[:count], {"store": store}

    @staticmethod
    def of(rows: Tensor) -> "Growing":
        return _filled(_allocate(rows, len(rows)), 0, [rows])

    def extended(self, parts: Iterable[Tensor], count: int) -> "Growing":
        """`parts` hold `count` rows in all."""
        start = self.rows.shape[0]
        store = self._room.pop("store", None)  # one step, so that two threads cannot both get it
        if store is None or start + count > store.shape[0]:
            store = _allocate(self.rows, start + count)
            store[:start] = self.rows
        return _filled(store, start, parts)


def _filled(store: Tensor, start: int, parts: Iterable[Tensor]) -> Growing:
    for part in parts:
        store[start : start + part.shape[0]] = part
        start += part.shape[0]
    return Growing(store, start)


def _formed(form: Form, attributes: Tensor) -> Iterable[Tensor]:
    for start in range(0, attributes.shape[0], _LEAST_TILE_ROWS):
        yield form(attributes[start : start + _LEAST_TILE_ROWS])


class Table(NamedTuple):
    """A row for each class. The rows are kept if they fit a budget, or else formed when read."""

    kept: Growing | None
    most_rows: float
    tile_rows: int

    @classmethod
    def of(cls, form: Form, attributes: Tensor, budget: float) -> "Table":
        like = form(attributes[:1])
        most_rows, kept = budget / max(1, like.shape[1] * like.element_size()), None
        if len(attributes) <= most_rows:
            kept = _filled(_allocate(like, len(attributes)), 0, _formed(form, attributes))
        return cls(kept, most_rows, max(_LEAST_TILE_ROWS, _TILE_NUMBERS // max(1, like.shape[1])))

    @classmethod
    def holding(cls, rows: Tensor) -> "Table":
        """Keeps a copy of them, whatever their size."""
        return cls(Growing.of(rows), inf, _LEAST_TILE_ROWS)

    @property
    def rows(self) -> Tensor | None:
        return None if self.kept is None else self.kept.rows

    def extended(self, form: Form, attributes: Tensor) -> "Table":
        kept, count = self.kept, attributes.shape[0]
        if kept is None or kept.rows.shape[0] + count > self.most_rows:
            return self._replace(kept=None)
        return self._replace(kept=kept.extended(_formed(form, attributes), count))
