"""A learned class encoder, which reads a sequence of parts as the map that an image would give.

Each part has a vector, and a place that follows from the sequence. The vector is spread over the
map's cells around that place. So a part that was learnt in one place is known in all the others.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import sqrt
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, normalize

from pyzsl._io.parts import OPERANDS, Parts

Box = tuple[float, float, float, float]  # left, top, width and height, from 0 to 1

_WHOLE = (0.0, 0.0, 1.0, 1.0)
# Where each enclosing operator puts its second part.
_INSIDE: dict[str, Box] = {
    "⿴": (0.25, 0.25, 0.5, 0.5),
    "⿵": (0.25, 0.3, 0.5, 0.7),
    "⿶": (0.25, 0.0, 0.5, 0.7),
    "⿷": (0.3, 0.25, 0.7, 0.5),
    "⿸": (0.3, 0.3, 0.7, 0.7),
    "⿹": (0.0, 0.3, 0.7, 0.7),
    "⿺": (0.3, 0.0, 0.7, 0.7),
    "⿼": (0.0, 0.25, 0.7, 0.5),
    "⿽": (0.0, 0.0, 0.7, 0.7),
}
_PADDING, _UNKNOWN = 0, 1
# A group of parts gets a vector of its own if so many seen classes have it.
_LEAST_USES = 4
# In training this share of the parts is hidden, which teaches the vector of an unknown one.
_HIDDEN = 0.05
# Places are rounded to this share of a side, so that they recur.
_STEP = 1 / 16


class _Tree(NamedTuple):
    symbols: tuple[str, ...]  # all that it is made of, with its operator first
    children: tuple["_Tree", ...]
    leaves: int


def _trees(sequence: Sequence[str]) -> list[_Tree]:
    """An operator that lacks its parts is a symbol like any other."""
    stack: list[_Tree] = []
    for symbol in reversed(sequence):
        count = OPERANDS.get(symbol, 0)
        children = tuple(stack.pop() for _ in range(count if count <= len(stack) else 0))
        symbols = (symbol, *(own for child in children for own in child.symbols))
        stack.append(_Tree(symbols, children, sum(child.leaves for child in children) or 1))
    return stack[::-1]


def _placed(trees: Sequence[_Tree], layout: str, box: Box) -> Iterator[tuple[_Tree, Box, int]]:
    """Every part and group, with its box and its rank among its siblings."""
    sizes = [sqrt(tree.leaves) for tree in trees]
    shares = [size / sum(sizes) for size in sizes]
    for rank, (tree, share, end) in enumerate(zip(trees, shares, accumulate(shares), strict=True)):
        x, y, width, height = _INSIDE.get(layout, _WHOLE) if rank else _WHOLE
        if layout in "⿰⿲":
            x, width = end - share, share
        elif layout in "⿱⿳":
            y, height = end - share, share
        own = (box[0] + x * box[2], box[1] + y * box[3], width * box[2], height * box[3])
        yield tree, own, rank
        yield from _placed(tree.children, tree.symbols[0], own)


def _nodes(sequence: Sequence[str]) -> Iterator[tuple[_Tree, Box, int]]:
    """Parts that no operator lays out start in a row, as letters do."""
    return _placed(_trees(sequence), "⿰", _WHOLE)


def vocabulary_of(seen: Parts) -> list[tuple[str, ...]]:
    """The seen classes' symbols, and their common groups."""
    uses = Counter(own for parts in seen for own in {node[0].symbols for node in _nodes(parts)})
    symbols = {(symbol,) for parts in seen for symbol in parts}
    return sorted(symbols | {own for own, count in uses.items() if count >= _LEAST_USES})


class Layout(NamedTuple):
    """Sequences as the encoder reads them. N is the most parts and groups in any."""

    entries: Tensor  # [C, N], of the vocabulary
    places: Tensor  # [C, N], rows of `boxes`
    boxes: Tensor  # [P, 5]: a box and a rank

    def rows(self, rows: Tensor | slice) -> "Layout":
        longest = int((self.entries[rows] != _PADDING).sum(1).max())
        return Layout(self.entries[rows, :longest], self.places[rows, :longest], self.boxes)


class PartEncoder(nn.Module):
    def __init__(
        self, vocabulary: Sequence[Sequence[str]], grid: Sequence[int], depth: int
    ) -> None:
        super().__init__()
        self.grid, cells = tuple(grid), grid[0] * grid[1]
        self._entries = {tuple(own): number for number, own in enumerate(vocabulary, _UNKNOWN + 1)}
        self.vectors = nn.Parameter(0.1 * torch.randn(len(vocabulary) + 2, depth))
        # From a place, a correction to the cells that it covers, and a gain for each channel.
        self.place = nn.Sequential(
            nn.Linear(12 + cells, 64), nn.GELU(), nn.Linear(64, cells + depth)
        )
        with torch.no_grad():
            self.place[2].get_parameter("weight").mul_(0.1)

    def entry(self, symbols: tuple[str, ...]) -> int:
        """A group without a vector of its own goes by its operator's."""
        return self._entries.get(symbols) or self._entries.get(symbols[:1], _UNKNOWN)

    def vectors_for(self, vocabulary: Sequence[Sequence[str]]) -> Tensor:
        """With which an encoder of that vocabulary would give what this one does."""
        return self.vectors[[_PADDING, _UNKNOWN, *(self.entry(tuple(own)) for own in vocabulary)]]

    def unknown(self, sequences: Parts) -> list[str]:
        """Commonest first."""
        uses = Counter(symbol for parts in sequences for symbol in parts)
        return [symbol for symbol, _ in uses.most_common() if (symbol,) not in self._entries]

    def names(self, sequence: Sequence[str]) -> list[str]:
        """Of its parts and groups, in the order of `layout`."""
        found = (tree.symbols for tree, _, _ in _nodes(sequence))
        return ["".join(own) if own in self._entries else own[0] for own in found]

    def layout(self, sequences: Parts) -> Layout:
        places: dict[tuple[float, ...], int] = {}
        rows = [
            [
                (
                    self.entry(tree.symbols),
                    places.setdefault(
                        (*(round(s / _STEP) * _STEP for s in box), rank), len(places)
                    ),
                )
                for tree, box, rank in _nodes(sequence)
            ]
            for sequence in sequences
        ]
        longest = max(map(len, rows))
        padded = torch.tensor([row + [(_PADDING, 0)] * (longest - len(row)) for row in rows])
        return Layout(padded[..., 0], padded[..., 1], torch.tensor([*places], dtype=torch.float32))

    def _cover(self, boxes: Tensor) -> Tensor:
        """[P, cells]: a Gaussian with each box's centre and spread."""
        left, top, width, height = boxes.T[:4, :, None]
        ys, xs = ((torch.arange(n).to(boxes) + 0.5) / n for n in self.grid)
        down = (ys - top - height / 2).square() / (height.square() / 12 + 0.16 / len(ys) ** 2)
        across = (xs - left - width / 2).square() / (width.square() / 12 + 0.16 / len(xs) ** 2)
        cover = normalize((-(down[:, :, None] + across[:, None]) / 2).exp().flatten(1))
        return cover.mul((width * height).clamp(min=_STEP**2) ** 0.15)

    def factors(self, layout: Layout) -> tuple[Tensor, Tensor]:
        """[C, N, cells] and [C, N, depth]. A part adds their outer product to its class's map."""
        entries = layout.entries
        if self.training:
            is_hidden = torch.rand(entries.shape, dtype=torch.float32) < _HIDDEN
            entries = entries.masked_fill(is_hidden & (entries != _PADDING), _UNKNOWN)
        entries, places, boxes = (own.to(self.vectors.device) for own in (entries, *layout[1:]))
        cover, angles = (
            self._cover(boxes),
            boxes[:, 4:] * torch.tensor([2.0, 0.9, 0.3, 0.05]).to(boxes),
        )
        read = torch.cat([4 * boxes[:, :4] - 2, 2 * cover, angles.sin(), angles.cos()], dim=1)
        shift, gain = self.place(read).float().tensor_split([cover.shape[1]], dim=1)
        vectors = torch.cat([torch.zeros_like(self.vectors[:1]), self.vectors[1:]])
        return (
            embedding(places, cover + 0.3 * shift),
            embedding(entries, vectors) * embedding(places, 1 + gain),
        )

    def forward(self, layout: Layout) -> Tensor:
        """[C, cells * depth]"""
        cover, vectors = self.factors(layout)
        return (cover.mT @ vectors).flatten(1)
