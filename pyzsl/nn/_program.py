"""A part of a generator as plain data: calls of aten operators, for any number of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyzsl.nn._aten import operator_named, updates_statistics

DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


@dataclass(frozen=True)
class Value:
    """An input, a constant or an earlier call's result. They are numbered in that order."""

    index: int


@dataclass(frozen=True)
class Rows:
    """A multiple of the batch size."""

    factor: int = 1


@dataclass(frozen=True)
class Here:
    """The device of the inputs."""


def _encoded(argument: Any) -> Any:
    if isinstance(argument, Value):
        return {"value": argument.index}
    if isinstance(argument, Rows):
        return {"rows": argument.factor}
    if isinstance(argument, Here):
        return {"device": None}
    if isinstance(argument, torch.dtype):
        return {"dtype": str(argument)}
    if isinstance(argument, float) and not isfinite(argument):
        return {"float": str(argument)}
    return argument


def _decoded(argument: Any) -> Any:
    match argument:
        case None | bool() | int() | float() | str():
            return argument
        case list():
            return [*map(_decoded, argument)]
        case {"value": int(index)}:
            return Value(index)
        case {"rows": int(factor)}:
            return Rows(factor)
        case {"device": None}:
            return Here()
        case {"dtype": str(name)} if name in DTYPES:
            return DTYPES[name]
        case {"float": "inf" | "-inf" | "nan" as name}:
            return float(name)
    raise ValueError(f"a program holds an argument of no known kind: {argument!r}")


class Call(NamedTuple):
    operator: str
    args: list[Any]
    kwargs: dict[str, Any]

    def encoded(self) -> Any:
        """As JSON can hold it."""
        return mapped(_encoded, self)

    @classmethod
    def decoded(cls, saved: Any) -> "Call":
        match saved:
            case [str(operator), list(args), dict(kwargs)]:
                return cls(operator, _decoded(args), {k: _decoded(v) for k, v in kwargs.items()})
        raise ValueError(f"a program's call must be [operator, args, kwargs], not {saved!r}")


def mapped(function: Callable[[Any], Any], argument: Any) -> Any:
    """The argument, with `function` applied to all that its lists and dicts hold."""
    if isinstance(argument, (list, tuple)):
        return [mapped(function, part) for part in argument]
    if isinstance(argument, dict):
        return {name: mapped(function, part) for name, part in argument.items()}
    return function(argument)


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, (list, tuple, dict)):
        for part in argument.values() if isinstance(argument, dict) else argument:
            yield from leaves(part)
    else:
        yield argument


class Program:
    """Gives [N, width], the result of its last call, for `inputs` tensors of N rows."""

    def __init__(
        self, inputs: int, constants: Sequence[Tensor], calls: Sequence[Call], width: int
    ) -> None:
        self.inputs, self.constants, self.calls = inputs, tuple(constants), tuple(calls)
        self.width = width
        self._operators: list[Callable[..., Any]] = []
        last_reader: dict[int, int] = {}
        for place, call in enumerate(self.calls):
            operator = operator_named(call.operator)
            if operator is None or updates_statistics(*call):
                raise ValueError(
                    f"a program may call only safe, functional operators, not {call.operator!r}"
                )
            self._operators.append(operator)
            for read in leaves([call.args, call.kwargs]):
                if isinstance(read, Value):
                    if not 0 <= read.index < inputs + len(self.constants) + place:
                        raise ValueError(
                            f"{call.operator} reads value {read.index} before it exists"
                        )
                    last_reader[read.index] = place
        self._spent: list[list[int]] = [[] for _ in self.calls]
        for index, place in last_reader.items():
            self._spent[place].append(index)

    def __call__(self, *inputs: Tensor) -> Tensor:
        values: list[Any] = [*inputs, *self.constants]
        rows, device = inputs[0].shape[0], inputs[0].device

        def resolved(argument: Any) -> Any:
            if isinstance(argument, Value):
                return values[argument.index]
            if isinstance(argument, Rows):
                return argument.factor * rows
            return device if isinstance(argument, Here) else argument

        for call, operator, spent in zip(self.calls, self._operators, self._spent, strict=True):
            values.append(operator(*mapped(resolved, call.args), **mapped(resolved, call.kwargs)))
            for index in spent:
                values[index] = None
        result: Tensor = values[-1]
        return result.reshape(rows, self.width)

    def in_float64(self) -> "Program":
        """On the CPU, since not every device has that dtype."""

        def widened(argument: Any) -> Any:
            return torch.float64 if argument is torch.float32 else argument

        constants = [constant.cpu().to(widened(constant.dtype)) for constant in self.constants]
        calls = [Call(*mapped(widened, call)) for call in self.calls]
        return Program(self.inputs, constants, calls, self.width)

    def __reduce__(self) -> tuple[Any, ...]:
        # Operators cannot be pickled.
        return Program, (self.inputs, self.constants, self.calls, self.width)

    def __repr__(self) -> str:
        return f"Program({len(self.calls)} operations, {self.width} outputs)"
