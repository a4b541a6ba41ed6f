"""The papers' linear softmax classifier."""

from collections import deque
from collections.abc import Iterator
from math import ceil

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from pyzsl._core.space import class_means
from pyzsl._core.starts import initialise
from pyzsl.zeroshot._recipe import Inference


def epochs(
    inputs: Tensor, labels: Tensor, classes: int, how: Inference, whitened: int = 0
) -> Iterator[nn.Linear]:
    """The classifier after each epoch. A batch is as large as a synthetic class, as published.

    It starts as the nearest class mean in the first `whitened` inputs, if there are any.
    """
    layer = nn.Linear(inputs.shape[1], classes, dtype=torch.float32)
    initialise(layer)
    if whitened:
        means = class_means(inputs[:, :whitened].cpu(), labels.cpu())
        layer.weight.data = pad(means, (0, inputs.shape[1] - whitened))
        layer.bias.data = -means.square().sum(1) / 2
    layer.to(inputs.device)
    optimizer = torch.optim.Adam(layer.parameters(), how.classifier_rate, (0.5, 0.999), fused=True)
    # A small training set is passed over several times in an epoch.
    steps = how.classifier_epochs * ceil(len(inputs) / how.synthetic)
    passes = max(1, round(how.classifier_steps / steps))
    for _ in range(how.classifier_epochs):
        order = torch.cat([torch.randperm(len(inputs)) for _ in range(passes)])
        with torch.enable_grad():
            for rows in order.to(inputs.device).split(min(how.synthetic, len(inputs))):
                optimizer.zero_grad()
                cross_entropy(layer(inputs[rows]), labels[rows]).backward()
                optimizer.step()
        yield layer


def fit(inputs: Tensor, labels: Tensor, classes: int, how: Inference) -> nn.Linear:
    return deque(epochs(inputs, labels, classes, how), maxlen=1).pop().requires_grad_(False)
