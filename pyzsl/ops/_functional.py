"""The four public functions."""

import torch
from torch import Tensor

from pyzsl import _checks
from pyzsl._problem import Problem
from pyzsl.ops import _backends, _library  # noqa: F401  (registers torch.ops.pyzsl)
from pyzsl.ops._activations import HIDDEN_ACTIVATIONS, check_activation
from pyzsl.ops._gate import GateOutput, decide
from pyzsl.ops._metrics import METRICS


def _problem(
    x: Tensor,
    sample_hidden: Tensor,
    class_hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Tensor | None,
    hidden_activation: str,
    activation: str,
    negative_slope: float,
    metric: str,
    backend: str,
) -> Problem:
    _checks.choice("backend", backend, _backends.BACKENDS)
    _checks.generator(x, sample_hidden, class_hidden, weight, bias)
    if candidates is not None:
        _checks.per_sample("candidates", candidates, "B, M", x)
    device = weight.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        weight = weight.to(torch.get_autocast_dtype(device))
    activation, slope = check_activation(activation, negative_slope)
    _checks.choice("hidden_activation", hidden_activation, HIDDEN_ACTIVATIONS)
    _checks.choice("metric", metric, METRICS)
    parameter = slope if hidden_activation == "leaky_relu" else 1.0  # ELU's alpha
    tensors = x, sample_hidden, class_hidden, weight, bias, candidates, None
    return Problem(*tensors, activation, parameter, hidden_activation, metric)


def _distinct(candidates: Tensor) -> Tensor:
    """Each row in rising order, with -1 in place of every repeat."""
    ordered = candidates.sort(dim=1).values
    rest = ordered[:, 1:]
    return torch.cat([ordered[:, :1], rest.masked_fill(rest == ordered[:, :-1], -1)], dim=1)


def _list_length(k: int, *counts: int) -> int:
    """No longer than the classes can fill. A graph is not tied to their number, though."""
    return k if torch.compiler.is_compiling() else max(1, min(k, *counts))


def counterfactual_distance(
    x: Tensor,
    sample_hidden: Tensor,
    class_hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    candidates: Tensor | None = None,
    hidden_activation: str = "leaky_relu",
    activation: str = "sigmoid",
    negative_slope: float = 0.2,
    metric: str = "sqeuclidean",
    backend: str = "auto",
) -> Tensor:
    """The distance from each sample to its counterfactual for each class.

        hidden[b, c] = hidden_activation(sample_hidden[b] + class_hidden[c])
        generated[b, c] = activation(hidden[b, c] @ weight.T + bias)
        distance[b, c] = sum((x[b] - generated[b, c]) ** 2)  # "sqeuclidean"
                       = 1 - cos(x[b], generated[b, c])      # "cosine"
                       = -sum(x[b] * generated[b, c])        # "dot"

    It is differentiable in all five tensors, and stores no counterfactual.

    Args:
        x: [B, D], the samples.
        sample_hidden: [B, hidden], each sample's term in the generator's first layer, with bias.
        class_hidden: [C, hidden], each class's term in that layer.
        weight: [D, hidden], the second layer. The product runs in its dtype, or in autocast's.
        bias: [D] or None.
        candidates: int64 [B, M], the classes that each sample tries. -1 gives +inf.
        hidden_activation: "leaky_relu", "elu" (with alpha 1), "gelu", "gelu_tanh", "silu", or one
            of those that `activation` takes.
        activation: "sigmoid", "identity", "relu" or "tanh".
        negative_slope: the leaky ReLU's slope below zero.
        metric: "sqeuclidean", "cosine" or "dot". A row of zeros has the cosine 0.
        backend: "auto", "cpu", "triton", "cuda" or "torch". A named one that cannot run raises.

    Returns:
        [B, C], or [B, M] with candidates; float32, or float64 for float64 inputs.
    """
    problem = _problem(
        x,
        sample_hidden,
        class_hidden,
        weight,
        bias,
        candidates,
        hidden_activation,
        activation,
        negative_slope,
        metric,
        backend,
    )
    distance: Tensor = torch.ops.pyzsl.distance(backend, *problem)
    return 1 + distance if metric == "cosine" else distance


def counterfactual_loss(
    x: Tensor,
    sample_hidden: Tensor,
    class_hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    *,
    scale: float = 1.0,
    candidates: Tensor | None = None,
    reduction: str = "mean",
    hidden_activation: str = "leaky_relu",
    activation: str = "sigmoid",
    negative_slope: float = 0.2,
    metric: str = "sqeuclidean",
    backend: str = "auto",
) -> Tensor:
    """Cross-entropy of the logits `-scale * distance`, without storing them.

    `target` is int64 [B]. With `candidates`, the softmax covers each sample's distinct candidates
    and its target, listed or not. `reduction` is "mean", "sum" or "none". The other arguments are
    those of `counterfactual_distance`.
    """
    problem = _problem(
        x,
        sample_hidden,
        class_hidden,
        weight,
        bias,
        candidates,
        hidden_activation,
        activation,
        negative_slope,
        metric,
        backend,
    )
    _checks.per_sample("target", target, "B", x)
    _checks.choice("reduction", reduction, ("mean", "sum", "none"))
    if candidates is not None:
        problem = problem._replace(
            candidates=_distinct(torch.cat([candidates, target[:, None]], dim=1))
        )
    losses: Tensor = torch.ops.pyzsl.loss(backend, target, _checks.scale(scale), *problem)[0]
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def counterfactual_gate(
    x: Tensor,
    sample_hidden: Tensor,
    class_hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seen: Tensor,
    *,
    k: int = 10,
    scale: float = 1.0,
    margin: float = 0.0,
    normalize: bool = False,
    candidates: Tensor | None = None,
    hidden_activation: str = "leaky_relu",
    activation: str = "sigmoid",
    negative_slope: float = 0.2,
    metric: str = "sqeuclidean",
    backend: str = "auto",
) -> GateOutput:
    """`topk_gate` on the logits `-scale * distance`, without storing them.

    With `metric="cosine"` the logits are `scale * cos`, without the 1 of the cosine distance. With
    `candidates`, only each sample's distinct candidates take part. The other arguments are those
    of `counterfactual_distance` and `topk_gate`.
    """
    problem = _problem(
        x,
        sample_hidden,
        class_hidden,
        weight,
        bias,
        candidates,
        hidden_activation,
        activation,
        negative_slope,
        metric,
        backend,
    )
    _checks.seen(seen, "class_hidden", class_hidden, class_hidden.shape[0])
    if candidates is not None:
        problem = problem._replace(candidates=_distinct(candidates))
    k, scale, margin = _checks.k(k), _checks.scale(scale), _checks.margin(margin)
    length = _list_length(k, class_hidden.shape[0], problem.shape[1])
    with torch.no_grad():
        logits, classes, normalizer = torch.ops.pyzsl.rank_counterfactuals(
            backend, seen, length, scale, bool(normalize), *problem
        )
    return decide(logits, classes, normalizer, margin, k)


def topk_gate(
    logits: Tensor,
    seen: Tensor,
    *,
    k: int = 10,
    margin: float = 0.0,
    normalize: bool = False,
    backend: str = "auto",
) -> GateOutput:
    """Decides for each sample between the seen and the unseen classes.

    S and U are the means of the largest softmax probabilities on each side, over
    min(k, seen classes, unseen classes) of them. A sample is seen when log S - log U > margin.
    An empty side always loses. A sample with a NaN logit gets the label -1.

    Args:
        logits: [B, C]. A class whose logit is -inf is absent for that sample.
        seen: bool [C].
        k: the length of each side's list.
        margin: larger values favour the unseen side.
        normalize: whether to compute `log_normalizer`.
        backend: as in `counterfactual_distance`.
    """
    _checks.choice("backend", backend, _backends.BACKENDS)
    _checks.tensor("logits", logits, "B, C")
    _checks.seen(seen, "logits", logits, logits.shape[1])
    k, margin = _checks.k(k), _checks.margin(margin)
    best, classes, normalizer = torch.ops.pyzsl.rank_logits(
        backend, logits.detach(), seen, _list_length(k, logits.shape[1]), bool(normalize)
    )
    return decide(best, classes, normalizer, margin, k)
