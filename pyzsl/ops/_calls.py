"""The six calls of a back end, each with the outputs that it needs.

Without a back end a call only allocates, which is what a fake kernel has to do.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from pyzsl._problem import Problem, Ranking, result_dtype
from pyzsl.ops._metrics import unit, unit_backward


class Backend(Protocol):
    """Fills outputs that the caller has allocated. Gradients arrive as zeros, or as None.

    For the cosine, `x` arrives at length 1, and its gradient is that of these unit rows.
    """

    def distance(self, problem: Problem, out: Tensor) -> None: ...

    def distance_backward(
        self, problem: Problem, grad: Tensor, out: Sequence[Tensor | None]
    ) -> None: ...

    def loss(
        self, problem: Problem, target: Tensor, scale: float, out: Tensor, normalizer: Tensor
    ) -> None: ...

    def loss_backward(
        self,
        problem: Problem,
        target: Tensor,
        scale: float,
        normalizer: Tensor,
        grad: Tensor,
        out: Sequence[Tensor | None],
    ) -> None: ...

    def rank_counterfactuals(
        self, problem: Problem, seen: Tensor, scale: float, out: Ranking
    ) -> None: ...

    def rank_logits(self, logits: Tensor, seen: Tensor, out: Ranking) -> None: ...


def _wide(x: Tensor) -> Tensor:
    """Contiguous too, because a sum's rounding depends on the layout."""
    return x.to(result_dtype(x)).contiguous()


def _for_backend(problem: Problem) -> Problem:
    return problem._replace(x=unit(_wide(problem.x))) if problem.metric == "cosine" else problem


def _of_inputs(problem: Problem, gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """A back end's gradients as those of the operator's inputs, in their dtypes."""
    grad_x, *others = gradients
    if problem.metric == "cosine" and grad_x is not None:
        grad_x = unit_backward(_wide(problem.x), grad_x)
    pairs = zip([grad_x, *others], problem.differentiable, strict=True)
    return [
        grad.to(tensor.dtype) for grad, tensor in pairs if grad is not None and tensor is not None
    ]


def distance(backend: Backend | None, problem: Problem) -> Tensor:
    out = problem.new_result(*problem.shape)
    if backend:
        backend.distance(_for_backend(problem), out)
    return out


def distance_backward(
    backend: Backend | None, problem: Problem, grad: Tensor, needs: list[bool]
) -> list[Tensor]:
    out = problem.new_gradients(needs)
    if backend:
        backend.distance_backward(_for_backend(problem), grad, out)
    return _of_inputs(problem, out)


def loss(
    backend: Backend | None, problem: Problem, target: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    out, normalizer = problem.new_result(problem.shape[0]), problem.new_result(2, problem.shape[0])
    if backend:
        backend.loss(_for_backend(problem), target, scale, out, normalizer)
    return out, normalizer


def loss_backward(
    backend: Backend | None,
    problem: Problem,
    target: Tensor,
    scale: float,
    normalizer: Tensor,
    grad: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    out = problem.new_gradients(needs)
    if backend:
        backend.loss_backward(_for_backend(problem), target, scale, normalizer, grad, out)
    return _of_inputs(problem, out)


def rank_counterfactuals(
    backend: Backend | None, problem: Problem, seen: Tensor, k: int, scale: float, normalize: bool
) -> tuple[Tensor, ...]:
    out = Ranking.empty(problem.x, k, normalize)
    if backend:
        backend.rank_counterfactuals(_for_backend(problem), seen, scale, out)
    return tuple(out)


def rank_logits(
    backend: Backend | None, logits: Tensor, seen: Tensor, k: int, normalize: bool
) -> tuple[Tensor, ...]:
    out = Ranking.empty(logits, k, normalize)
    if backend:
        backend.rank_logits(logits, seen, out)
    return tuple(out)
