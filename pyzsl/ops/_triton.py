"""The "triton" back end: hands the kernels one wave of pairs at a time, to bound their scratch."""

from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyzsl._problem import Problem, Ranking
from pyzsl.ops import _torch
from pyzsl.ops._cpu import _rows
from pyzsl.ops._tiles import part, tiles
from pyzsl.ops._torch_reduce import rank

_import_error = None
try:
    if TYPE_CHECKING:  # which knows the package by the name of its folder
        from kernels import _all as kernels
    else:
        from pyzsl.kernels import _all as kernels
except ImportError as error:
    _import_error = str(error) if find_spec("triton") else "Triton is not installed"

_FORWARD_BYTES = 16 << 20
_BACKWARD_BYTES = 128 << 20
_LOGITS_AT_ONCE = 1 << 26
# Triton compiles a kernel for its pointers' alignment. Waves that start at multiples of this are
# all aligned alike, so the two passes of the loss run the same machine code.
_STEP = 16


def obstacle(tensor: Tensor) -> str | None:
    """Why the kernels cannot run on this tensor, or None if they can."""
    if _import_error:
        return _import_error
    if tensor.dtype == torch.float64:
        return "it does not take float64"
    if tensor.is_cpu:
        return None if kernels.INTERPRETED else "CPU tensors need TRITON_INTERPRET=1"
    if not tensor.is_cuda or torch.version.hip:
        return f"the tensors are on {tensor.device}, which is not an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(tensor.device)
    return None if major >= 8 else f"it needs sm_80 or later, and this card is sm_{major}{minor}"


def _prepared(problem: Problem) -> Problem:
    """The kernels read every dtype and any row stride, but need adjacent columns."""
    fields: list[Any] = [_rows(field) if isinstance(field, Tensor) else field for field in problem]
    return Problem(*fields)


def _waves(problem: Problem, pairs: int) -> Iterator[tuple[slice, slice, Problem]]:
    for rows, slots in tiles(problem.shape, pairs, _STEP):
        yield rows, slots, part(problem, rows, slots)


def _forward_waves(problem: Problem) -> Iterator[tuple[slice, slice, Problem]]:
    # A pair has a float32 term for each 64 outputs at most, and their sum. A cosine has two.
    size = 8 + len(problem.weight) // 16
    return _waves(problem, _FORWARD_BYTES // (2 * size if problem.metric == "cosine" else size))


def _backward_waves(problem: Problem) -> Iterator[tuple[slice, slice, Problem]]:
    outputs, hidden = problem.weight.shape
    # A pair has its product, and shares its sample's float32 terms with 15 others. Its class's term
    # and half as much again for their sums are its own, or shared with three others.
    shared = problem.candidates is None and kernels.groups_samples(problem.shape)
    size = outputs * problem.weight.element_size() + outputs + hidden // 4
    return _waves(problem, _BACKWARD_BYTES // (8 + size + 6 * hidden // (4 if shared else 1)))


def _total(terms: Tensor) -> Tensor:
    return terms[0] if len(terms) == 1 else terms.sum(0)


def _logits(
    rows: slice, slots: slice, wave: Problem, parts: Tensor, scale: float
) -> "kernels.Logits":
    return kernels.Logits(parts, -scale, wave.candidates, rows, slots.start)


def _reduce(problem: Problem, scale: float, reduction: "kernels.Reduction") -> None:
    problem = _prepared(problem)
    for rows, slots, wave in _forward_waves(problem):
        parts = kernels.distance_parts(problem, wave).parts
        reduction.add(_logits(rows, slots, wave, parts, scale))
        del parts  # before the next wave's are allocated


def distance(problem: Problem, out: Tensor) -> None:
    problem = _prepared(problem)
    for rows, slots, wave in _forward_waves(problem):
        out[rows, slots] = _total(kernels.distance_parts(problem, wave).parts)


def loss(problem: Problem, target: Tensor, scale: float, out: Tensor, normalizer: Tensor) -> None:
    reduction = kernels.Reduction(problem.shape, out.device, target=_rows(target))
    _reduce(problem, scale, reduction)
    reduction.finish(normalizer, losses=out)


def _backward(
    problem: Problem,
    grad_of: Callable[[slice, slice, Problem, Tensor], Tensor],
    out: Sequence[Tensor | None],
) -> None:
    """Recomputes each wave. `grad_of(rows, slots, wave, parts)` is its distances' gradient."""
    grad_x, grad_sample, grad_class, grad_weight, grad_bias = out
    problem = _prepared(problem)

    # A function, so that one wave's scratch is freed before the next one's is allocated.
    def add_wave(rows: slice, slots: slice, wave: Problem) -> None:
        products = wave.weight.new_empty(*wave.shape, len(wave.weight))
        found = kernels.distance_parts(problem, wave, products)
        grad = grad_of(rows, slots, wave, found.parts)
        x_terms, bias_terms = kernels.output_gradient(
            wave, found, grad, products, of_x=grad_x is not None, of_bias=grad_bias is not None
        )
        if grad_x is not None and x_terms is not None:
            grad_x[rows].add_(_total(x_terms))
        if grad_bias is not None and bias_terms is not None:
            grad_bias.add_(bias_terms.sum((0, 1)))
        if grad_weight is not None:
            grad_weight.add_(_total(kernels.weight_gradient(problem, wave, products)))
        if grad_sample is None and grad_class is None:
            return

        sample_terms, class_terms = kernels.hidden_gradient(
            problem,
            wave,
            products,
            of_samples=grad_sample is not None,
            of_classes=grad_class is not None,
        )
        if grad_sample is not None and sample_terms is not None:
            grad_sample[rows].add_(_total(sample_terms))
        if grad_class is not None and class_terms is not None:
            if wave.candidates is None:
                grad_class[slots].add_(_total(class_terms))
            else:
                _torch.add_to_classes(grad_class, wave.candidates, class_terms)

    if len(problem.class_hidden):
        for place in _backward_waves(problem):
            add_wave(*place)


def distance_backward(problem: Problem, grad: Tensor, out: Sequence[Tensor | None]) -> None:
    _backward(problem, lambda rows, slots, *_: grad[rows, slots], out)


def loss_backward(
    problem: Problem,
    target: Tensor,
    scale: float,
    normalizer: Tensor,
    grad: Tensor,
    out: Sequence[Tensor | None],
) -> None:
    target, normalizer, grad = map(_rows, (target, normalizer, grad))

    def grad_of(rows: slice, slots: slice, wave: Problem, parts: Tensor) -> Tensor:
        logits = _logits(rows, slots, wave, parts, scale)
        return kernels.loss_gradient(logits, target, normalizer, grad)

    _backward(problem, grad_of, out)


def rank_counterfactuals(problem: Problem, seen: Tensor, scale: float, out: Ranking) -> None:
    k = out.logits.shape[-1]
    if not kernels.holds_lists(len(seen), k):
        rank(_torch.logit_blocks(_prepared(problem), scale, distance), seen, out)
        return
    reduction = kernels.Reduction(problem.shape, seen.device, seen=_rows(seen), k=k)
    _reduce(problem, scale, reduction)
    reduction.finish(out.normalizer, logits=out.logits, classes=out.classes)


def rank_logits(logits: Tensor, seen: Tensor, out: Ranking) -> None:
    shape, k = (len(logits), len(seen)), out.logits.shape[-1]
    if not kernels.holds_lists(len(seen), k):
        _torch.rank_logits(logits, seen, out)
        return
    reduction = kernels.Reduction(shape, seen.device, seen=_rows(seen), k=k)
    for rows, slots in tiles(shape, _LOGITS_AT_ONCE, _STEP):
        reduction.add(
            kernels.Logits(_rows(logits[rows, slots])[None], 1.0, None, rows, slots.start)
        )
    reduction.finish(out.normalizer, logits=out.logits, classes=out.classes)
