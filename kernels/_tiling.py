"""How much of a wave one program takes."""

from typing import Any, NamedTuple

from triton import next_power_of_2

from ._interpreter import INTERPRETED
from ._launch import ceil_div


class Tile(NamedTuple):
    """Samples by slots, and in a matrix product the hidden units and outputs taken at once."""

    samples: int
    slots: int
    hidden: int = 1
    outputs: int = 1
    warps: int = 4

    def counts(self, shape: tuple[int, int]) -> tuple[int, int]:
        """The tiles along the samples, and along the slots."""
        return ceil_div(shape[0], self.samples), ceil_div(shape[1], self.slots)

    def count(self, shape: tuple[int, int]) -> int:
        sample_tiles, slot_tiles = self.counts(shape)
        return sample_tiles * slot_tiles

    def flat(self) -> "Tile":
        """As many pairs, all of one sample."""
        return self._replace(samples=1, slots=self.samples * self.slots)

    def arguments(self) -> dict[str, Any]:
        return {
            "BLOCK_SAMPLES": self.samples,
            "BLOCK_SLOTS": self.slots,
            "num_warps": self.warps,
        }


def groups_samples(shape: tuple[int, int]) -> bool:
    """Whether tiles should span several samples.

    Eight samples by 16 classes load 24 hidden terms where one by 128 loads 129, which is worth
    some padding.
    """
    tile = Tile(8, 16)
    return tile.count(shape) <= 1.2 * tile.flat().count(shape)


def _fitted(shape: tuple[int, int], hidden: int, outputs: int) -> Tile:
    """The interpreter's time goes by programs, so it takes tiles as large as the problem."""

    def side(size: int, most: int) -> int:
        return min(int(next_power_of_2(max(1, size))), most)

    hidden, outputs = side(hidden, 512), side(outputs, 512)
    pairs = (1 << 18) // max(hidden, outputs)
    slots = side(shape[1], min(pairs, 1 << 13))  # NumPy adds along this axis one by one
    return Tile(side(shape[0], pairs // slots), slots, hidden, outputs)


def arranged(tile: Tile, shape: tuple[int, int], hidden: int, outputs: int) -> Tile:
    """A tile of the generator, laid out for a problem's samples and slots."""
    if INTERPRETED:
        return _fitted(shape, hidden, outputs)
    return tile if groups_samples(shape) else tile.flat()


def row_tile(shape: tuple[int, int]) -> Tile:
    """A tile of logits. A long row gets a warp to itself, whose reductions need no barrier."""
    if INTERPRETED:
        return _fitted(shape, 1, 1)
    return Tile(1, 512, warps=1) if shape[1] > 64 else Tile(16, 64)
