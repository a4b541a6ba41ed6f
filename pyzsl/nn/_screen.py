"""Prepares the screen of the pruned search, and bounds its error. See csrc/cpu/screen.h."""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor
from torch.linalg import vector_norm

from pyzsl.nn._plan import Linear, Plan, Step
from pyzsl.ops._native import native
from pyzsl.ops._search import Network, Screen

# No rounded row is more steps long.
_LONGEST = 2**15
# float32's relative error in one operation, and a bound on that of the few others beside a
# product's sum, an activation among them.
_UNIT, _OTHERS = 2**-24, 2**-18
# Beyond the root of any sum of squares that underflow.
UNDERFLOW = 1e-16
# The steepest slope of each activation, unless its parameter is steeper.
_SLOPES = {
    "identity": 1, "relu": 1, "leaky_relu": 1, "elu": 1, "tanh": 1, "sigmoid": 0.25,
    "gelu": 1.13, "gelu_tanh": 1.13, "silu": 1.1,
}  # fmt: skip
# These err only in proportion to their input.
_STRAIGHT = "identity", "relu", "leaky_relu"


def screen_of(network: Network, plan: Plan, classes: int) -> Screen:
    """The best for the plan's `network` that its precision and this CPU allow."""
    layers = _last_layers(plan)
    widths = [layer.weight.shape[1] for layer, _ in layers]
    rounds = network.precision == "float32" and native.has_int16()
    if not rounds or max(widths) > native.MOST_INT16_WIDTH:
        return Screen(network, [0], UNDERFLOW)
    steps = plan.steps if len(layers) > 1 else [Step("load", widths[-1], "class")]
    rounded = Network.of(steps, plan.head, plan.activation, network.order, "int16")
    return Screen(rounded, *_errors(layers, classes))


def _last_layers(plan: Plan) -> list[tuple[Linear, Step]]:
    """Those to round, with their activations: all if nothing else lies between, or the head."""
    assert plan.head is not None
    layers: list[tuple[Linear, Step]] = []
    for step in plan.steps:
        if step.weight is not None:
            assert step.values is not None
            layers.append((Linear(step.weight, step.values), Step("identity", 0)))
        elif layers and step.operation in _SLOPES and layers[-1][1].operation == "identity":
            layers[-1] = layers[-1][0], step
        elif layers:
            layers.clear()
            break
    return [*layers, (plan.head, Step(plan.activation, 0))]


def _errors(layers: Sequence[tuple[Linear, Step]], classes: int) -> tuple[list[float], float]:
    """How far the outputs in int16 can lie from those in float32, as `Screen` takes it.

    A layer turns the rounded h + dh into (W + dW) (h + dh), which is off by at most
    |W| |dh| + |dW| |h + dh|. Each later layer and activation stretches that by at most its slope.
    """
    per_step, constant, gain = [], UNDERFLOW, 1.0
    for (weight, bias), activation in reversed(layers):
        outputs, inputs = weight.shape
        gain *= max(_SLOPES[activation.operation], abs(activation.parameter))
        rounded = torch.empty(weight.shape, dtype=torch.float32, device="cpu")
        native.round_to_int16(weight.contiguous(), rounded)
        # A product of two such matrices may cost no more than a few samples' search.
        products = min(2, 8 * classes // max(1, min(outputs, inputs)))
        in_float32 = float32_error(weight)
        stretch = spectral_bound(weight, products)
        of_weights = spectral_bound(rounded.sub_(weight), min(1, products)) + in_float32
        per_step.append(gain * (stretch * sqrt(inputs) / 2 + of_weights * _LONGEST))
        floor = 0 if activation.operation in _STRAIGHT else sqrt(outputs)
        constant += gain * (bias_error(bias) + _OTHERS * floor + UNDERFLOW)
        gain *= stretch + in_float32
    return per_step[::-1], constant


def float32_error(weight: Tensor) -> float:
    """The most by which float32 moves a layer's outputs, for inputs of length 1."""
    return (1.01 * weight.shape[1] * _UNIT + _OTHERS) * spectral_bound(weight, 0)


def bias_error(bias: Tensor) -> float:
    """What its bias adds to that."""
    return _OTHERS * spectral_bound(bias, 0)


def spectral_bound(matrix: Tensor, products: int) -> float:
    """At least the largest singular value, and the closer the more `products` it may take.

    |M|² = |M Mᵀ|, and the Frobenius norm is no less than either.
    """
    size = float(vector_norm(matrix, dtype=torch.float64))
    if products == 0 or not 0 < size < torch.inf:
        return size
    # In float64, which no setting of PyTorch makes coarser.
    wide = (matrix if len(matrix) <= matrix.shape[1] else matrix.T).double() / size
    return size * sqrt(spectral_bound(wide @ wide.T, products - 1))
