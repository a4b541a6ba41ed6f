"""A plan's saved form: a description that JSON can hold, and named tensors.

Both may come from a file and end up in native code, so reading them checks everything.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyzsl import _checks
from pyzsl.nn._copied import Copied, copy_of, tensors_of
from pyzsl.nn._plan import Branch, Linear, Plan, Step
from pyzsl.nn._program import DTYPES, Call, Program
from pyzsl.ops._activations import ACTIVATIONS, HIDDEN_ACTIVATIONS

_VERSION = 1
_SOURCES = "layers", "module", "generator", "prototypes"
_OPERANDS = "load", "add", "multiply"
_PARTS = "sample_branch", "class_branch", "body", "head"
_LARGEST = 2**31 - 1
_FLOAT32_MAX = torch.finfo(torch.float32).max

T = TypeVar("T")


def _layout(tensor: Tensor) -> dict[str, Any]:
    # An infinity may be meant, as in a mask for attention.
    finite = tensor.is_meta or not tensor.is_floating_point() or bool(tensor.isfinite().all())
    return {"shape": list(tensor.shape), "dtype": str(tensor.dtype), "finite": finite}


def _part(name: str, part: object, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
    """The description of a branch, a body or a head, whose tensors go into `tensors`."""
    if part is None:
        return None
    if isinstance(part, Linear):
        tensors |= {f"{name}.weight": part.weight, f"{name}.bias": part.bias}
        return {"kind": "linear"}
    if isinstance(part, Program):
        own = {str(place): constant for place, constant in enumerate(part.constants)}
        fields: dict[str, Any] = {
            "kind": "program",
            "calls": [call.encoded() for call in part.calls],
        }
    elif isinstance(part, Copied):
        own = {key: tensor.detach() for key, tensor in tensors_of(part.module).items()}
        fields = {"kind": "copied", "most_rows": part.most_rows, "least_rows": part.least_rows}
    else:
        return {"kind": "callable"}
    tensors |= {f"{name}.{key}": tensor for key, tensor in own.items()}
    return fields | {"width": part.width, "tensors": {key: _layout(t) for key, t in own.items()}}


def flattened(plan: Plan) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The tensors are the plan's own, which nobody may write to."""
    tensors: dict[str, Tensor] = {}
    description: dict[str, Any] = {
        name: _part(name, getattr(plan, name), tensors) for name in _PARTS
    }
    steps = []
    for place, step in enumerate(plan.steps):
        fields = step._asdict()
        for name in ("values", "weight"):
            if (tensor := fields.pop(name)) is not None:
                tensors[f"steps.{place}.{name}"] = tensor
        steps.append(fields)
    return description | {
        "version": _VERSION,
        "source": plan.source,
        "steps": steps,
        "reason": plan.reason,
        "activation": plan.activation,
        "latent_shape": None if plan.latent_shape is None else list(plan.latent_shape),
        "attribute_shape": None if plan.attribute_shape is None else list(plan.attribute_shape),
        "attribute_dtype": str(plan.attribute_dtype),
    }, tensors


def _typed(name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"a plan's {name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def _field(fields: Any, name: str) -> Any:
    if name not in _typed("description", fields, dict):
        raise ValueError(f"a plan's description lacks {name!r}")
    return fields[name]


def _count(fields: Any, name: str, least: int) -> int:
    return _checks.integer(f"a plan's {name}", _field(fields, name), least, _LARGEST)


def _chosen(fields: Any, name: str, options: Any) -> str:
    _checks.choice(f"a plan's {name}", value := _field(fields, name), options)
    return str(value)


def _shape(fields: Any, name: str) -> tuple[int, ...] | None:
    if (sizes := _field(fields, name)) is None:
        return None
    label = f"a size in a plan's {name}"
    return tuple(_checks.integer(label, size, 0, _LARGEST) for size in _typed(name, sizes, list))


class _Reader:
    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device, opaque: Any) -> None:
        self.unread, self.device, self.opaque = dict(tensors), device, opaque

    def tensor(
        self,
        name: str,
        shape: tuple[int | None, ...],
        dtype: torch.dtype = torch.float32,
        finite: bool = True,
    ) -> Tensor:
        """A copy. A size of None in `shape` may be any."""
        if name not in self.unread:
            raise ValueError(f"a plan's tensor {name} is missing")
        saved = _typed(name, self.unread.pop(name), Tensor)
        floats = dtype.is_floating_point and saved.is_floating_point()
        if saved.layout != torch.strided or not (floats or saved.dtype == dtype):
            raise TypeError(f"{name} must be a dense tensor of {dtype}, not {saved.dtype}")
        sizes = zip(shape, saved.shape, strict=False)
        if saved.dim() != len(shape) or any(size not in (None, found) for size, found in sizes):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(
                f"size mismatch for {name}: the plan takes [{expected}], not {list(saved.shape)}"
            )
        if saved.is_meta and self.device.type != "meta":
            raise ValueError(f"{name} is on the meta device and has no values")
        copy = saved.detach().to(
            self.device, dtype, copy=True, memory_format=torch.contiguous_format
        )
        if floats and finite and not copy.is_meta and not copy.isfinite().all():
            raise ValueError(f"{name} must be finite, but holds NaN or infinity")
        return copy

    def linear(self, name: str, inputs: int | None) -> Linear:
        weight = self.tensor(f"{name}.weight", (None, inputs))
        return Linear(weight, self.tensor(f"{name}.bias", (len(weight),)))

    def _listed(self, name: str, fields: Any) -> dict[str, Tensor]:
        return {
            key: self.tensor(
                f"{name}.{key}",
                _shape(layout, "shape") or (),
                DTYPES[_chosen(layout, "dtype", DTYPES)],
                _field(layout, "finite") is not False,
            )
            for key, layout in _typed("tensors", _field(fields, "tensors"), dict).items()
        }

    def program(self, name: str, fields: Any, inputs: int) -> Program:
        listed = self._listed(name, fields)
        # By their numbers, since JSON does not promise to keep the order of names.
        constants = [_field(listed, str(place)) for place in range(len(listed))]
        calls = [*map(Call.decoded, _typed("calls", _field(fields, "calls"), list))]
        return Program(inputs, constants, calls, _count(fields, "width", 1))

    def copied(self, fields: Any) -> Copied:
        if not isinstance(self.opaque, Copied):
            raise ValueError(
                "this plan calls a module that could not be traced, and only its weights were "
                "saved; load it into a gate that from_module made of the same kind of module"
            )
        module, saved = copy_of(self.opaque.module, self.device), self._listed("body", fields)
        own = tensors_of(module)
        for name in own.keys() | saved.keys():
            if name not in own or name not in saved or own[name].shape != saved[name].shape:
                raise ValueError(f"the saved module and the gate's own differ in {name}")
            own[name].copy_(saved[name])
        if _count(fields, "width", 1) != self.opaque.width:
            raise ValueError(
                f"the saved module gives {fields['width']} numbers but the gate's own gives "
                f"{self.opaque.width}"
            )
        most, least = _count(fields, "most_rows", 1), _count(fields, "least_rows", 1)
        return replace(self.opaque, module=module, most_rows=most, least_rows=least)

    def branch(
        self, name: str, fields: Any, shape: tuple[int, ...] | None
    ) -> tuple[Branch | None, int | None]:
        """The branch, and how many terms it gives if that is known."""
        inputs = None if shape is None else prod(shape)
        if fields is None:
            return None, inputs
        if _chosen(fields, "kind", ("linear", "program")) == "linear":
            layer = self.linear(name, inputs)
            return layer, len(layer.bias)
        program = self.program(name, fields, 1)
        return program, program.width

    def body(self, fields: Any) -> tuple[Callable[[Tensor, Tensor], Tensor], int | None]:
        kind = _chosen(fields, "kind", ("program", "copied", "callable"))
        if kind != "callable":
            body = self.program("body", fields, 2) if kind == "program" else self.copied(fields)
            return body, body.width
        if not callable(self.opaque) or isinstance(self.opaque, (Copied, Program)):
            raise ValueError(
                "this plan calls a generator that was not saved with it; "
                "load it into a gate that from_generator made"
            )
        return self.opaque, None

    def step(self, place: int, fields: Any, row: int | None, terms: dict[str, int | None]) -> Step:
        """`row` is the width before the step."""
        name = f"steps.{place}"
        operation = _chosen(
            fields, "operation", (*_OPERANDS, "linear", "normalize", *HIDDEN_ACTIVATIONS)
        )
        width, start = _count(fields, "width", 0), _count(fields, "start", 0)
        source = _chosen(fields, "source", ("constant", *terms))
        least = 0 if operation == "normalize" else -_FLOAT32_MAX
        parameter = _checks.number(
            f"the parameter of {name}", _field(fields, "parameter"), least, _FLOAT32_MAX, "in range"
        )
        step = Step(operation, width, source, start, parameter)
        if (operation == "load") != (row is None):
            raise ValueError(
                f"a plan's first step, and no other, must load, but {name} is {operation}"
            )
        if operation not in ("load", "linear") and width != row:
            raise ValueError(f"{name} has the width {width}, but the row before it has {row}")
        if source != "constant":
            if operation not in _OPERANDS:
                raise ValueError(f"{name} is {operation}, which cannot read the {source}")
            if start + width > (terms[source] or 0):
                raise ValueError(
                    f"{name} reads up to term {start + width} of the {source}, "
                    f"which has {terms[source]}"
                )
        elif operation in (*_OPERANDS, "linear"):
            step = step._replace(values=self.tensor(f"{name}.values", (width,)))
        if operation == "linear":
            step = step._replace(weight=self.tensor(f"{name}.weight", (width, row)))
        return step


@torch.inference_mode(False)
@torch.no_grad()
def unflattened(
    description: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    device: torch.device,
    opaque: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Plan:
    """A plan with copies of the tensors on `device`.

    Code is not saved, so a body that is code comes from `opaque`, the body of an existing plan: a
    `Copied` module is copied again and filled, and a user's callable is taken as it is.
    """
    if (version := _field(description, "version")) != _VERSION:
        raise ValueError(f"the plan is of version {version}, and this pyzsl reads {_VERSION}")
    reader, reason = _Reader(tensors, torch.device(device), opaque), _field(description, "reason")
    latents, classes = _shape(description, "latent_shape"), _shape(description, "attribute_shape")
    parts = {name: _field(description, name) for name in _PARTS}
    saved_steps = _typed("steps", _field(description, "steps"), list)
    if (parts["body"] is None) != bool(saved_steps):
        raise ValueError("a plan must have either steps or a body")
    if not saved_steps and (parts["sample_branch"], parts["class_branch"]) != (None, None):
        raise ValueError("a plan with a body must have no branches")
    sample_branch, sample_terms = reader.branch("sample_branch", parts["sample_branch"], latents)
    class_branch, class_terms = reader.branch("class_branch", parts["class_branch"], classes)
    body, width = (None, None) if saved_steps else reader.body(parts["body"])
    if class_terms is None and saved_steps:  # prototypes, which are as wide as they are loaded
        class_terms = _count(saved_steps[0], "width", 0)
    steps = []
    for place, fields in enumerate(saved_steps):
        steps.append(
            reader.step(place, fields, width, {"sample": sample_terms, "class": class_terms})
        )
        width = steps[-1].width
    head = None if parts["head"] is None else reader.linear("head", width)
    activation = _chosen(description, "activation", ["identity"] if head is None else ACTIVATIONS)
    if reader.unread:
        raise ValueError(f"the plan has no use for the tensors {', '.join(sorted(reader.unread))}")
    return Plan(
        source=_chosen(description, "source", _SOURCES),
        sample_branch=sample_branch,
        class_branch=class_branch,
        steps=tuple(steps),
        body=body,
        reason=None if reason is None else _typed("reason", reason, str),
        head=head,
        activation=activation,
        latent_shape=latents,
        attribute_shape=classes,
        attribute_dtype=DTYPES[_chosen(description, "attribute_dtype", DTYPES)],
    )
