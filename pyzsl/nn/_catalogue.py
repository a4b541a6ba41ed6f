"""A gate's classes. A change gives a new catalogue, which shares what it can with the old one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._problem import Ranking
from pyzsl.nn._duplicates import Register, Twins, fingerprints
from pyzsl.nn._recording import is_exported
from pyzsl.nn._tables import Form, Growing, Table


class Tile(NamedTuple):
    classes: Tensor | None  # rising; None for every class
    rows: Tensor
    seen: Tensor
    prior: Tensor | None = None


def _sides(seen: Tensor) -> tuple[int, int]:
    count = 0 if seen.is_meta else int(seen.count_nonzero())
    return count, seen.shape[0] - count


def _some(count: int, among: int, device: torch.device) -> Tensor:
    """Up to `count` of the first `among` places. They are the same at every call."""
    if among <= count:
        return torch.arange(among, device=device)
    # Random, since a catalogue's order may have a period that a stride would match.
    random = torch.Generator("cpu").manual_seed(0)
    return torch.randint(among, (count,), generator=random, device="cpu").to(device)


@dataclass(frozen=True, eq=False)
class Catalogue:
    """A removed class stays in its place, so that the others keep their indices."""

    _attributes: Growing
    _prints: Growing
    seen: Tensor
    present: Tensor  # false for a class that has been removed
    prior: Tensor | None  # added to each class's logit; None if all are zero
    # How many present classes are seen and unseen. Kept on the host, which then never waits.
    sides: tuple[int, int]
    _register: Register
    _twins: Twins | None
    _unread: tuple[int, ...]  # the columns of the attributes that the generator ignores

    @classmethod
    def of(
        cls,
        attributes: Tensor,
        seen: Tensor,
        present: Tensor,
        prior: Tensor | None = None,
        unread: tuple[int, ...] = (),
    ) -> "Catalogue":
        """Copies its arguments."""
        prints = fingerprints(attributes, unread, prior)
        seen, present = seen.clone(), present.clone()
        return cls(
            Growing.of(attributes),
            Growing.of(torch.as_tensor(prints, device=seen.device)),
            seen,
            present,
            None if prior is None else prior.clone(),
            _sides(seen if seen.is_meta else seen[present]),
            Register().extended(prints, 0),
            None,
            unread,
        ).with_twins()

    def ignoring(self, columns: tuple[int, ...]) -> "Catalogue":
        """With classes that differ in these columns alone counted as duplicates."""
        if columns == self._unread:
            return self
        return Catalogue.of(self.attributes, self.seen, self.present, self.prior, columns)

    @property
    def attributes(self) -> Tensor:
        return self._attributes.rows

    @property
    def prints(self) -> Tensor:
        """Equal for classes whose attributes are equal to the generator."""
        return self._prints.rows

    def __len__(self) -> int:
        return self.seen.shape[0]

    @property
    def whole(self) -> bool:
        return sum(self.sides) == len(self)

    @property
    def has_twins(self) -> bool:
        return self._twins is not None

    def with_twins(self) -> "Catalogue":
        return replace(self, _twins=Twins.of(self._register, self.prints, self.seen, self.present))

    def with_prior(self, prior: Tensor | None) -> "Catalogue":
        prints = fingerprints(self.attributes, self._unread, prior)
        return replace(
            self,
            prior=None if prior is None else prior.clone(),
            _prints=Growing.of(torch.as_tensor(prints, device=self.seen.device)),
            _register=Register().extended(prints, 0),
        ).with_twins()

    def extended(self, attributes: Tensor, seen: Tensor, prior: Tensor | None) -> "Catalogue":
        prints = fingerprints(attributes, self._unread, prior)
        more_seen, more_unseen = _sides(seen)
        if prior is not None or self.prior is not None:
            parts = (self.prior, len(self)), (prior, len(seen))
            prior = torch.cat([attributes.new_zeros(n) if p is None else p for p, n in parts])
        register = self._register.extended(prints, len(self))
        longer = Catalogue(
            self._attributes.extended([attributes], len(prints)),
            self._prints.extended([torch.from_numpy(prints)], len(prints)),
            torch.cat([self.seen, seen]),
            torch.cat([self.present, torch.ones_like(seen)]),
            prior,
            (self.sides[0] + more_seen, self.sides[1] + more_unseen),
            register,
            self._twins,
            self._unread,
        )
        return longer if register.twins is self._register.twins else longer.with_twins()

    def without(self, classes: Tensor) -> "Catalogue":
        seen, unseen = _sides(self.seen[classes.unique()])
        sides = self.sides[0] - seen, self.sides[1] - unseen
        return self._changed(classes, present=self.present.index_fill(0, classes, 0), sides=sides)

    def among(self, allowed: Tensor) -> "Catalogue":
        """Without the classes that are not `allowed` [C]."""
        present = self.present & allowed
        return replace(self, present=present, sides=_sides(self.seen[present])).with_twins()

    def moved(self, classes: Tensor, flags: Tensor) -> "Catalogue":
        seen, distinct = self.seen.index_put((classes,), flags), classes.unique()
        gain = _sides(seen[distinct])[0] - _sides(self.seen[distinct])[0]
        return self._changed(classes, seen=seen, sides=(self.sides[0] + gain, self.sides[1] - gain))

    def _changed(self, classes: Tensor, **fields: Tensor | tuple[int, int]) -> "Catalogue":
        changed = replace(self, **fields)  # type: ignore[arg-type]
        return changed.with_twins() if self._twins and self._twins.any_in(classes) else changed

    def settled(self, ranking: Ranking) -> Ranking:
        """The ranking, with the tie rule enforced among classes that have the same attributes."""
        twins = self._twins
        if twins is None:
            return ranking
        readable = self.seen.is_cpu and not is_exported()
        if readable and twins.in_order(ranking):
            return ranking
        return twins.settled(ranking, self.prints)

    def live(self) -> Tensor:
        """The present classes, rising."""
        return self.present.nonzero_static(size=sum(self.sides))[:, 0]

    def sample(self, count: int) -> Tensor:
        """The attributes of up to `count` present classes."""
        rows = _some(count, sum(self.sides), self.seen.device)
        return self.attributes[rows if self.whole else self.live()[rows]]

    def sample_of_first(self, count: int, among: int) -> Tensor:
        """Likewise of the first `among` classes, present or not, so that no change affects it."""
        return self.attributes[_some(count, among, self.seen.device)]

    def tiles(self, table: Table, form: Form, most: int | None = None) -> Iterator[Tile]:
        """The present classes' rows, in rising order. There is at least one tile."""
        rows = table.rows
        if rows is not None and self.whole and (most is None or len(self) <= most):
            yield self.tile(None, rows)
            return
        for classes in self.live().split(min(table.tile_rows, most or table.tile_rows)):
            part = form(self.attributes[classes]) if rows is None else rows[classes]
            yield self.tile(classes, part)

    def tile(self, classes: Tensor | None, rows: Tensor) -> Tile:
        """The `rows` of these classes, or of all, with their sides and priors."""
        if classes is None:
            return Tile(None, rows, self.seen, self.prior)
        prior = None if self.prior is None else self.prior[classes]
        return Tile(classes, rows, self.seen[classes], prior)
