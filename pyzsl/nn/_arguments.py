"""Checks what a user gives the gate, and converts it."""

from typing import Any

import torch
from torch import Tensor, nn

from pyzsl.nn._fused import Layers
from pyzsl.ops import _checks
from pyzsl.ops._search import MOST_INT8_HIDDEN


def copy(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy made in inference mode could not be loaded into later.
    with torch.inference_mode(False):
        return tensor.detach().to(
            device, torch.float32, copy=True, memory_format=torch.contiguous_format
        )


def layer(name: str, value: nn.Linear | None) -> tuple[Tensor, Tensor]:
    if not isinstance(value, nn.Linear):
        raise TypeError(f"{name} must be a torch.nn.Linear, not {type(value).__name__}")
    weight = value.weight
    return weight, weight.new_zeros(len(weight)) if value.bias is None else value.bias


def layers(
    fc1: nn.Linear | None, fc2: nn.Linear | None, attributes: Tensor, first: bool, precision: str
) -> Layers:
    """Copies, on the attributes' device. `first` says whether `fc1` reads those first."""
    (joint, hidden_bias), (weight, bias) = layer("fc1", fc1), layer("fc2", fc2)
    (hidden, inputs), width = joint.shape, attributes.shape[1]
    _checks.sizes("fc2", weight.shape[1], "inputs", "fc1", hidden, "the generator's hidden width")
    if width > inputs:
        raise ValueError(f"attributes has {width} columns but fc1 has only {inputs} inputs")
    if precision == "int8" and hidden > MOST_INT8_HIDDEN:
        raise ValueError(f"int8 takes at most {MOST_INT8_HIDDEN} hidden units, not {hidden}")
    if first:
        attribute_weight, latent_weight = joint.split([width, inputs - width], dim=1)
    else:
        latent_weight, attribute_weight = joint.split([inputs - width, width], dim=1)
    values = latent_weight, attribute_weight, hidden_bias, weight, bias
    return Layers(*(copy(value, attributes.device) for value in values))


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
