"""Tries a GPU back end out: on a tiny problem for its answers, and on a real one for its speed."""

from collections.abc import Callable
from math import inf
from time import perf_counter

import torch
from torch import Tensor

from pyzsl._problem import Problem, Work, operand_of
from pyzsl._runtime.device import allows_tf32
from pyzsl.ops import _calls, _torch
from pyzsl.ops._calls import Backend

_SCALE = 0.25
# (B, C, H, D, M): ragged tiles, more pairs than one holds, and more hidden units than a pipeline.
# Only for widths that are multiples of 16, as most are, does Triton pipeline its loads.
_TINY = 5, 150, 272, 48, 33
_SEED = 1
# Rounding may put an output that is this near zero on either side of a ReLU.
_KINK = 1e-4
# A timed call is cut to this many operations, some milliseconds on a large GPU.
_MOST_FLOPS = 2e12


def _exercise(op: str, backend: Backend, work: Work, k: int) -> list[Tensor]:
    """The results of an operator, whose other arguments are made up. A loss is differentiated."""
    if not isinstance(work, Problem):
        seen = torch.arange(work.shape[1], device=work.device) % 3 == 0
        logits, classes, normalizer = _calls.rank_logits(backend, work, seen, k, True)
        return [logits, classes, normalizer.sum(0)]
    device, needs = work.x.device, [True] * 5
    if op == "distance":
        return [_calls.distance(backend, work)]
    if op == "distance_backward":
        return _calls.distance_backward(backend, work, work.new_result(*work.shape).fill_(1), needs)
    if op == "rank_counterfactuals":
        seen = torch.arange(len(work.class_hidden), device=device) % 3 == 0
        logits, classes, normalizer = _calls.rank_counterfactuals(
            backend, work, seen, k, _SCALE, True
        )
        return [logits, classes, normalizer.sum(0)]
    target = torch.zeros(len(work.x), dtype=torch.int64, device=device)
    if work.candidates is not None:
        target = work.candidates.amax(1).clamp(min=0)
    losses, normalizer = _calls.loss(backend, work, target, _SCALE)
    ones = torch.ones_like(losses)
    return [losses, *_calls.loss_backward(backend, work, target, _SCALE, normalizer, ones, needs)]


def _tiny(work: Work) -> tuple[Work, Work]:
    """A small piece of work of the same kind, and its float64 copy on the CPU."""
    b, c, h, d, m = _TINY
    like, random = operand_of(work), torch.Generator("cpu").manual_seed(_SEED)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")

    if not isinstance(work, Problem):
        logits = normal(b, c).to(like.dtype)
        return logits.to(like.device), logits.double()
    x, samples, classes = normal(b, d), normal(b, h), normal(c, h)
    weight, bias = (normal(d, h) / h**0.5).to(like.dtype), normal(d)
    listed = None if work.candidates is None else normal(b, c).argsort()[:, :m].sort().values

    def copy(move: Callable[[Tensor], Tensor]) -> Problem:
        five = move(x), move(samples), move(classes), move(weight), move(bias)
        return Problem(*five, None if listed is None else move(listed), None, *work[7:])

    exact = copy(lambda t: t.double() if t.is_floating_point() else t)
    if work.activation == "relu":
        # Where x is zero, every metric's gradient is continuous across the kink.
        before = _torch.generate(exact._replace(activation="identity"))
        near = (before.abs() < _KINK).any(1)
        x[near] = exact.x[near] = 0
    return copy(lambda t: t.to(like.device)), exact


def mismatch(op: str, backend: Backend, work: Work) -> str | None:
    """How the back end departs from plain PyTorch on a tiny problem like this one, if it does."""
    tiny, exact = _tiny(work)
    if isinstance(exact, Problem):
        logits = -_SCALE * _calls.distance(_torch, exact._replace(candidates=None))
    else:
        logits = exact
    # TF32 is as coarse as half precision, and a backward pass may round more than once.
    precise = operand_of(work).dtype == torch.float32 and not allows_tf32()
    tolerance = 1e-3 if precise else 0.1 if op in ("loss", "distance_backward") else 0.01
    # In a linear generator's dot products, what all classes share drops out of the softmax. Its
    # gradient is then zero, and only the rounding of terms near 1 is left.
    cancels = op == "loss" and isinstance(work, Problem) and work.metric == "dot"
    least_size = 1 if cancels else 1e-6
    results = zip(_exercise(op, backend, tiny, 4), _exercise(op, _torch, exact, 4), strict=True)
    for number, (got, expected) in enumerate(results):
        got = got.cpu()
        if got.dtype == torch.int64:
            # By their logits, since near ties may come in either order.
            padded = torch.nn.functional.pad(logits, (1, 1), value=inf).expand(2, -1, -1)
            places = (classes.clamp(-1, logits.shape[1]) + 1 for classes in (got, expected))
            got, expected = (padded.gather(2, place) for place in places)
        error = float((got - expected).norm() / expected.norm().clamp(min=least_size))
        if not error <= tolerance:
            return (
                f"result {number} of {op} differs from plain PyTorch's by {error:.2g} of its size"
            )
    return None


def seconds(op: str, backend: Backend, work: Work, k: int) -> float:
    """The time of a call, once it is compiled and tuned. Infinite if memory runs out."""
    if isinstance(work, Problem):
        slots = max(256, int(_MOST_FLOPS / (2 * len(work.x) * work.weight.numel())))
        if work.candidates is None:
            work = work._replace(class_hidden=work.class_hidden[:slots])
        else:
            work = work._replace(candidates=work.candidates[:, :slots])
    device = operand_of(work).device
    times = []
    try:
        for _ in range(4):
            torch.get_device_module(device).synchronize(device)
            start = perf_counter()
            _exercise(op, backend, work, k)
            torch.get_device_module(device).synchronize(device)
            times.append(perf_counter() - start)
    except torch.OutOfMemoryError:
        return inf
    return min(times[1:])
