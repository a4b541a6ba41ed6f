"""The activations in PyTorch. csrc/common/activation.h and kernels/ define them for the kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

# What may follow a generator's last layer.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "identity": lambda values: values,
    "relu": torch.relu,
    "tanh": torch.tanh,
}
_PLAIN = ACTIVATIONS | {
    "gelu": functional.gelu,
    "gelu_tanh": lambda values: functional.gelu(values, approximate="tanh"),
    "silu": functional.silu,
}
# These take a number: the leaky ReLU's negative slope, and ELU's alpha.
_WITH_PARAMETER: dict[str, Callable[[Tensor, float], Tensor]] = {
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
}
# What may stand between two layers.
HIDDEN_ACTIVATIONS = (*_WITH_PARAMETER, *_PLAIN)


def activate(name: str, values: Tensor, parameter: float = 0.0) -> Tensor:
    if name in _WITH_PARAMETER:
        return _WITH_PARAMETER[name](values, parameter)
    return _PLAIN[name](values)
