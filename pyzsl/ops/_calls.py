"""The six calls of a back end, each with the outputs that it needs.

Without a back end a call only allocates, which is what a fake kernel has to do.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from pyzsl.ops._problem import Problem, Ranking


class Backend(Protocol):
    """Fills outputs that the caller has allocated. Gradients arrive as zeros, or as None."""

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


def _in_input_dtypes(problem: Problem, gradients: Sequence[Tensor | None]) -> list[Tensor]:
    pairs = zip(gradients, problem.differentiable, strict=True)
    return [
        grad.to(tensor.dtype) for grad, tensor in pairs if grad is not None and tensor is not None
    ]


def distance(backend: Backend | None, problem: Problem) -> Tensor:
    out = problem.new_result(*problem.shape)
    if backend:
        backend.distance(problem, out)
    return out


def distance_backward(
    backend: Backend | None, problem: Problem, grad: Tensor, needs: list[bool]
) -> list[Tensor]:
    out = problem.new_gradients(needs)
    if backend:
        backend.distance_backward(problem, grad, out)
    return _in_input_dtypes(problem, out)


def loss(
    backend: Backend | None, problem: Problem, target: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    out, normalizer = problem.new_result(problem.shape[0]), problem.new_result(2, problem.shape[0])
    if backend:
        backend.loss(problem, target, scale, out, normalizer)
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
        backend.loss_backward(problem, target, scale, normalizer, grad, out)
    return _in_input_dtypes(problem, out)


def rank_counterfactuals(
    backend: Backend | None, problem: Problem, seen: Tensor, k: int, scale: float, normalize: bool
) -> tuple[Tensor, ...]:
    out = Ranking.empty(problem.x, k, normalize)
    if backend:
        backend.rank_counterfactuals(problem, seen, scale, out)
    return tuple(out)


def rank_logits(
    backend: Backend | None, logits: Tensor, seen: Tensor, k: int, normalize: bool
) -> tuple[Tensor, ...]:
    out = Ranking.empty(logits, k, normalize)
    if backend:
        backend.rank_logits(logits, seen, out)
    return tuple(out)
