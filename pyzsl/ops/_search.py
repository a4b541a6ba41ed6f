"""The CPU's pruned search, which `CounterfactualGate` prepares and calls. See csrc/cpu/search.h."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyzsl.ops._library import operator
from pyzsl.ops._native import native
from pyzsl.ops._problem import Ranking

# Sums of 7-bit by 8-bit products must fit 32 bits.
MOST_INT8_HIDDEN = 1 << 17


class Panels(NamedTuple):
    """A generator's second layer, packed in the order in which the search visits its outputs."""

    packed: Tensor
    order: Tensor
    instruction_set: str
    precision: str

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor, order: Tensor, precision: str) -> "Panels":
        weight, layout = weight[order].float().contiguous(), (native.instruction_set(), precision)
        packed = weight.new_empty(native.panels_size(*layout, *weight.shape), dtype=torch.int32)
        native.pack_panels(*layout, weight, bias[order], packed, torch.get_num_threads())
        return cls(packed, order, *layout)


class Search(NamedTuple):
    x: Tensor
    sample_hidden: Tensor
    class_hidden: Tensor
    seen: Tensor
    activation: str
    negative_slope: float
    scale: float
    present: Tensor | None = None
    first: Tensor | None = None  # [B, M], likely classes
    rest: Tensor | None = None  # [B, M], the others to try; by default, all
    floor: Tensor | None = None  # [2, B], logits that other classes have already passed

    def run(self, panels: Panels, k: int) -> Ranking:
        return Ranking(*torch.ops.pyzsl.search(k, *panels, *self))


def _run(k: int, packed: Tensor, order: Tensor, name: str, precision: str, *rest: Any) -> Any:
    fields: list[Any] = [
        value.contiguous() if isinstance(value, Tensor) else value for value in rest
    ]
    search = Search(fields[0].index_select(1, order), *fields[1:])
    out = Ranking.empty(search.x, k, normalize=False)
    lists = out.logits.flatten(0, 1), out.classes.flatten(0, 1)
    native.search(name, precision, packed, search, *lists, torch.get_num_threads())
    return tuple(out)


operator(
    "search",
    "(SymInt k, Tensor packed, Tensor order, str instruction_set, str precision, Tensor x, "
    "Tensor sample_hidden, Tensor class_hidden, Tensor seen, str activation, "
    "float negative_slope, float scale, Tensor? present, Tensor? first, Tensor? rest, "
    "Tensor? floor) "
    "-> (Tensor, Tensor, Tensor)",
    _run,
    lambda k, packed, order, name, precision, x, *rest: tuple(Ranking.empty(x, k, False)),
)
