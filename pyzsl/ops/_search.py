"""The CPU's pruned search, which `CounterfactualGate` prepares and calls. See csrc/cpu/search.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pyzsl.ops._native import native
from pyzsl.ops._problem import Ranking

# Sums of 7-bit by 8-bit products must fit 32 bits.
MOST_INT8_HIDDEN = 1 << 17
# The most principal directions that a rotation begins with.
_DIRECTIONS = 64

# The `Step` and the `Linear` of pyzsl/nn/_plan.py, whose fields the native code reads by name.
StepFields: TypeAlias = tuple[Any, ...]
LayerFields: TypeAlias = tuple[Tensor, Tensor]


class _Head(NamedTuple):
    weight: Tensor
    bias: Tensor


class Rotation(NamedTuple):
    """An orthonormal basis of the outputs, as the reflections that `torch.geqrf` gives."""

    reflections: Tensor  # in float64
    factors: Tensor

    @classmethod
    def principal(cls, points: Tensor) -> "Rotation":
        """It begins with the directions in which the `points` [N, D] vary most."""
        points = points.nan_to_num(0, 0, 0).double()
        offsets = points - points.mean(0)
        weights = torch.linalg.eigh(offsets @ offsets.T)[1].flip(1)[:, :_DIRECTIONS]
        return cls(*torch.geqrf(offsets.T @ weights))

    def __call__(self, rows: Tensor) -> Tensor:
        turned = torch.ormqr(*self, rows.double(), left=False).float()
        return turned.where(turned.isfinite(), rows)  # an infinity must not become NaN

    def of_layer(self, layer: LayerFields) -> LayerFields:
        return self(layer[0].T).T.contiguous(), self(layer[1][None])[0]


class Screen(NamedTuple):
    """See csrc/cpu/screen.h."""

    network: "Network"
    error_per_step: list[float]
    error: float


class Network(NamedTuple):
    """A plan's steps and last layer, packed for this CPU."""

    packed: native.Network
    order: Tensor | None  # in which the search visits the last layer's outputs
    precision: str
    rotation: Rotation | None = None  # which the last layer has been given, in place of an order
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
        if head is not None:
            head = _Head(*((t if order is None else t[order]).contiguous() for t in head))
        layout = native.instruction_set(), precision
        packed = native.Network(*layout, steps, head, activation, torch.get_num_threads())
        return cls(packed, order, precision)

    def as_output(self, x: Tensor) -> Tensor:
        """Samples in the last layer's own coordinates."""
        if self.rotation is not None:
            return self.rotation(x).contiguous()
        return x.resolve_neg().contiguous() if self.order is None else x.index_select(1, self.order)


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
        x, screen = network.as_output(self.x), network.screen
        fields: list[Any] = [
            value.resolve_neg().contiguous() if isinstance(value, Tensor) else value
            for value in (x, *self[1:])
        ]
        out = Ranking.empty(x, k, normalize=False)
        lists = out.logits.flatten(0, 1), out.classes.flatten(0, 1)
        search, threads = Search(*fields), torch.get_num_threads()
        if screen is None or self.rest is not None:
            native.search(network.packed, search, *lists, threads)
        else:
            same = screen.network.rotation is network.rotation
            screened = search.x if same else screen.network.as_output(self.x)
            native.screened_search(network.packed, search, screen, screened, *lists, threads)
        return out
