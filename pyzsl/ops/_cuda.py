"""The "cuda" back end: cuts a call into waves that bound its scratch memory, and launches them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyzsl._problem import Problem, Ranking
from pyzsl._runtime.device import allows_tf32
from pyzsl.ops import _backends, _calls, _torch
from pyzsl.ops._calls import Backend
from pyzsl.ops._cpu import _prepared, _rows
from pyzsl.ops._native import native
from pyzsl.ops._tiles import part, tiles

_kernels: Any = getattr(native, "cuda", None)

# A wave's partial distances, one for each pair and tile of outputs: 8 MiB, and 16,384 blocks.
_WAVE_PARTS = 1 << 21
# Logits of `topk_gate` that one launch ranks.
_WAVE_LOGITS = 1 << 28

_Place = tuple[int, int]  # a device's index, and the address of a stream


@cache
def _device_obstacle(index: int) -> str | None:
    with torch.cuda.device(index):
        return _kernels.obstacle(index) or None


def obstacle(tensor: Tensor) -> str | None:
    """Why the kernels cannot run on this tensor, or None if they can."""
    if tensor.dtype == torch.float64:
        return "it does not take float64"
    if _kernels is None:
        return "pyzsl was built without CUDA, which needs nvcc 11.8 or later"
    return _placement_obstacle(tensor)


def _placement_obstacle(tensor: Tensor) -> str | None:
    if not tensor.is_cuda:
        return f"the tensors are on {tensor.device}"
    if torch.version.hip:
        return "it needs an NVIDIA GPU"
    return _device_obstacle(tensor.get_device())


@contextmanager
def _place_of(tensor: Tensor) -> Iterator[_Place]:
    with torch.cuda.device(tensor.device):
        yield tensor.get_device(), torch.cuda.current_stream().cuda_stream


def _padded(matrix: Tensor, rows: int) -> Tensor:
    """With aligned rows of whole stages, and zeros wherever it had to grow."""
    more_rows, more_columns = rows - len(matrix), -matrix.shape[1] % _kernels.DEPTH
    if more_rows or more_columns:
        return pad(matrix, (0, more_columns, 0, more_rows)).contiguous()
    if matrix.data_ptr() % 16 or matrix.stride(0) % _kernels.DEPTH:
        return matrix.clone(memory_format=torch.contiguous_format)
    return matrix


class _Wave(NamedTuple):
    """Some slots of some samples. A sample meets its slots in rising order."""

    rows: slice
    first_slot: int
    values: Tensor  # distances or logits
    candidates: Tensor | None


def _distances(problem: Problem, place: _Place, out: Tensor | None = None) -> Iterator[_Wave]:
    """Computes each wave's distances, into `out` or else into scratch memory."""
    problem, (samples, slots) = _prepared(problem), problem.shape
    if problem.hidden_activation == "identity":
        problem = problem._replace(hidden_activation="leaky_relu", negative_slope=1.0)
    width = _kernels.tile_width(problem.weight, samples * slots, place[0])
    count = max(1, -(-len(problem.weight) // width))
    problem = problem._replace(
        sample_hidden=_padded(problem.sample_hidden, samples),
        weight=_padded(problem.weight, count * width),
    )
    for rows, columns in tiles(problem.shape, _WAVE_PARTS // count):
        wave = part(problem, rows, columns)
        values = wave.new_result(*wave.shape) if out is None else out[rows, columns]
        parts = wave.new_result(count * len(values) if count > 1 else 0, values.shape[1])
        _kernels.distance(wave, width, allows_tf32(), parts, values, place)
        del parts  # before the next wave's are allocated
        yield _Wave(rows, columns.start, values, wave.candidates)


def _new_lanes(values: Tensor, k: int, place: _Place) -> tuple[Tensor, Tensor, Tensor]:
    """The running reductions of these samples: `Lanes` in csrc/cuda/ops.h."""
    samples, count = len(values), _kernels.lane_count(*values.shape, k, place[0])
    return (
        values.new_empty((samples, 2 * count), dtype=torch.float64),
        values.new_empty((2 * samples, count * k), dtype=torch.float32),
        values.new_empty((2 * samples, count * k), dtype=torch.int64),
    )


def _reduce(
    waves: Iterable[_Wave],
    factor: float,
    out: Ranking,
    place: _Place,
    *,
    seen: Tensor | None = None,
    target: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Ranks `factor * values`. `target` is each sample's class, and room for that one's logit."""
    lanes = None
    for rows, group in groupby(waves, lambda wave: wave.rows):
        own_target = (None, None) if target is None else (target[0][rows], target[1][rows])
        for _, first, values, candidates in group:
            if first == 0:
                lanes = _new_lanes(values, out.logits.shape[2], place)
            _kernels.scan(values, factor, candidates, first, seen, *own_target, lanes, place)
        normalizer = out.normalizer[:, rows] if len(out.normalizer) else None
        lists = out.logits[:, rows].unbind(), out.classes[:, rows].unbind()
        _kernels.merge(lanes, *lists, normalizer, place)
    if lanes is None:  # there was no slot
        out.logits.fill_(-inf)
        out.classes.fill_(-1)
        out.normalizer.fill_(-inf)


def distance(problem: Problem, out: Tensor) -> None:
    with _place_of(out) as place:
        for _ in _distances(problem, place, out):
            pass


def loss(problem: Problem, target: Tensor, scale: float, out: Tensor, normalizer: Tensor) -> None:
    no_lists = Ranking.empty(out, 0, False)._replace(normalizer=normalizer)
    with _place_of(out) as place:
        _reduce(_distances(problem, place), -scale, no_lists, place, target=(_rows(target), out))
    torch.sub(normalizer[0], out, out=out).add_(normalizer[1])


def rank_counterfactuals(problem: Problem, seen: Tensor, scale: float, out: Ranking) -> None:
    with _place_of(seen) as place:
        _reduce(_distances(problem, place), -scale, out, place, seen=_rows(seen))


def rank_logits(logits: Tensor, seen: Tensor, out: Ranking) -> None:
    waves = (
        _Wave(rows, slots.start, _rows(logits[rows, slots]), None)
        for rows, slots in tiles(logits.shape, _WAVE_LOGITS)
    )
    with _place_of(seen) as place:
        _reduce(waves, 1.0, out, place, seen=_rows(seen))


def _differentiator(problem: Problem, op: str) -> Backend:
    """The back end that runs a backward pass."""
    try:
        return _backends.choose("triton", problem, op)
    except RuntimeError:  # it cannot run here, or it failed its check
        return _torch


def distance_backward(problem: Problem, grad: Tensor, out: Sequence[Tensor | None]) -> None:
    _differentiator(problem, "distance_backward").distance_backward(problem, grad, out)


def loss_backward(
    problem: Problem,
    target: Tensor,
    scale: float,
    normalizer: Tensor,
    grad: Tensor,
    out: Sequence[Tensor | None],
) -> None:
    backend = _differentiator(problem, "loss_backward")
    # Its logits round differently from ours, and exp(logit - peak) would magnify the difference by
    # the scale. So it gets a normaliser of its own.
    normalizer = _calls.loss(backend, problem, target, scale)[1]
    backend.loss_backward(problem, target, scale, normalizer, grad, out)
