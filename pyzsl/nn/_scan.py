"""The CPU's search of a table of prototypes. See csrc/cpu/prototypes.h."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._problem import Ranking
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Query
from pyzsl.nn._tables import Growing
from pyzsl.ops._cpu import _buffers
from pyzsl.ops._native import native

# Panels that are packed in one call.
_PANELS = 256


class Scan(NamedTuple):
    instruction_set: str
    metric: str
    centre: Tensor
    budget: float  # in bytes
    # The prototypes in bytes, but for the last few, which fill no panel. Without any, every class
    # is measured.
    panels: Growing | None

    @classmethod
    def of(cls, catalogue: Catalogue, metric: str, centre: Tensor, budget: float) -> "Scan":
        scan = cls(native.instruction_set(), metric, centre, budget, None)
        if len(centre) > native.MOST_ROUNDED_WIDTH:
            return scan
        none = centre.new_empty(0, native.prototype_panel(scan)[1], dtype=torch.int32)
        return scan._replace(panels=Growing(none, 0)).packed(catalogue)

    def extended(self, catalogue: Catalogue, attributes: Tensor) -> "Scan":
        return self.packed(catalogue)

    def packed(self, catalogue: Catalogue) -> "Scan":
        """With the panels that have been filled since."""
        if self.panels is None:
            return self
        (columns, words), packed = native.prototype_panel(self), self.panels.rows
        count = len(catalogue) // columns
        if count == len(packed):
            return self
        if count * words * packed.element_size() > self.budget:
            return self._replace(panels=None)

        def parts() -> Iterator[Tensor]:
            for rows in catalogue.attributes[len(packed) * columns :].split(_PANELS * columns):
                part = packed.new_empty(len(rows) // columns, words)
                native.pack_prototypes(self, rows, part, torch.get_num_threads())
                yield part

        return self._replace(panels=self.panels.extended(parts(), count - len(packed)))

    def rank(self, catalogue: Catalogue, query: Query) -> Ranking:
        out = Ranking.empty(query.x, query.k, query.normalize)
        native.rank_prototypes(
            self,
            None if self.panels is None else self.panels.rows,
            catalogue,
            query.x.contiguous(),
            None if query.candidates is None else query.candidates.contiguous(),
            query.scale,
            *_buffers(out),
            torch.get_num_threads(),
        )
        return out
