"""The gate for one fixed prototype per class."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl.nn._outputs import concatenate
from pyzsl.ops import GateOutput, topk_gate

# Logits held at once.
_BLOCK = 1 << 24


class Prototypes(NamedTuple):
    """Held about their centre, where |x|² - 2 x·p + |p|² cancels least."""

    centre: Tensor
    offsets: Tensor
    squares: Tensor

    @classmethod
    def of(cls, prototypes: Tensor) -> "Prototypes":
        centre = prototypes.nanmean(0).nan_to_num()
        offsets = prototypes - centre
        return cls(centre, offsets, offsets.square().sum(1))

    def distances(self, x: Tensor) -> Tensor:
        x = x - self.centre
        partial = torch.addmm(self.squares, x, self.offsets.T, alpha=-2)
        return partial.add_(x.square().sum(1, keepdim=True)).clamp_(min=0)

    def gate(
        self, x: Tensor, seen: Tensor, k: int, scale: float, margin: float, normalize: bool = False
    ) -> GateOutput:
        blocks = (self.distances(rows) for rows in x.split(max(1, _BLOCK // max(1, len(seen)))))
        return concatenate(
            [
                topk_gate(d.mul_(-scale), seen, k=k, margin=margin, normalize=normalize)
                for d in blocks
            ]
        )
