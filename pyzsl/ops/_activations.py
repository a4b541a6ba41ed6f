"""The activations in PyTorch. csrc/common/activation.h and kernels/ define them for the kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pyzsl import _checks

# Autograd does not record inside an operator, so the backward steps call its kernels themselves.
_aten = torch.ops.aten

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


def check_activation(name: str, negative_slope: float) -> tuple[str, float]:
    _checks.choice("activation", name, ACTIVATIONS)
    return name, _checks.finite("negative_slope", negative_slope)


def activate(name: str, values: Tensor, parameter: float = 0.0) -> Tensor:
    if name in _WITH_PARAMETER:
        return _WITH_PARAMETER[name](values, parameter)
    return _PLAIN[name](values)


def activate_backward(name: str, output: Tensor, grad: Tensor) -> Tensor:
    """Carries `grad` back through one of `ACTIVATIONS`, given its output."""
    if name == "sigmoid":
        grad = _aten.sigmoid_backward(grad, output)
    elif name == "tanh":
        grad = _aten.tanh_backward(grad, output)
    elif name == "relu":
        grad = _aten.threshold_backward(grad, output, 0)
    return grad


def activate_backward_at(name: str, values: Tensor, parameter: float, grad: Tensor) -> Tensor:
    """Carries `grad` back through any activation, given its input."""
    if name == "leaky_relu":
        grad = _aten.leaky_relu_backward(grad, values, parameter, self_is_result=False)
    elif name == "elu":
        grad = _aten.elu_backward(grad, parameter, 1, 1, is_result=False, self_or_result=values)
    elif name in ("gelu", "gelu_tanh"):
        grad = _aten.gelu_backward(grad, values, approximate="none" if name == "gelu" else "tanh")
    elif name == "silu":
        grad = _aten.silu_backward(grad, values)
    else:
        grad = activate_backward(name, activate(name, values), grad)
    return grad
