"""A gate's classes, and the tables that follow from their attributes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# A tile that is formed or gathered has 16 MB, or a thousand rows if that is more.
_TILE_NUMBERS, _LEAST_TILE_ROWS = 1 << 22, 1024


class Growing:
    """Rows with room to spare after them, so that appending seldom copies the earlier ones."""

    def __init__(self, like: Tensor, capacity: int) -> None:
        self._store = self._allocate(like, capacity)
        self.rows = self._store[:0]

    @classmethod
    def of(cls, rows: Tensor) -> "Growing":
        growing = cls(rows, len(rows))
        growing.append(rows)
        return growing

    @staticmethod
    def _allocate(like: Tensor, count: int) -> Tensor:
        # One made in inference mode could not be written to later.
        with torch.inference_mode(False):
            return like.new_empty(count + count // 8 + 16, *like.shape[1:])

    def append(self, rows: Tensor) -> None:
        start, end = len(self.rows), len(self.rows) + len(rows)
        if end > len(self._store):
            self._store = self._allocate(self._store, end)
            self._store[:start] = self.rows
        self._store[start:end] = rows
        self.rows = self._store[:end]


class Table:
    """A row for each class. The rows are kept if they fit the budget, or else formed when read.

    `form` should not be a method of the table's owner: the cycle would delay freeing the rows.
    """

    def __init__(self, form: Callable[[Tensor], Tensor], attributes: Tensor, budget: float) -> None:
        self.form, self._budget = form, budget
        like = form(attributes[:1])
        self._row_bytes = like.shape[1] * like.element_size()
        self.tile_rows = max(_LEAST_TILE_ROWS, _TILE_NUMBERS // max(1, like.shape[1]))
        fits = len(attributes) * self._row_bytes <= budget
        self._kept = Growing(like, len(attributes)) if fits else None
        self.append(attributes)

    @property
    def rows(self) -> Tensor | None:
        return None if self._kept is None else self._kept.rows

    def append(self, attributes: Tensor) -> None:
        if self._kept is None:
            return
        if (len(self._kept.rows) + len(attributes)) * self._row_bytes > self._budget:
            self._kept = None
            return
        for start in range(0, len(attributes), _LEAST_TILE_ROWS):
            self._kept.append(self.form(attributes[start : start + _LEAST_TILE_ROWS]))


class Tile(NamedTuple):
    classes: Tensor | None  # rising; None for every class
    rows: Tensor
    seen: Tensor


class Catalogue:
    """A removed class stays in its place, so that the others keep their indices."""

    def __init__(self, attributes: Tensor, seen: Tensor, present: Tensor) -> None:
        self._columns = [Growing.of(column) for column in (attributes, seen, present)]
        self.attributes, self.seen, self.present = (column.rows for column in self._columns)
        # How many present classes are seen and unseen. Kept on the host, which then never waits.
        self.sides = [0, len(seen)] if seen.is_meta else self._count(slice(None))

    def __len__(self) -> int:
        return self.seen.shape[0]

    @property
    def whole(self) -> bool:
        return sum(self.sides) == len(self)

    def _count(self, classes: Tensor | slice) -> list[int]:
        seen, present = self.seen[classes], self.present[classes]
        return [int((present & seen).sum()), int((present & ~seen).sum())]

    def _recount(self, before: list[int], classes: Tensor | slice) -> None:
        changes = zip(self.sides, before, self._count(classes), strict=True)
        self.sides = [count - old + new for count, old, new in changes]

    def add(self, attributes: Tensor, seen: Tensor) -> None:
        start = len(self)
        for column, rows in zip(
            self._columns, (attributes, seen, torch.ones_like(seen)), strict=True
        ):
            column.append(rows)
        self.attributes, self.seen, self.present = (column.rows for column in self._columns)
        self._recount([0, 0], slice(start, None))

    def assign(self, column: Tensor, classes: Tensor, values: Tensor | bool) -> None:
        """Changes `seen` or `present`."""
        distinct = classes.unique()
        before = self._count(distinct)
        column[classes] = values
        self._recount(before, distinct)

    def sample(self, count: int, among: int) -> Tensor:
        """The attributes of up to `count` of the first classes. They are the same at every call."""
        # Random, since a catalogue's order may have a period that a stride would match.
        random = torch.Generator("cpu").manual_seed(0)
        if among <= count:
            return self.attributes[:among]
        rows = torch.randint(among, (count,), generator=random, device="cpu")
        return self.attributes[rows.to(self.attributes.device)]

    def tiles(self, table: Table, most: int | None = None) -> Iterator[Tile]:
        """The present classes' rows, in rising order. There is at least one tile."""
        rows = table.rows
        if rows is not None and self.whole and (most is None or len(self) <= most):
            yield Tile(None, rows, self.seen)
            return
        live = self.present.nonzero_static(size=sum(self.sides))[:, 0]
        for classes in live.split(min(table.tile_rows, most or table.tile_rows)):
            part = table.form(self.attributes[classes]) if rows is None else rows[classes]
            yield Tile(classes, part, self.seen[classes])
