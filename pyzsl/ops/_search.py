"""The CPU's pruned search, which `CounterfactualGate` prepares and calls. See csrc/cpu/search.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from pyzsl._problem import Ranking
from pyzsl.ops._native import native

# Sums of 7-bit by 8-bit products must fit 32 bits.
MOST_INT8_HIDDEN = 1 << 17

# The `Step` and the `Linear` of pyzsl/nn/_plan.py, whose fields the native code reads by name.
StepFields: TypeAlias = Any
LayerFields: TypeAlias = tuple[Tensor, Tensor]


def rounded(values: Tensor) -> Tensor:
    return values.bfloat16().float()


class _Head(NamedTuple):
    weight: Tensor
    bias: Tensor


class Sieve(NamedTuple):
    """See csrc/cpu/sieve.h."""

    weights: Tensor
    offsets: Tensor
    error_per_length: float
    error: float


class Sieves(Protocol):
    def for_samples(self, x: Tensor, sample_terms: Tensor) -> Sieve: ...


class Screen(NamedTuple):
    """See csrc/cpu/screen.h."""

    network: "Network"
    error_per_step: list[float]
    error: float
    sieves: Sieves | None = None


class Network(NamedTuple):
    """A plan's steps and last layer, packed for this CPU."""

    packed: native.Network
    order: Tensor | None  # in which the search visits the last layer's outputs
    precision: str
    screen: Screen | None = None  # for a search of all classes, under the squared distance

    @classmethod
    def of(
        cls,
        steps: Sequence[StepFields],
        head: LayerFields | None,
        activation: str,
        order: Tensor | None,
        precision: str,
    ) -> "Network":
        if precision == "bfloat16":  # the kernels would cut a weight's last bits off
            steps = [s if s.weight is None else s._replace(weight=rounded(s.weight)) for s in steps]
            head = head and (rounded(head[0]), head[1])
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
        search, screen, threads = Search(*fields), network.screen, torch.get_num_threads()
        if screen is None or self.rest is not None:
            native.search(network.packed, search, *lists, threads)
        else:
            sieves = screen.sieves
            sieve = None if sieves is None else sieves.for_samples(self.x, self.sample_terms)
            native.screened_search(network.packed, search, screen, sieve, *lists, threads)
        return out
