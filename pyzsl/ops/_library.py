"""The `torch.ops.pyzsl` operators: schemas, fake kernels and autograd. They are private.

Every operator that generates takes its own arguments, then the fields of a `Problem`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyzsl.ops import _checks
from pyzsl.ops._backends import Backend, choose
from pyzsl.ops._problem import Problem, Ranking

_PROBLEM = (
    "Tensor x, Tensor sample_hidden, Tensor class_hidden, Tensor weight, Tensor? bias, "
    "Tensor? candidates, Tensor? packed, str activation, float negative_slope"
)
_FIELDS = len(Problem._fields)
_TENSORS = Problem._fields.index("activation")

_library = torch.library.Library("pyzsl", "DEF")


def _operator(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pyzsl::{name}", fake, lib=_library)


def _generating(arguments: str, returns: str) -> Callable[[Callable[..., Any]], None]:
    """Registers `body(backend, problem, *arguments)`. Without a back end it only allocates."""

    def register(body: Callable[..., Any]) -> None:
        def real(backend: str, *rest: Any) -> Any:
            problem = Problem(*rest[-_FIELDS:])
            return body(choose(backend, problem), problem, *rest[:-_FIELDS])

        def fake(backend: str, *rest: Any) -> Any:
            return body(None, Problem(*rest[-_FIELDS:]), *rest[:-_FIELDS])

        schema = f"(str backend, {arguments}{_PROBLEM}) -> {returns}"
        _operator(body.__name__.lstrip("_"), schema, real, fake)

    return register


def _in_input_dtypes(problem: Problem, gradients: Sequence[Tensor | None]) -> list[Tensor]:
    pairs = zip(gradients, problem.differentiable, strict=True)
    return [
        grad.to(tensor.dtype) for grad, tensor in pairs if grad is not None and tensor is not None
    ]


@_generating("", "Tensor")
def _distance(backend: Backend | None, problem: Problem) -> Tensor:
    out = problem.new_result(*problem.shape)
    if backend:
        _checks.class_indices(problem)
        backend.distance(problem, out)
    return out


@_generating("Tensor grad, bool[] needs, ", "Tensor[]")
def _distance_backward(
    backend: Backend | None, problem: Problem, grad: Tensor, needs: list[bool]
) -> list[Tensor]:
    out = problem.new_gradients(needs)
    if backend:
        backend.distance_backward(problem, grad, out)
    return _in_input_dtypes(problem, out)


@_generating("Tensor target, float scale, ", "(Tensor, Tensor)")
def _loss(
    backend: Backend | None, problem: Problem, target: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    out, normalizer = problem.new_result(problem.shape[0]), problem.new_result(2, problem.shape[0])
    if backend:
        _checks.class_indices(problem, target)
        backend.loss(problem, target, scale, out, normalizer)
    return out, normalizer


@_generating(
    "Tensor target, float scale, Tensor normalizer, Tensor grad, bool[] needs, ", "Tensor[]"
)
def _loss_backward(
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


@_generating("Tensor seen, SymInt k, float scale, bool normalize, ", "(Tensor, Tensor, Tensor)")
def _rank_counterfactuals(
    backend: Backend | None, problem: Problem, seen: Tensor, k: int, scale: float, normalize: bool
) -> tuple[Tensor, ...]:
    out = Ranking.empty(problem.x, k, normalize)
    if backend:
        _checks.class_indices(problem)
        backend.rank_counterfactuals(problem, seen, scale, out)
    return tuple(out)


def _rank_logits(
    backend: str, logits: Tensor, seen: Tensor, k: int, normalize: bool
) -> tuple[Tensor, ...]:
    out = Ranking.empty(logits, k, normalize)
    choose(backend, logits).rank_logits(logits, seen, out)
    return tuple(out)


_operator(
    "rank_logits",
    "(str backend, Tensor logits, Tensor seen, SymInt k, bool normalize) "
    "-> (Tensor, Tensor, Tensor)",
    _rank_logits,
    lambda backend, logits, seen, k, normalize: tuple(Ranking.empty(logits, k, normalize)),
)


def _save(ctx: Any, inputs: Sequence[Any], *others: Tensor) -> None:
    problem = inputs[-_FIELDS:]
    ctx.backend, ctx.settings = inputs[0], problem[_TENSORS:]
    ctx.save_for_backward(*problem[:_TENSORS], *others)


def _gradients(
    ctx: Any, operator: Callable[..., list[Tensor]], saved: Sequence[Tensor], *arguments: Any
) -> tuple[Tensor | None, ...]:
    """One gradient or None for each input of the forward operator."""
    needs = list(ctx.needs_input_grad[-_FIELDS:][:5])
    found = iter(operator(ctx.backend, *arguments, needs, *saved, *ctx.settings))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _save_distance(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _save(ctx, inputs)


def _differentiate_distance(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gradients(ctx, torch.ops.pyzsl.distance_backward, ctx.saved_tensors, grad)


def _save_loss(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    _, target, ctx.scale = inputs[:-_FIELDS]
    ctx.mark_non_differentiable(output[1])
    _save(ctx, inputs, target, output[1])


def _differentiate_loss(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, target, normalizer = ctx.saved_tensors
    return _gradients(
        ctx, torch.ops.pyzsl.loss_backward, saved, target, ctx.scale, normalizer, grad
    )


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError("pyzsl's distance and loss have no second derivative")


torch.library.register_autograd(
    "pyzsl::distance", _differentiate_distance, setup_context=_save_distance, lib=_library
)
torch.library.register_autograd(
    "pyzsl::loss", _differentiate_loss, setup_context=_save_loss, lib=_library
)
for _name in ("distance_backward", "loss_backward"):
    torch.library.register_autograd(f"pyzsl::{_name}", _refuse_second_derivative, lib=_library)
