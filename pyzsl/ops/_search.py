"""The CPU's pruned search, which `CounterfactualGate` prepares and calls. See csrc/cpu/search.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pyzsl.ops._native import native
from pyzsl.ops._problem import Ranking

# Sums of 7-bit by 8-bit products must fit 32 bits.
MOST_INT8_HIDDEN = 1 << 17

# The `Step` and the `Linear` of pyzsl/nn/_plan.py, whose fields the native code reads by name.
StepFields: TypeAlias = tuple[Any, ...]
LayerFields: TypeAlias = tuple[Tensor, Tensor]


class _Head(NamedTuple):
    weight: Tensor
    bias: Tensor


class Network(NamedTuple):
    """A plan's steps and last layer, packed for this CPU."""

    packed: native.Network
    order: Tensor | None  # in which the search visits the last layer's outputs
    precision: str

    @classmethod
    def of(
        cls,
        steps: Sequence[StepFields],
        head: LayerFields | None,
        activation: str,
        order: Tensor | None,
        precision: str,
    ) -> "Network":
        if head is not None:
            head = _Head(*((t if order is None else t[order]).contiguous() for t in head))
        layout = native.instruction_set(), precision
        packed = native.Network(*layout, steps, head, activation, torch.get_num_threads())
        return cls(packed, order, precision)


class Search(NamedTuple):
    x: Tensor  # for the cosine, at length 1
    sample_terms: Tensor
    class_terms: Tensor
    seen: Tensor
    scale: float
    metric: str = "sqeuclidean"
    prior: Tensor | None = None
    present: Tensor | None = None
    first: Tensor | None = None  # [B, M], likely classes
    rest: Tensor | None = None  # [B, M], the others to try; by default, all
    floor: Tensor | None = None  # [2, B], logits that other classes have already passed

    def run(self, network: Network, k: int) -> Ranking:
        x = self.x if network.order is None else self.x.index_select(1, network.order)
        fields: list[Any] = [
            value.resolve_neg().contiguous() if isinstance(value, Tensor) else value
            for value in (x, *self[1:])
        ]
        out = Ranking.empty(x, k, normalize=False)
        lists = out.logits.flatten(0, 1), out.classes.flatten(0, 1)
        native.search(network.packed, Search(*fields), *lists, torch.get_num_threads())
        return out
