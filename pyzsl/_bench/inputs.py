"""Seeded random inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._bench.cases import DTYPES, Case

K = 10
NEGATIVE_SLOPE = 0.2


class Operands(NamedTuple):
    """The five tensors of `counterfactual_distance`."""

    x: Tensor
    sample_hidden: Tensor
    class_hidden: Tensor
    weight: Tensor
    bias: Tensor

    def to(self, dtype: torch.dtype, device: torch.device | None = None) -> "Operands":
        return Operands(*(tensor.to(device, dtype) for tensor in self))

    def part(self, samples: slice | Tensor, classes: slice) -> "Operands":
        return self._replace(
            x=self.x[samples],
            sample_hidden=self.sample_hidden[samples],
            class_hidden=self.class_hidden[classes],
        )

    @property
    def scale(self) -> float:
        """Keeps the softmax broad: a peaked one gives denormal gradients, which slow a CPU."""
        return float(len(self.weight) ** -0.5)


def _random() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def operands(case: Case) -> Operands:
    (b, c, h, d), random = case.shape, _random()
    return Operands(
        torch.rand(b, d, generator=random),
        torch.randn(b, h, generator=random),
        torch.randn(c, h, generator=random),
        torch.randn(d, h, generator=random).mul_(h**-0.5),
        torch.randn(d, generator=random),
    ).to(DTYPES[case.dtype], case.device)


def logits(case: Case) -> Tensor:
    return torch.randn(case.shape[:2], generator=_random()).to(case.device, DTYPES[case.dtype])


def target(case: Case) -> Tensor:
    samples, classes = case.shape[:2]
    return torch.randint(classes, (samples,), generator=_random()).to(case.device)


def seen(case: Case) -> Tensor:
    return torch.rand(case.shape.classes, generator=_random()).to(case.device) < 0.5
