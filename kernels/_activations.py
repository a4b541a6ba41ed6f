"""The activations and their derivatives, in Triton. A NaN passes through each.

PARAMETER is the leaky ReLU's negative slope, or ELU's alpha. Only when it is a constant does Triton
form the hidden layer in the tensor cores' own layout.
"""

from math import e, log2, pi, sqrt

import triton
import triton.language as tl

from ._interpreter import reciprocal

_LOG2_E = tl.constexpr(log2(e))
_MINUS_LOG2_E = tl.constexpr(-log2(e))
_SQRT_HALF = tl.constexpr(sqrt(0.5))
_PEAK_DENSITY = tl.constexpr(1 / sqrt(2 * pi))
# GELU's tanh form is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = tl.constexpr(sqrt(8 / pi))
_CUBIC = tl.constexpr(sqrt(8 / pi) * 0.044715)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Half the instructions of tl.sigmoid, which takes care of subnormal results."""
    return reciprocal(1 + tl.exp2(x * _MINUS_LOG2_E))


@triton.jit
def _exp_minus_one(x: tl.tensor) -> tl.tensor:
    """For x <= 0. Near zero the subtraction would cancel, and Taylor's series takes over."""
    rest = 1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320)))
    rest = 1 / 2 + x * (1 / 6 + x * (1 / 24 + x * rest))
    return tl.where(x > -0.5, x + x * x * rest, tl.exp2(x * _LOG2_E) - 1)


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)


@triton.jit
def _gated_slope(logit: tl.tensor, growth: tl.tensor) -> tl.tensor:
    """The derivative of x * sigmoid(logit), where `growth` is x times the logit's derivative."""
    gate = _sigmoid(logit)
    spread = gate * (1 - gate)
    return gate + tl.where(spread == 0, 0.0, growth * spread)  # `growth` may have overflowed


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, PARAMETER: tl.constexpr) -> tl.tensor:
    if NAME == "leaky_relu":
        x = tl.where(x > 0, x, x * PARAMETER)
    elif NAME == "sigmoid":
        x = _sigmoid(x)
    elif NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "tanh":
        below = _exp_minus_one(-2 * tl.abs(x))
        x = tl.where(x > 0, -below, below) * reciprocal(2 + below)
    elif NAME == "elu":
        x = tl.where(x > 0, x, _exp_minus_one(x) * PARAMETER)
    elif NAME == "gelu":
        x *= _normal_cdf(x)
    elif NAME == "gelu_tanh":
        x *= _sigmoid(x * (x * x * _CUBIC + _LINEAR))
    elif NAME == "silu":
        x *= _sigmoid(x)
    else:
        tl.static_assert(NAME == "identity")
    return x


@triton.jit
def activate_backward(grad: tl.tensor, output: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Carries `grad` back through an activation that may end a generator, given its output."""
    if NAME == "sigmoid":
        grad *= output * (1 - output)
    elif NAME == "relu":
        grad = tl.where(output <= 0, 0.0, grad)
    elif NAME == "tanh":
        grad *= 1 - output * output
    else:
        tl.static_assert(NAME == "identity")
    return grad


@triton.jit
def activate_backward_at(
    grad: tl.tensor, x: tl.tensor, NAME: tl.constexpr, PARAMETER: tl.constexpr
) -> tl.tensor:
    """Carries `grad` back through any activation, given its input."""
    if NAME == "leaky_relu":
        grad = tl.where(x > 0, grad, grad * PARAMETER)
    elif NAME == "elu":
        grad = tl.where(x > 0, grad, grad * PARAMETER * tl.exp2(x * _LOG2_E))
    elif NAME == "gelu":
        grad *= _normal_cdf(x) + x * _PEAK_DENSITY * tl.exp2(0.5 * x * x * _MINUS_LOG2_E)
    elif NAME == "gelu_tanh":
        cubic = x * x * _CUBIC
        grad *= _gated_slope(x * (cubic + _LINEAR), x * (3 * cubic + _LINEAR))
    elif NAME == "silu":
        grad *= _gated_slope(x, x)
    else:
        grad = activate_backward(grad, activate(x, NAME, PARAMETER), NAME)
    return grad
