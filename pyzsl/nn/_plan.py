"""A generator as data: what is computed once for a sample, once for a class, and for each pair."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from pyzsl.ops._activations import activate


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight.to(inputs.dtype), self.bias.to(inputs.dtype))

    def __repr__(self) -> str:
        return f"Linear({self.weight.shape[1]}, {self.weight.shape[0]})"


Branch = Linear | Callable[[Tensor], Tensor]


class Step(NamedTuple):
    """One operation on a pair's row.

    "load" starts the row, and "add" and "multiply" change it, each from its `source`: `width`
    columns of the "sample" or the "class" terms from `start` on, or the "constant" `values`.
    "linear" applies `weight`, with `values` as its bias. "normalize" is a `LayerNorm` without
    weights, whose eps is `parameter`. Any other operation is an activation.
    """

    operation: str
    width: int  # of the row afterwards
    source: str = "constant"
    start: int = 0
    parameter: float = 0.0
    values: Tensor | None = None
    weight: Tensor | None = None

    def __call__(self, row: Tensor, sample_terms: Tensor, class_terms: Tensor) -> Tensor:
        if self.operation == "linear":
            assert self.weight is not None
            return linear(row, self.weight, self.values)
        if self.operation == "normalize":
            return layer_norm(row, [self.width], eps=self.parameter)
        if self.operation not in ("load", "add", "multiply"):
            return activate(self.operation, row, self.parameter)
        operand = self.values
        if operand is None:
            terms = sample_terms if self.source == "sample" else class_terms
            operand = terms[..., self.start : self.start + self.width]
        if self.operation == "load":
            return operand
        return row + operand if self.operation == "add" else row * operand

    def __repr__(self) -> str:
        if self.weight is not None:
            return f"Linear({self.weight.shape[1]}, {self.width})"
        if self.operation in ("load", "add", "multiply"):
            return f"{self.operation} {self.source}"
        if self.operation == "normalize":
            return "LayerNorm"
        return f"{self.operation}({self.parameter:g})" if self.parameter else self.operation


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How a gate computes its generator. Print it to see the path that it takes.

    Attributes:
        fused: whether the kernels compute all that depends on both the sample and the class.
        reason: what prevented that, or None.
    """

    # "layers", "module", "generator" or "prototypes": the way in which the gate was made.
    source: str
    # A fused plan gives each sample and each class a row of terms, and runs `steps` on each pair.
    sample_branch: Branch | None = None
    class_branch: Branch | None = None
    steps: tuple[Step, ...] = ()
    # Any other calls this on rows of latents and attributes.
    body: Callable[[Tensor, Tensor], Tensor] | None = None
    reason: str | None = None
    # A last layer that is linear stands apart from either, with its activation.
    head: Linear | None = None
    activation: str = "identity"
    # The shapes of one latent and of one class, and the dtype of classes, where they are known.
    latent_shape: tuple[int, ...] | None = None
    attribute_shape: tuple[int, ...] | None = None
    attribute_dtype: torch.dtype = torch.float32

    @property
    def fused(self) -> bool:
        return self.body is None

    def as_given(self, attributes: Tensor) -> Tensor:
        """A catalogue's float32 rows, in the shape and dtype that the generator takes."""
        if self.attribute_shape is not None:
            attributes = attributes.reshape(attributes.shape[0], *self.attribute_shape)
        return attributes.to(self.attribute_dtype)

    def sample_terms(self, z: Tensor) -> Tensor:
        return z if self.sample_branch is None else _terms(self.sample_branch, z)

    def class_terms(self, attributes: Tensor) -> Tensor:
        branch = self.class_branch
        if branch is None:
            return attributes
        return _terms(
            branch, attributes if isinstance(branch, Linear) else self.as_given(attributes)
        )

    def hidden(self, sample_terms: Tensor, class_terms: Tensor) -> Tensor:
        """[N, H], all before the head, for N pairs. The terms of a fused plan may broadcast."""
        if self.body is not None:
            return self.body(sample_terms, self.as_given(class_terms)).flatten(1).float()
        row = sample_terms
        for step in self.steps:
            row = step(row, sample_terms, class_terms)
        pairs = torch.broadcast_shapes(sample_terms.shape[:-1], class_terms.shape[:-1])
        return row.expand(*pairs, -1)

    def __call__(self, z: Tensor, attributes: Tensor) -> Tensor:
        """[N, D], for N latents and as many rows of a catalogue."""
        hidden = self.hidden(self.sample_terms(z), self.class_terms(attributes))
        return hidden if self.head is None else activate(self.activation, self.head(hidden))

    def __repr__(self) -> str:
        if not self.fused:
            return f"Not fused: {(self.reason or 'the generator is called as it is').rstrip('.')}."
        if self.sample_branch is None and self.class_branch is None:
            return "Fused: each class is a prototype, and nothing is generated."
        layers = [*self.steps, *([] if self.head is None else [self.head])]
        names = [*map(repr, layers), *([] if self.activation == "identity" else [self.activation])]
        return (
            f"Fused:\n  each sample: {self.sample_branch}\n  each class:  {self.class_branch}\n"
            f"  each pair:   {', '.join(names)}"
        )


def _terms(branch: Branch, inputs: Tensor) -> Tensor:
    # In float64, an offset of the inputs cancels against the bias without loss.
    exact = isinstance(branch, Linear) and not inputs.is_mps
    return branch(inputs.double() if exact else inputs).float()
