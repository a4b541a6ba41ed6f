"""The operations as their equations state them, sharing no code with pyzsl.

Given float64 they are the truth. Given narrower types they are "plain PyTorch", whose error is
the yardstick for ours.
"""

from math import inf, isnan, nan

import torch
from torch.nn.functional import cross_entropy, elu, gelu, leaky_relu, normalize, silu

ACTIVATIONS = {
    "sigmoid": torch.sigmoid,
    "identity": lambda values: values,
    "relu": torch.relu,
    "tanh": torch.tanh,
}
# Beside the leaky ReLU.
HIDDEN_ACTIVATIONS = ACTIVATIONS | {
    "elu": elu,
    "gelu": gelu,
    "gelu_tanh": lambda values: gelu(values, approximate="tanh"),
    "silu": silu,
}
METRICS = {
    "sqeuclidean": lambda x, generated: (x - generated).square().sum(-1),
    "cosine": lambda x, generated: (
        1 - (normalize(x, dim=-1) * normalize(generated, dim=-1)).sum(-1)
    ),
    "dot": lambda x, generated: -(x * generated).sum(-1),
}


def generate(
    sample_hidden,
    class_hidden,
    weight,
    bias,
    activation="sigmoid",
    negative_slope=0.2,
    hidden_activation="leaky_relu",
):
    wide = torch.promote_types(weight.dtype, torch.float32)
    hidden = sample_hidden.to(wide)[:, None] + class_hidden.to(wide)
    if hidden_activation == "leaky_relu":
        hidden = leaky_relu(hidden, negative_slope)
    else:
        hidden = HIDDEN_ACTIVATIONS[hidden_activation](hidden)
    output = (hidden.to(weight.dtype) @ weight.T).to(wide)
    return ACTIVATIONS[activation](output if bias is None else output + bias.to(wide))


def distance(x, *generator, candidates=None, metric="sqeuclidean", **options):
    generated = generate(*generator, **options)
    distances = METRICS[metric](x.to(generated.dtype)[:, None], generated)
    if candidates is None:
        return distances
    return torch.cat([distances, distances.new_full((len(x), 1), inf)], 1)[
        torch.arange(len(x))[:, None], candidates
    ]


def logits(*inputs, scale=1.0, candidates=None, **options):
    """[B, C], with -inf for each class that a sample does not list."""
    dense = -scale * (distance(*inputs, **options) - int(options.get("metric") == "cosine"))
    if candidates is None:
        return dense
    listed = (candidates[:, :, None] == torch.arange(dense.shape[1])).any(1)
    return dense.where(listed, -inf)


def loss(*arguments, candidates=None, reduction="mean", **options):
    *inputs, target = arguments
    if candidates is not None:
        candidates = torch.cat([candidates, target[:, None]], 1)
    scores = logits(*inputs, candidates=candidates, **options)
    return cross_entropy(scores, target, reduction=reduction)


def gate(row, seen, k=10, margin=0.0):
    """The fields of a GateOutput for one sample, from lists."""
    present = [c for c, logit in enumerate(row) if logit > -inf]
    spoiled = any(map(isnan, row))
    ranked = [] if spoiled else sorted(present, key=lambda c: (-row[c], c))
    best = {side: [c for c in ranked if seen[c] == side][:k] for side in (True, False)}
    scores = torch.tensor(row, dtype=torch.float64)

    if count := min(map(len, best.values())):
        # The softmax's normaliser and the mean's count are common to S and U.
        log_odds = float(
            scores[best[True][:count]].logsumexp(0) - scores[best[False][:count]].logsumexp(0)
        )
        is_seen = log_odds > margin
    else:
        is_seen = bool(best[True])
        log_odds = inf if is_seen else -inf if ranked else nan

    fields = {
        "label": best[is_seen][0] if ranked else -1,
        "is_seen": is_seen,
        "log_odds": log_odds,
        "log_normalizer": float(scores.logsumexp(0)),
    }
    for name, classes in (("seen", best[True]), ("unseen", best[False])):
        padding = k - len(classes)
        fields[f"{name}_classes"] = classes + [-1] * padding
        fields[f"{name}_logits"] = [row[c] for c in classes] + [nan if spoiled else -inf] * padding
    return fields
