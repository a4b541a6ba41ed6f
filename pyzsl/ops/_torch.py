"""The "torch" back end: the definition in plain PyTorch, tile by tile, on any device."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu_

from pyzsl._problem import Problem, Ranking, result_dtype
from pyzsl.ops._activations import activate, activate_backward, activate_backward_at
from pyzsl.ops._metrics import measure, unit, unit_backward
from pyzsl.ops._tiles import classes_of, part, tiles
from pyzsl.ops._torch_reduce import Block, rank, running_normalizer
from pyzsl.ops._torch_ties import settle_ties

# Logits that are reduced together.
_BLOCK_PAIRS = 1 << 18

# The gradient of a tile's distances, from its rows, its slots and a way to get those distances.
_GradOf = Callable[[slice, slice, Callable[[], Tensor]], Tensor]


def _product_tiles(problem: Problem) -> Iterator[tuple[slice, slice]]:
    """Tiles that stay in a CPU's cache or fill a GPU, with enough rows for a fast product.

    They never straddle blocks of logits: a product's rounding may depend on its shape, and the
    loss's backward pass must see the logits that its forward pass did.
    """

    def within(block: slice, tile: slice) -> slice:
        return slice(block.start + tile.start, block.start + tile.stop)

    numbers = 1 << 20 if problem.x.is_cpu else 1 << 26
    pairs = max(512, numbers // max(1, *problem.weight.shape))
    for rows, slots in tiles(problem.shape, _BLOCK_PAIRS):
        for own_rows, own_slots in tiles((rows.stop - rows.start, slots.stop - slots.start), pairs):
            yield within(rows, own_rows), within(slots, own_slots)


def _class_terms(problem: Problem) -> Tensor:
    """[C, H], or [B, M, H] for candidates, where an empty slot's term is arbitrary."""
    if problem.candidates is None:
        return problem.class_hidden
    if len(problem.class_hidden) == 0:
        return problem.class_hidden.new_zeros(*problem.shape, problem.weight.shape[1])
    return problem.class_hidden[problem.candidates.clamp(min=0)]


def _product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """`left @ right` in the dtype of `like`, whatever autocast would choose."""
    with torch.autocast(like.device.type, enabled=False):
        return left.to(like.dtype) @ right.to(like.dtype)


def _output(problem: Problem, hidden: Tensor) -> Tensor:
    output = _product(hidden, problem.weight.T, problem.weight).to(result_dtype(problem.x))
    if problem.bias is not None:
        output += problem.bias
    return activate(problem.activation, output)


def _hidden_input(problem: Problem) -> Tensor:
    return problem.sample_hidden.to(result_dtype(problem.x))[:, None] + _class_terms(problem)


def generate(problem: Problem) -> Tensor:
    """Every counterfactual at once, [B, M, D]."""
    values, name = _hidden_input(problem), problem.hidden_activation
    if name == "leaky_relu":  # in place, which spares a tile of memory
        return _output(problem, leaky_relu_(values, problem.negative_slope))
    return _output(problem, activate(name, values, problem.negative_slope))


def _compared(problem: Problem, generated: Tensor) -> Tensor:
    """What a similarity multiplies with `x`."""
    return unit(generated) if problem.metric == "cosine" else generated


def distance(problem: Problem, out: Tensor) -> None:
    for rows, slots in _product_tiles(problem):
        tile = part(problem, rows, slots)
        if problem.metric == "sqeuclidean":
            out[rows, slots] = generate(tile).sub_(tile.x[:, None]).square_().sum(-1)
        else:
            out[rows, slots] = measure("dot", tile.x[:, None], _compared(tile, generate(tile)))
    if problem.candidates is not None:
        out.masked_fill_(problem.candidates < 0, inf)


def logit_blocks(
    problem: Problem, scale: float, fill: Callable[[Problem, Tensor], None] = distance
) -> Iterator[Block]:
    for rows, slots in tiles(problem.shape, _BLOCK_PAIRS):
        block = part(problem, rows, slots)
        distances = block.new_result(*block.shape)
        fill(block, distances)
        yield Block(rows, classes_of(problem, rows, slots), distances.mul_(-scale))


def loss(problem: Problem, target: Tensor, scale: float, out: Tensor, normalizer: Tensor) -> None:
    target_logit = out.zero_()
    for rows, classes, logits in running_normalizer(logit_blocks(problem, scale), normalizer):
        target_logit[rows] += logits.where(classes == target[rows, None], 0).sum(1)
    out.copy_((normalizer[0] - target_logit) + normalizer[1])


def add_to_classes(out: Tensor, candidates: Tensor, terms: Tensor) -> None:
    """Adds [B, M, H] to the candidates' rows of [C, H]. An empty slot's term must be zero."""
    classes, terms = candidates.clamp(min=0).flatten(), terms.flatten(0, 1)
    # Each of these adds in a fixed order only on its own kind of device.
    if out.is_cpu:
        out.index_add_(0, classes, terms)
    else:
        out.index_put_((classes,), terms, accumulate=True)


def _without_empty_slots(tile: Problem, values: Tensor) -> Tensor:
    """Filled, not multiplied by zero: the stand-in for an empty slot may hold NaN."""
    if tile.candidates is not None:
        values.masked_fill_(tile.candidates[..., None] < 0, 0)
    return values


def _through_metric(
    tile: Problem,
    generated: Tensor,
    grad_of: Callable[[Callable[[], Tensor]], Tensor],
    grad_x: Tensor | None,
) -> Tensor:
    """The gradient of the counterfactuals. That of the tile's samples is added to `grad_x`."""
    x = tile.x[:, None]
    if tile.metric == "sqeuclidean":
        error = generated - x
        grad = 2 * grad_of(lambda: error.square().sum(-1))[..., None] * error
        grad = _without_empty_slots(tile, grad)
        if grad_x is not None:
            grad_x -= grad.sum(1)
        return grad
    compared = _compared(tile, generated)
    pull = -grad_of(lambda: measure("dot", x, compared))[..., None]
    if grad_x is not None:
        grad_x += _without_empty_slots(tile, pull * compared).sum(1)
    grad = unit_backward(generated, pull * x) if tile.metric == "cosine" else pull * x
    return _without_empty_slots(tile, grad)


def _backward(problem: Problem, grad_of: _GradOf, out: Sequence[Tensor | None]) -> None:
    """Recomputes each tile."""
    grad_x, grad_sample, grad_class, grad_weight, grad_bias = out
    if len(problem.class_hidden) == 0:
        return
    weight, name, parameter = problem.weight, problem.hidden_activation, problem.negative_slope
    for rows, slots in _product_tiles(problem):
        tile = part(problem, rows, slots)
        hidden_input = _without_empty_slots(tile, _hidden_input(tile))
        hidden = activate(name, hidden_input, parameter).to(weight.dtype)
        generated = _output(tile, hidden)
        own_grad_x = None if grad_x is None else grad_x[rows]
        grad = _through_metric(tile, generated, partial(grad_of, rows, slots), own_grad_x)
        grad = activate_backward(problem.activation, _without_empty_slots(tile, generated), grad)
        if grad_bias is not None:
            grad_bias += grad.sum((0, 1))
        if grad_weight is not None:
            grad_weight += _product(grad.flatten(0, 1).T, hidden.flatten(0, 1), weight)
        if grad_sample is None and grad_class is None:
            continue

        grad = _product(grad, weight, weight).to(grad.dtype)
        grad = activate_backward_at(name, hidden_input, parameter, grad)
        if grad_sample is not None:
            grad_sample[rows] += grad.sum(1)
        if grad_class is not None and tile.candidates is None:
            grad_class[slots] += grad.sum(0)
        elif grad_class is not None and tile.candidates is not None:
            add_to_classes(grad_class, tile.candidates, grad)


def distance_backward(problem: Problem, grad: Tensor, out: Sequence[Tensor | None]) -> None:
    _backward(problem, lambda rows, slots, _: grad[rows, slots], out)


def loss_backward(
    problem: Problem,
    target: Tensor,
    scale: float,
    normalizer: Tensor,
    grad: Tensor,
    out: Sequence[Tensor | None],
) -> None:
    def grad_of(rows: slice, slots: slice, distances: Callable[[], Tensor]) -> Tensor:
        peak, log_sum = normalizer[:, rows, None]
        probability: Tensor = ((-scale * distances() - peak) - log_sum).exp()
        is_target = classes_of(problem, rows, slots) == target[rows, None]
        return scale * grad[rows, None] * (is_target.to(probability.dtype) - probability)

    _backward(problem, grad_of, out)


def rank_counterfactuals(problem: Problem, seen: Tensor, scale: float, out: Ranking) -> None:
    rank(logit_blocks(problem, scale), seen, out)
    if problem.x.is_cpu:  # a GPU would have to be waited for
        settle_ties(problem, seen, out)


def rank_logits(logits: Tensor, seen: Tensor, out: Ranking) -> None:
    classes = torch.arange(logits.shape[1], device=logits.device)
    blocks = (
        Block(rows, classes[slots], logits[rows, slots].to(out.logits.dtype))
        for rows, slots in tiles(logits.shape, 16 * _BLOCK_PAIRS)
    )
    rank(blocks, seen, out)
