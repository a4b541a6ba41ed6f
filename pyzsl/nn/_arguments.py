"""Checks what a user gives the gate, and converts it."""

from typing import Any

import torch
from torch import Tensor

from pyzsl.ops import _checks


def flags(values: Any, other: str, classes: Tensor) -> Tensor:
    seen = torch.as_tensor(values).to(classes.device)
    if seen.dim() == 0:
        seen = seen.expand(len(classes))
    if seen.numel() == 0:
        seen = seen.bool()  # an empty list has no dtype
    _checks.seen(seen, other, classes, len(classes))
    return seen


def classes(values: Any, seen: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """These may share the caller's memory, until a `Catalogue` copies them."""
    attributes = torch.as_tensor(values).detach()
    if not attributes.is_complex():
        attributes = attributes.to(device, torch.float32)
    _checks.tensor("attributes", attributes, "C, A")
    return attributes, flags(seen, "attributes", attributes)


def finite(attributes: Tensor, largest: Tensor | None, present: Tensor | None = None) -> None:
    """`largest` [A] is what the first layer can take, if it is known."""
    if attributes.is_meta or attributes.numel() == 0:
        return
    limit = torch.finfo(torch.float32).max if largest is None else largest
    # The usual case needs no table as large as the attributes.
    if (torch.stack(attributes.aminmax()).abs().max() <= limit).all():
        return
    fine = attributes.abs() <= limit
    if present is not None:
        fine |= ~present[:, None]
    if fine.count_nonzero() < fine.numel():
        row, column = (~fine).nonzero()[0].tolist()
        raise ValueError(
            "attributes must be finite in float32, and so must the layers' sums of them, but "
            f"row {row} has {float(attributes[row, column]):g} in column {column}"
        )


def indices(name: str, values: Any, present: Tensor) -> Tensor:
    """Classes that have not been removed."""
    found: Tensor = torch.atleast_1d(torch.as_tensor(values).to(present.device))
    if found.numel() == 0 or found.dtype in (torch.int16, torch.int32):
        found = found.long()
    _checks.tensor(name, found, "N", (torch.int64,))
    _checks.index_range(name, found, 0, len(present))
    if len(removed := found[~present[found]]):
        raise IndexError(f"{name} holds class {int(removed[0])}, which has been removed")
    return found


def batch(name: str, value: Tensor, axes: str, gate: Tensor, *, any_shape: bool) -> None:
    """`gate` is any of the gate's tensors."""
    flat = (
        value.flatten(1) if any_shape and isinstance(value, Tensor) and value.dim() > 2 else value
    )
    _checks.tensor(name, flat, axes)
    _checks.device(name, value, "the gate", gate)
