"""What every back end is given, and the outputs that it fills. `ops` and `kernels` share it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# As in `torch.nn.functional.normalize`, a shorter row is divided by this and not by its length.
LEAST_LENGTH = 1e-12


def result_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


class Problem(NamedTuple):
    """A generator, its samples, and the classes that each sample tries."""

    x: Tensor
    sample_hidden: Tensor
    class_hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    candidates: Tensor | None
    packed: Tensor | None  # `weight` in the CPU kernels' layout, if it was prepared
    activation: str
    negative_slope: float  # the hidden activation's parameter, which for ELU is alpha
    hidden_activation: str = "leaky_relu"
    metric: str = "sqeuclidean"

    @property
    def shape(self) -> tuple[int, int]:
        """Samples, and slots for each: one for every class, or for every candidate."""
        slots = self.class_hidden.shape[0] if self.candidates is None else self.candidates.shape[1]
        return self.x.shape[0], slots

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        return self[:5]

    @property
    def functions(self) -> tuple[str, str, str]:
        """The options that decide which kernels run."""
        return self.hidden_activation, self.activation, self.metric

    def new_result(self, *shape: int) -> Tensor:
        return self.x.new_empty(shape, dtype=result_dtype(self.x))

    def new_gradients(self, needs: Sequence[bool]) -> list[Tensor | None]:
        return [
            self.new_result(*tensor.shape).zero_() if needed and tensor is not None else None
            for tensor, needed in zip(self.differentiable, needs, strict=True)
        ]


# A problem, or logits that are only to be ranked.
Work = Problem | Tensor


def operand_of(work: Work) -> Tensor:
    """The tensor whose device and dtype decide which kernels can run."""
    return work.weight if isinstance(work, Problem) else work


class Ranking(NamedTuple):
    """Each sample's k best seen classes and k best unseen ones, padded with -inf and -1.

    A sample with a NaN logit has NaN and -1 throughout.
    """

    logits: Tensor  # [2, B, k], the seen side first
    classes: Tensor  # [2, B, k]
    normalizer: Tensor  # [2, B] or, if not wanted, [0, B]: the peak logit, and the log of the rest

    @classmethod
    def empty(cls, samples: Tensor, k: int, normalize: bool) -> "Ranking":
        count, dtype = samples.shape[0], result_dtype(samples)
        return cls(
            samples.new_empty((2, count, k), dtype=dtype),
            samples.new_empty((2, count, k), dtype=torch.int64),
            samples.new_empty((2 if normalize else 0, count), dtype=dtype),
        )
