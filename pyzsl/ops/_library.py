"""The `torch.ops.pyzsl` operators: schemas, fake kernels and autograd. They are private.

Every operator that generates takes its own arguments, then the fields of a `Problem`. The
dispatcher drops trailing arguments that equal their defaults, so places count from the front.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyzsl._problem import Problem
from pyzsl.ops import _calls, _indices
from pyzsl.ops._backends import choose

_PROBLEM = (
    "Tensor x, Tensor sample_hidden, Tensor class_hidden, Tensor weight, Tensor? bias, "
    "Tensor? candidates, Tensor? packed, str activation, float negative_slope, "
    'str hidden_activation="leaky_relu", str metric="sqeuclidean"'
)
_FIELDS = len(Problem._fields)
_TENSORS = Problem._fields.index("activation")

_library = torch.library.Library("pyzsl", "DEF")
# torch would take the operators away at exit, under daemon threads and later `atexit` functions.
for _reference in weakref.getweakrefs(_library):
    if isinstance(_reference.__callback__, weakref.finalize):
        _reference.__callback__.atexit = False


def operator(
    name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag
) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pyzsl::{name}", fake, lib=_library)


def _generating(call: Callable[..., Any], arguments: str, returns: str) -> None:
    """Registers `call(backend, problem, *arguments)`."""
    name = call.__name__
    has_target, has_k = "target" in arguments, "SymInt k" in arguments
    count = arguments.count(",")

    def real(backend: str, *rest: Any) -> Any:
        problem, own = Problem(*rest[count:]), rest[:count]
        problem, target = _indices.guarded(backend, problem, own[0] if has_target else None)
        own = (target, *own[1:]) if has_target else own
        return call(choose(backend, problem, name, own[1] if has_k else 1), problem, *own)

    def fake(backend: str, *rest: Any) -> Any:
        return call(None, Problem(*rest[count:]), *rest[:count])

    operator(name, f"(str backend, {arguments}{_PROBLEM}) -> {returns}", real, fake)


_RANKING = "(Tensor, Tensor, Tensor)"

_generating(_calls.distance, "", "Tensor")
_generating(_calls.distance_backward, "Tensor grad, bool[] needs, ", "Tensor[]")
_generating(_calls.loss, "Tensor target, float scale, ", "(Tensor, Tensor)")
_generating(
    _calls.loss_backward,
    "Tensor target, float scale, Tensor normalizer, Tensor grad, bool[] needs, ",
    "Tensor[]",
)
_generating(
    _calls.rank_counterfactuals, "Tensor seen, SymInt k, float scale, bool normalize, ", _RANKING
)
operator(
    "rank_logits",
    f"(str backend, Tensor logits, Tensor seen, SymInt k, bool normalize) -> {_RANKING}",
    lambda backend, logits, seen, k, normalize: _calls.rank_logits(
        choose(backend, logits, "rank_logits", k), logits, seen, k, normalize
    ),
    lambda backend, *rest: _calls.rank_logits(None, *rest),
)


def _save(ctx: Any, inputs: Sequence[Any], *others: Tensor) -> None:
    """Here `inputs` has its defaults filled in."""
    ctx.first_field, problem = len(inputs) - _FIELDS, inputs[-_FIELDS:]
    ctx.backend, ctx.settings = inputs[0], problem[_TENSORS:]
    ctx.save_for_backward(*problem[:_TENSORS], *others)


def _gradients(
    ctx: Any, backward: Callable[..., list[Tensor]], saved: Sequence[Tensor], *arguments: Any
) -> tuple[Tensor | None, ...]:
    """One gradient or None for each input of the forward operator."""
    needs = list(ctx.needs_input_grad[ctx.first_field :][:5])
    found = iter(backward(ctx.backend, *arguments, needs, *saved, *ctx.settings))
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
