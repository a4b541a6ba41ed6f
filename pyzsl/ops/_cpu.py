"""The "cpu" back end: hands tensors to the fused kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyzsl._problem import Problem, Ranking
from pyzsl.ops._native import native


def _rows(tensor: Tensor) -> Tensor:
    """The kernels take any row stride, but need adjacent columns."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _prepared(problem: Problem) -> Problem:
    """Widens the inputs that are small. Class terms and weights are read as they are."""
    x, sample_hidden, class_hidden, weight, bias, candidates = problem[:6]
    return Problem(
        _rows(x.float()),
        _rows(sample_hidden.float()),
        _rows(class_hidden),
        _rows(weight),
        problem.new_result(len(weight)).zero_() if bias is None else _rows(bias.float()),
        None if candidates is None else _rows(candidates),
        *problem[6:],
    )


def _buffers(out: Ranking) -> tuple[Tensor, Tensor, Tensor | None]:
    normalizer = out.normalizer if out.normalizer.shape[0] else None
    return out.logits.flatten(0, 1), out.classes.flatten(0, 1), normalizer


def pack_weight(weight: Tensor) -> Tensor:
    """`weight` in the layout of this CPU's kernels, for callers that use it many times."""
    weight = _rows(weight.resolve_neg())  # the dispatcher does this for the operators
    packed = weight.new_empty(native.packed_size(weight), dtype=torch.int32)
    native.pack_weight(weight, packed, torch.get_num_threads())
    return packed


def distance(problem: Problem, out: Tensor) -> None:
    native.distance(_prepared(problem), out, torch.get_num_threads())


def distance_backward(problem: Problem, grad: Tensor, out: Sequence[Tensor | None]) -> None:
    native.distance_backward(_prepared(problem), _rows(grad), out, torch.get_num_threads())


def loss(problem: Problem, target: Tensor, scale: float, out: Tensor, normalizer: Tensor) -> None:
    native.loss(_prepared(problem), _rows(target), scale, out, normalizer, torch.get_num_threads())


def loss_backward(
    problem: Problem,
    target: Tensor,
    scale: float,
    normalizer: Tensor,
    grad: Tensor,
    out: Sequence[Tensor | None],
) -> None:
    problem, threads = _prepared(problem), torch.get_num_threads()
    native.loss_backward(
        problem, _rows(target), scale, _rows(normalizer), _rows(grad), out, threads
    )


def rank_counterfactuals(problem: Problem, seen: Tensor, scale: float, out: Ranking) -> None:
    threads = torch.get_num_threads()
    native.rank_counterfactuals(_prepared(problem), _rows(seen), scale, *_buffers(out), threads)


def rank_logits(logits: Tensor, seen: Tensor, out: Ranking) -> None:
    native.rank_logits(_rows(logits), _rows(seen), *_buffers(out), torch.get_num_threads())
