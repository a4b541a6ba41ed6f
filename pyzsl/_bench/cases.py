"""What is timed: an operation, a shape and a dtype."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pyzsl._bench import memory


class Shape(NamedTuple):
    """(B, C, hidden, D)."""

    samples: int
    classes: int
    hidden: int
    features: int


SHAPES = {
    "cub": Shape(32, 200, 4096, 2048),
    "hangul": Shape(8, 11172, 1024, 1024),
    "embed": Shape(64, 5000, 256, 128),
}
# Batches that keep an H100 busy for milliseconds, and that eager PyTorch still has room for.
GPU_SHAPES = {
    name: SHAPES[name]._replace(samples=samples)
    for name, samples in {"cub": 1024, "hangul": 128, "embed": 1024}.items()
}
TOPK_SHAPE = Shape(256, 100_000, 1, 1)
CPU = torch.device("cpu")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}

# Useful matrix products in a call. One that a backward pass recomputes earns nothing.
_PRODUCTS = {"distance": 1, "loss": 3, "gate": 1, "topk": 0}
OPS = tuple(_PRODUCTS)

# About a minute a call on a small CPU or GPU, and a case makes dozens of calls.
_MOST_CPU_FLOPS, _MOST_GPU_FLOPS = 10**13, 10**15


def _named_shapes(device: torch.device) -> dict[str, Shape]:
    return SHAPES if device.type == "cpu" else GPU_SHAPES


@dataclass(frozen=True)
class Case:
    op: str
    shape: Shape
    dtype: str = "float32"
    device: torch.device = CPU

    def __post_init__(self) -> None:
        for name, value, choices in (("op", self.op, OPS), ("dtype", self.dtype, DTYPES)):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
        if min(self.shape) < 1:
            raise ValueError(f"shape {self.shape_name}: every size must be at least 1")
        most = _MOST_CPU_FLOPS if self.on_cpu else _MOST_GPU_FLOPS
        if self.flops > most:
            raise ValueError(
                f"shape {self.shape_name} is too large to time: one {self.op} call takes over "
                f"{most:.0e} operations. Use fewer samples or classes."
            )
        if shortage := memory.shortage(self._least_bytes, self.device):
            raise ValueError(f"shape {self.shape_name} is too large to time: {self.op} {shortage}")

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that matter to the operation."""
        return dict(zip("BC" if self.op == "topk" else "BCHD", self.shape, strict=False))

    @property
    def shape_name(self) -> str:
        named = _named_shapes(self.device)
        names = {shape: name for name, shape in named.items() if self.op != "topk"}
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
        if not self.on_cpu:
            return ("masked-topk", "eager", "compiled", "chunked")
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


def parse_shape(text: str, device: torch.device = CPU) -> Shape:
    name = text.strip().lower()
    if name in SHAPES:
        return _named_shapes(device)[name]
    sizes = re.split(r"\s*[,x]\s*|\s+", name)
    if len(sizes) != 4 or not all(size.isdecimal() for size in sizes):
        raise ValueError(
            f"shape must be {', '.join(SHAPES)} or four whole numbers B,C,hidden,D "
            f"(samples, classes, hidden width, features); got {text!r}"
        )
    return Shape(*map(int, sizes))


def plan(
    shapes: Sequence[str] = (),
    ops: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    device: torch.device = CPU,
) -> list[Case]:
    """The cases that a user's choices name. An empty choice takes the default."""
    chosen = [parse_shape(text, device) for text in shapes]
    named = _named_shapes(device)

    def default_shapes(op: str) -> list[Shape]:
        if op == "topk":
            return [TOPK_SHAPE]
        # On the wide shapes, loss and gate would make a default run three times as long.
        return list(named.values()) if ops or op == "distance" else [named["embed"]]

    cases = [
        Case(op, shape, dtype, device)
        for op in ops or OPS
        for shape in chosen or default_shapes(op)
        for dtype in dtypes or (DTYPES if op == "distance" else ["float32"])
    ]
    return list({case.name: case for case in cases}.values())
