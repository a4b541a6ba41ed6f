"""What is timed: an operation, a shape and a dtype."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pyzsl._bench import memory


class Shape(NamedTuple):
    """(B, C, H, D)."""

    samples: int
    classes: int
    hidden: int
    features: int


SHAPES = {
    "cub": Shape(32, 200, 4096, 2048),
    "hangul": Shape(8, 11172, 1024, 1024),
    "embed": Shape(64, 5000, 256, 128),
}
TOPK_SHAPE = Shape(256, 100_000, 1, 1)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}

# Useful matrix products in a call. One that a backward pass recomputes earns nothing.
_PRODUCTS = {"distance": 1, "loss": 3, "gate": 1, "topk": 0}
OPS = tuple(_PRODUCTS)

# About a minute a call on a small CPU, and a case makes dozens of calls.
_MOST_FLOPS = 10**13


@dataclass(frozen=True)
class Case:
    op: str
    shape: Shape
    dtype: str = "float32"

    def __post_init__(self) -> None:
        for name, value, choices in (("op", self.op, OPS), ("dtype", self.dtype, DTYPES)):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
        if min(self.shape) < 1:
            raise ValueError(f"shape {self.shape_name}: every size must be at least 1")
        if self.flops > _MOST_FLOPS:
            raise ValueError(
                f"shape {self.shape_name} is too large to time: one {self.op} call takes over "
                f"{_MOST_FLOPS:.0e} operations. Use fewer samples or classes."
            )
        if shortage := memory.shortage(self._least_bytes):
            raise ValueError(f"shape {self.shape_name} is too large to time: {self.op} {shortage}")

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that matter to the operation."""
        return dict(zip("BC" if self.op == "topk" else "BCHD", self.shape, strict=False))

    @property
    def shape_name(self) -> str:
        names = {shape: name for name, shape in SHAPES.items() if self.op != "topk"}
        return names.get(self.shape, "x".join(map(str, self.sizes.values())))

    @property
    def name(self) -> str:
        return f"{self.op} {self.shape_name} {self.dtype}"

    @property
    def product_flops(self) -> int:
        b, c, h, d = self.shape
        return 2 * b * c * h * d

    @property
    def flops(self) -> int:
        """The useful operations of one call."""
        return _PRODUCTS[self.op] * self.product_flops

    @property
    def rivals(self) -> tuple[str, ...]:
        """The contenders to beat. Ratios are taken against the fastest."""
        if self.op == "topk":
            return ("masked-topk",)
        if self.op == "loss":
            return ("eager",)
        return ("chunked", "chunked-onednn", "chunked-float32")

    @property
    def _least_bytes(self) -> int:
        """Inputs and answers, with room for gradients and for the contenders' copies."""
        b, c, h, d = self.shape
        inputs = 0 if self.op == "topk" else (b + c + d) * h + b * d
        return 4 * ((12 if self.op == "loss" else 6) * inputs + 4 * b * c + 8 * c)


def parse_shape(text: str) -> Shape:
    name = text.strip().lower()
    if name in SHAPES:
        return SHAPES[name]
    sizes = re.split(r"\s*[,x]\s*|\s+", name)
    if len(sizes) != 4 or not all(size.isdecimal() for size in sizes):
        raise ValueError(
            f"shape must be {', '.join(SHAPES)} or four whole numbers B,C,H,D "
            f"(samples, classes, hidden width, features); got {text!r}"
        )
    return Shape(*map(int, sizes))


def plan(
    shapes: Sequence[str] = (), ops: Sequence[str] = (), dtypes: Sequence[str] = ()
) -> list[Case]:
    """The cases that a user's choices name. An empty choice takes the default."""
    chosen = [parse_shape(text) for text in shapes]

    def default_shapes(op: str) -> list[Shape]:
        if op == "topk":
            return [TOPK_SHAPE]
        # On the wide shapes, loss and gate would make a default run three times as long.
        return list(SHAPES.values()) if ops or op == "distance" else [SHAPES["embed"]]

    cases = [
        Case(op, shape, dtype)
        for op in ops or OPS
        for shape in chosen or default_shapes(op)
        for dtype in dtypes or (DTYPES if op == "distance" else ["float32"])
    ]
    return list({case.name: case for case in cases}.values())
