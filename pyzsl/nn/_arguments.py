"""Checks what a user gives the gate, and converts it."""

from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from pyzsl import _checks
from pyzsl.nn._plan import Linear, Plan

_TILE, _USUAL = 1024, 1e6


def flags(values: Any, other: str, classes: Tensor) -> Tensor:
    seen = torch.as_tensor(values).to(classes.device)
    if seen.dim() == 0:
        seen = seen.expand(len(classes))
    if seen.numel() == 0:
        seen = seen.bool()  # an empty list has no dtype
    _checks.seen(seen, other, classes, len(classes))
    return seen


def rows(name: str, values: Any, device: torch.device) -> Tensor:
    """[C, A] in float32. They may share the caller's memory, until a `Catalogue` copies them."""
    found: Tensor = torch.as_tensor(values).detach()
    if not found.is_complex():
        found = found.to(device, torch.float32)
    _checks.tensor(name, found, "C, A")
    return found


def rows_for(plan: Plan, values: Any, device: torch.device) -> Tensor:
    """Likewise, from classes in the shape and dtype that the plan's generator takes."""
    shape = plan.attribute_shape
    if shape is None:
        return rows("attributes", values, device)
    given = torch.as_tensor(values).detach()
    if given.dim() == 0 or given.shape[1:] != shape:
        expected = ", ".join(map(str, ["C", *shape]))
        raise ValueError(f"attributes must have shape [{expected}], not {list(given.shape)}")
    found = rows("attributes", given.reshape(len(given), prod(shape)), device)
    integers = not plan.attribute_dtype.is_floating_point
    if integers and not (plan.as_given(found).cpu().double() == given.cpu().double()).all():
        raise ValueError(
            f"attributes must be integers of up to {1 << 24:,} that fit {plan.attribute_dtype}"
        )
    return found


def prior(values: Any, classes: Tensor) -> Tensor | None:
    """One logit, or one for each of the `classes`."""
    if values is None:
        return None
    found: Tensor = torch.as_tensor(values).detach()
    if not found.is_complex():
        found = found.to(classes.device, torch.float32)
    found = found.expand(len(classes)) if found.dim() == 0 else found
    _checks.tensor("prior", found, "C")
    _checks.sizes("prior", len(found), "entries", "seen", len(classes), "the number of classes")
    if not found.is_meta and len(wrong := (~(found < inf)).nonzero()):
        raise ValueError(
            f"prior must be finite or -inf, but entry {int(wrong[0])} is {float(found[wrong[0]])}"
        )
    return found


def allowed(values: Any, x: Tensor, device: torch.device, count: int | None) -> Tensor:
    """A mask of `count` classes, for all samples or with a row for each."""
    mask: Tensor = torch.as_tensor(values).to(device)
    _checks.tensor("allowed", mask, "B, C" if mask.dim() > 1 else "C", (torch.bool,))
    if count is not None:
        meaning = "the number of classes, with any that were removed"
        _checks.sizes("allowed", mask.shape[-1], "classes", "the gate", count, meaning)
    if mask.dim() == 2:
        _checks.sizes("allowed", len(mask), "rows", "x", len(x), "the batch size")
    return mask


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
            "attributes must be finite in float32, and so must any layer's sums of them, but "
            f"row {row} has {float(attributes[row, column]):g} in column {column}"
        )


def finite_outputs(plan: Plan, attributes: Tensor, present: Tensor | None, known: Tensor) -> None:
    """One class that a module turns into NaN would spoil the answer for every sample.

    The `known` classes show whether the latent that is tried is to blame instead.
    """
    if attributes.is_meta:
        return
    assert plan.latent_shape is not None
    random = torch.Generator("cpu").manual_seed(0)
    z = torch.rand(1, *plan.latent_shape, generator=random, device="cpu").to(attributes.device)

    def are_finite(rows: Tensor) -> Tensor:
        return plan(z.repeat_interleave(len(rows), 0), rows).isfinite().all(1)

    every = torch.arange(len(attributes), device=attributes.device)
    for classes in (every if present is None else every[present]).split(_TILE):
        rows = attributes[classes]
        try:
            if plan.fused and len(rows):  # whose steps keep terms of a usual size finite
                terms = rows if isinstance(plan.class_branch, Linear) else plan.class_terms(rows)
                unusual = ~(terms.abs() < _USUAL).all(1)
                classes, rows = classes[unusual], rows[unusual]
            wrong = classes[~are_finite(rows)] if len(rows) else classes
        except IndexError as error:
            raise IndexError(
                f"attributes holds a class that the generator lacks: {error}"
            ) from None
        if len(wrong) and len(known) and are_finite(known).any():
            raise ValueError(
                f"the generator makes NaN or infinity of row {int(wrong[0])} of attributes"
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


def no_latents(name: str, z: Any, other: str) -> None:
    """Prototypes ignore latents, but not what has taken their place by mistake."""
    if z is not None and not (isinstance(z, Tensor) and z.is_floating_point()):
        found = z.dtype if isinstance(z, Tensor) else type(z).__name__
        raise TypeError(f"{name} must be None for prototypes, not {found}; give {other}= by name")


def batch(name: str, value: Tensor, axes: str, gate: Tensor, *, any_shape: bool) -> None:
    """`gate` is any of the gate's tensors."""
    flat = (
        value.flatten(1) if any_shape and isinstance(value, Tensor) and value.dim() > 2 else value
    )
    _checks.tensor(name, flat, axes)
    _checks.device(name, value, "the gate", gate)
