"""The choice among a matrix product's tiles.

Triton's own autotuner would not do: the size of a kernel's output depends on its tile, and the
loss's backward pass must get the tile that its forward pass had.
"""

from collections.abc import Callable, Hashable
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from pyzsl._problem import Problem
from pyzsl._runtime.device import allows_tf32

from ._tiling import Tile, arranged

# Below this many multiplications, launching takes longer than any tile's work.
_LEAST_TUNED = 1 << 28
# The counts of pairs that separate a card mostly idle, one partly filled and a full one.
_BUCKET_EDGES = (1 << 10, 1 << 14)

_chosen: dict[Hashable, Tile] = {}


class Space(NamedTuple):
    """A kernel's tiles for each arithmetic. The first is the default, and fits every card."""

    name: str
    narrow: tuple[Tile, ...]
    tf32: tuple[Tile, ...]
    ieee: tuple[Tile, ...]


def _arithmetic(weight: Tensor) -> str:
    if weight.dtype != torch.float32:
        return "narrow"
    # The older switches write this setting too, whereas reading them can raise once it is set.
    return "tf32" if allows_tf32() else "ieee"


def product_arguments(tile: Tile, weight: Tensor) -> dict[str, Any]:
    outputs, hidden = weight.shape
    return tile.arguments() | {
        "WHOLE_BLOCKS": weight.numel() > 0 and hidden % tile.hidden == outputs % tile.outputs == 0,
        "BLOCK_HIDDEN": tile.hidden,
        "BLOCK_OUTPUTS": tile.outputs,
        "PRECISION": "ieee" if _arithmetic(weight) == "ieee" else "tf32",
    }


def _milliseconds(run: Callable[[Tile], object], tile: Tile) -> float:
    try:
        return float(do_bench(lambda: run(tile), warmup=5, rep=20, return_mode="median"))
    except OutOfResources:  # a card with less shared memory
        return inf


def choose(space: Space, problem: Problem, run: Callable[[Tile], object]) -> Tile:
    """The fastest tile for problems like this one. `run` is timed, so it must change nothing.

    A choice lasts as long as the process, even the default taken while a CUDA graph is captured:
    results then repeat, and a backward pass rounds as its forward pass did.
    """
    weight, (outputs, hidden) = problem.weight, problem.weight.shape
    options = tuple(
        arranged(tile, problem.shape, hidden, outputs)
        for tile in getattr(space, _arithmetic(weight))
    )
    pairs = problem.shape[0] * problem.shape[1]
    if len(set(options)) == 1 or pairs * weight.numel() < _LEAST_TUNED:
        return options[0]
    key = (
        space.name,
        options,
        sum(pairs > edge for edge in _BUCKET_EDGES),
        problem.candidates is None,
        problem.functions,
        weight.device,
        weight.shape,
        *(tensor.dtype for tensor in problem[:4] if isinstance(tensor, Tensor)),
    )
    if key not in _chosen:
        with torch.cuda.device_of(weight):
            if weight.is_cuda and torch.cuda.is_current_stream_capturing():
                options = options[:1]
            else:
                options = tuple(sorted(options, key=lambda tile: _milliseconds(run, tile)))
        _chosen.setdefault(key, options[0])  # of two threads that tuned at once, one wins
    return _chosen[key]
