"""Argument checks. Each error names the argument, what was expected and what came."""

from collections.abc import Collection
from math import inf
from numbers import Integral, Real

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_K = 1 << 20
_FLOAT32 = torch.finfo(torch.float32)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensor(name: str, value: object, axes: str, dtypes: Collection[torch.dtype] = FLOATS) -> None:
    """`axes` names the dimensions, as in "B, D"."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {value.layout}")
    if value.dtype not in dtypes:
        expected = " or ".join(map(_dtype_name, dtypes))
        raise TypeError(f"{name} must be {expected}, not {_dtype_name(value.dtype)}")
    if value.dim() != axes.count(",") + 1:
        raise ValueError(f"{name} must have shape [{axes}], not {list(value.shape)}")


def sizes(name: str, size: int, unit: str, other: str, other_size: int, meaning: str) -> None:
    if size != other_size:
        raise ValueError(
            f"{name} has {size} {unit} but {other} has {other_size}; both are {meaning}"
        )


def device(name: str, value: Tensor, other: str, other_value: Tensor) -> None:
    if value.device != other_value.device:
        raise ValueError(f"{name} is on {value.device} but {other} is on {other_value.device}")


def choice(name: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")


def number(name: str, value: float, low: float, high: float, expected: str) -> float:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a Python number, not {type(value).__name__}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be {expected}, not {value}")
    return float(value)


def finite(name: str, value: float) -> float:
    return number(name, value, _FLOAT32.min, _FLOAT32.max, "finite")


def scale(value: float) -> float:
    return number("scale", value, _FLOAT32.tiny, _FLOAT32.max, "positive and finite in float32")


def margin(value: float) -> float:
    return number("margin", value, -inf, inf, "a number")


def integer(name: str, value: int, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def k(value: int) -> int:
    return integer("k", value, 1, MAX_K)


def seen(value: Tensor, other: str, classes: Tensor, count: int) -> None:
    tensor("seen", value, "C", (torch.bool,))
    sizes("seen", value.shape[0], "classes", other, count, "the number of classes")
    device("seen", value, other, classes)


def per_sample(name: str, value: Tensor, axes: str, x: Tensor) -> None:
    """Class indices with a row for each sample."""
    tensor(name, value, axes, (torch.int64,))
    sizes(name, value.shape[0], "rows", "x", x.shape[0], "the batch size")
    device(name, value, "x", x)


def generator(
    x: Tensor, sample_hidden: Tensor, class_hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    tensor("x", x, "B, D")
    others = [
        ("sample_hidden", sample_hidden, "B, hidden"),
        ("class_hidden", class_hidden, "C, hidden"),
        ("weight", weight, "D, hidden"),
    ]
    for name, value, axes in others if bias is None else [*others, ("bias", bias, "D")]:
        tensor(name, value, axes)
        device(name, value, "x", x)
        if (value.dtype == torch.float64) != (x.dtype == torch.float64):
            raise TypeError(
                f"{name} is {_dtype_name(value.dtype)} but x is {_dtype_name(x.dtype)}; "
                "float64 does not mix with other dtypes"
            )
    outputs, hidden = weight.shape
    sizes("sample_hidden", sample_hidden.shape[0], "rows", "x", x.shape[0], "the batch size")
    for name, value, _ in others[:2]:
        sizes(name, value.shape[1], "columns", "weight", hidden, "the generator's hidden width")
    sizes("x", x.shape[1], "features", "weight", outputs, "the generator's output width")
    if bias is not None:
        sizes("bias", bias.shape[0], "features", "weight", outputs, "the generator's output width")


def index_range(name: str, indices: Tensor, least: int, classes: int) -> None:
    if indices.numel() == 0:
        return
    for index in map(int, indices.aminmax()):
        if not least <= index < classes:
            raise IndexError(f"{name} holds class {index}, but there are {classes} classes")
