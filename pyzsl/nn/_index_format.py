"""A shortlist's index as named tensors, so that loading it generates nothing again."""

from collections.abc import Mapping
from math import inf

import torch
from torch import Tensor

from pyzsl import _checks
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._cells import Cells
from pyzsl.nn._index import Index, _Components
from pyzsl.nn._layers import copy
from pyzsl.nn._tables import Table

# The axes of each: C classes, A attributes, N anchors, J centres, D outputs and R components.
_AXES = {
    "means": "J, D",
    "basis": "J, D, R",
    "grams": "J, R, R",
    "anchors": "N, A",
    "anchored": "J, D",
    "rows": "C, R + J",
    "far": "1",
    "checksum": "1",
}
_PREFIX = "shortlist."
# A huge catalogue's index has these as well.
_CELLS = tuple(f"{_PREFIX}cells.{name}" for name in Cells._fields)
NAMES = (*(_PREFIX + name for name in _AXES), *_CELLS)


def _checksum(catalogue: Catalogue) -> Tensor:
    """[1], of the classes in their order."""
    prints = catalogue.prints
    return (prints * torch.arange(1, 2 * len(prints) + 1, 2, device=prints.device)).sum()[None]


def tensors_of(index: Index | None, catalogue: Catalogue) -> dict[str, Tensor]:
    if index is None:
        return {}
    own = index.components._asdict() | {"rows": index.rows, "checksum": _checksum(catalogue)}
    own["far"] = torch.tensor([own["far"]], dtype=torch.float64, device="cpu")
    cells = dict(zip(_CELLS, index.cells, strict=True)) if index.cells else {}
    return {_PREFIX + name: own[name] for name in _AXES} | cells


def _check_shapes(own: Mapping[str, Tensor], catalogue: Catalogue, centres: int) -> None:
    _checks.tensor(f"{_PREFIX}basis", own["basis"], _AXES["basis"])
    _checks.tensor(f"{_PREFIX}anchors", own["anchors"], _AXES["anchors"])
    sizes = dict(zip("CADR", [*catalogue.attributes.shape, *own["basis"].shape[1:]], strict=True))
    sizes |= {"J": centres, "R + J": sizes["R"] + centres, "N": len(own["anchors"]), "1": 1}
    for name, tensor in own.items():
        shape = [sizes[axis] for axis in _AXES[name].split(", ")]
        if list(tensor.shape) != shape:
            raise ValueError(
                f"size mismatch for {_PREFIX}{name}: the gate takes {shape}, "
                f"not {list(tensor.shape)}"
            )


def _cells_of(tensors: Mapping[str, Tensor], catalogue: Catalogue) -> Cells:
    for name in _CELLS:
        _checks.tensor(name, tensors[name], "N", (torch.int64,))
    cells = Cells(*(tensors[name].to("cpu", copy=True).contiguous() for name in _CELLS))
    cells.check(len(catalogue))
    return cells


def index_of(
    tensors: Mapping[str, Tensor], catalogue: Catalogue, centres: Tensor, metric: str
) -> Index | None:
    """A copy of the saved index. None if there is none, or if it is of other classes."""
    own = {name: tensors[_PREFIX + name] for name in _AXES if _PREFIX + name in tensors}
    if not own or len(centres) == 0 or centres.is_meta:
        return None
    divided = any(name in tensors for name in _CELLS)
    if absent := [
        name for name in NAMES if name not in tensors and (divided or name not in _CELLS)
    ]:
        raise ValueError(f"the shortlist's table lacks {', '.join(absent)}")
    if own["checksum"].tolist() != _checksum(catalogue).tolist():
        return None
    _check_shapes(own, catalogue, len(centres))
    del own["checksum"]
    far, device = float(own.pop("far")), centres.device
    table = Table.holding(own.pop("rows").detach().to(device, torch.float32))
    components = _Components(centres, far=far, **{n: copy(t, device) for n, t in own.items()})
    index = Index(
        components, table, metric, cells=_cells_of(tensors, catalogue) if divided else None
    )
    if index.rows.numel() and not all(-inf < end < inf for end in index.rows.aminmax()):
        raise ValueError(f"{_PREFIX}rows must be finite, but holds NaN or infinity")
    return index.noting_far(0)
