"""Seeded inputs, and settings that are put back afterwards."""

import os
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from pyzsl import ops
from pyzsl.ops._backends import obstacle
from pyzsl.ops._native import native
from tests.ops import reference

NARROW = (torch.bfloat16, torch.float16)
DTYPES = (torch.float32, *NARROW)
GPU_BACKENDS = ("torch", "triton", "cuda")
# Each hidden activation, and each output activation under both similarities.
VARIANTS = [
    {"hidden_activation": hidden, "activation": output, "metric": metric}
    for hidden, output, metric in [
        ("gelu", "sigmoid", "cosine"),
        ("silu", "identity", "cosine"),
        ("elu", "relu", "cosine"),
        ("leaky_relu", "tanh", "cosine"),
        ("relu", "sigmoid", "dot"),
        ("gelu_tanh", "identity", "dot"),
        ("tanh", "relu", "dot"),
        ("sigmoid", "tanh", "dot"),
        ("identity", "tanh", "sqeuclidean"),
        ("gelu", "identity", "sqeuclidean"),
    ]
]


def require(backend, device="cpu"):
    """Skips the test if the back end cannot run, unless PYZSL_REQUIRE_TOOLS forbids that."""
    if reason := obstacle(backend, torch.empty(0, device=device)):
        stop = pytest.fail if os.environ.get("PYZSL_REQUIRE_TOOLS") else pytest.skip
        stop(f"{backend} cannot run: {reason}")


def has_kernels(backend, hidden_activation="leaky_relu", metric="sqeuclidean", **_):
    """Whether the back end is documented to take these options."""
    plain = metric == "sqeuclidean" and hidden_activation in ("leaky_relu", "identity")
    return plain or backend != "cuda"


class Inputs(NamedTuple):
    x: Tensor
    sample_hidden: Tensor
    class_hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    def map(self, change):
        return Inputs(*(None if tensor is None else change(tensor) for tensor in self))

    def leaves(self, names=None):
        """The same memory, where the named tensors (or all of them) require gradients."""
        leaves = self.map(Tensor.detach)
        for name, leaf in leaves._asdict().items():
            if leaf is not None and (names is None or name in names):
                leaf.requires_grad_()
        return leaves


def _seeded(make, seed, *arguments):
    generator = torch.Generator("cpu").manual_seed(seed)
    return make(*arguments, generator=generator, device="cpu").to(torch.get_default_device())


def normal(*shape, seed=0):
    return _seeded(torch.randn, seed, shape)


def integers(low, high, *shape, seed=0):
    return _seeded(torch.randint, seed, low, max(high, low + 1), shape)


def make_seen(classes):
    return integers(0, 2, classes, seed=7).bool()


def make_inputs(samples=7, classes=13, hidden=37, outputs=21, *, dtypes=torch.float32, seed=0):
    """`dtypes` is one for all five tensors, or one for each."""
    values = (
        normal(samples, outputs, seed=seed + 1) / 2,
        normal(samples, hidden, seed=seed + 2),
        normal(classes, hidden, seed=seed + 3),
        normal(outputs, hidden, seed=seed + 4) / max(hidden, 1) ** 0.5,
        normal(outputs, seed=seed + 5) / 2,
    )
    dtypes = [dtypes] * 5 if isinstance(dtypes, torch.dtype) else dtypes
    return Inputs(*map(Tensor.to, values, dtypes))


def without_relu_jumps(inputs, negative_slope=0.2, hidden_activation="leaky_relu"):
    """Zeroes x where rounding could pick a ReLU's side: the gradient is then continuous there."""
    wide = inputs.map(Tensor.double)
    before = reference.generate(*wide[1:], "identity", negative_slope, hidden_activation)
    near = (before.abs() < max(1e-4, 4 * torch.finfo(inputs.weight.dtype).eps)).any(1)
    return inputs._replace(x=inputs.x.masked_fill(near, 0))


def with_gradients(function, inputs, names=None):
    """The result, then the gradients of a random weighting of it, by name."""
    leaves = inputs.leaves(names)
    result = function(*leaves)
    result.backward(normal(*result.shape, seed=9).to(result.dtype))
    gradients = {name: leaf.grad for name, leaf in leaves._asdict().items() if leaf is not None}
    return {"result": result.detach(), **gradients}


def run_everything(inputs, target, seen, **options):
    """The results and gradients of the three operations that generate."""
    return {
        "distance": with_gradients(lambda *a: ops.counterfactual_distance(*a, **options), inputs),
        "loss": with_gradients(lambda *a: ops.counterfactual_loss(*a, target, **options), inputs),
        "gate": vars(ops.counterfactual_gate(*inputs, seen, normalize=True, **options)),
    }


@contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def instruction_set(name):
    return setting(native.instruction_set, native.set_instruction_set, name)


def threads(count):
    return setting(torch.get_num_threads, torch.set_num_threads, count)


def matmul_precision(name):
    return setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, name)
