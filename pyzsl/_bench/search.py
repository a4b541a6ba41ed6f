"""Finds the tile size and weight layout that suit a chunked rival on this machine."""

from collections.abc import Sequence
from math import ceil

from pyzsl._bench.chunked import Build, Chunked
from pyzsl._bench.clock import seconds
from pyzsl._bench.inputs import Operands

# Numbers in a tile's hidden layer and output: from a core's own cache to past the shared one.
_CPU_TILE_NUMBERS = [1 << power for power in range(17, 25)]
# From a GPU's L2 cache to where launches cost nothing.
_GPU_TILE_NUMBERS = [1 << power for power in range(23, 30)]
# Fewer rows leave a product waiting on the weight.
_FEWEST_ROWS = 128
_CPU_TRIAL_NUMBERS, _GPU_TRIAL_NUMBERS = 1 << 21, 1 << 29
_FINALISTS = 3


def _seconds_a_pair(trial: Chunked, repeats: int) -> float:
    trial()
    pairs = len(trial.operands.x) * len(trial.operands.class_hidden)
    return min(seconds(trial) for _ in range(repeats)) / pairs


def fastest(build: Build, operands: Operands, layouts: Sequence[str]) -> Chunked:
    """Times every setting on a part of the problem, then the best few again."""
    per_row, on_cpu = sum(operands.weight.shape), operands.x.is_cpu
    trial_numbers = _CPU_TRIAL_NUMBERS if on_cpu else _GPU_TRIAL_NUMBERS
    # Keyed by the tile, because on a small problem many sizes come to the same one.
    tilings = {}
    for numbers in _CPU_TILE_NUMBERS if on_cpu else _GPU_TILE_NUMBERS:
        rows = max(_FEWEST_ROWS, numbers >> (per_row - 1).bit_length())
        rival = build(operands, rows, layouts[0])
        tilings[rival.height, rival.width] = rows

    def cost(setting: tuple[tuple[int, int], str], repeats: int) -> float:
        (height, width), layout = setting
        # Several tiles where they are small, or the fixed cost of a call would decide.
        tiles = ceil(trial_numbers / (height * width * per_row))
        across = min(tiles, ceil(len(operands.class_hidden) / width))
        part = operands.part(slice(height * ceil(tiles / across)), slice(width * across))
        return _seconds_a_pair(build(part, tilings[height, width], layout), repeats)

    settings = [(tiling, layout) for tiling in tilings for layout in layouts]
    for repeats, keep in ((1, _FINALISTS), (3, 1)):
        if len(settings) > keep:
            settings = sorted(settings, key=lambda setting: cost(setting, repeats))[:keep]
    tiling, layout = settings[0]
    return build(operands, tilings[tiling], layout)
