"""Plain PyTorch at its best: tile by tile, in place, in buffers that outlive the call."""

from collections.abc import Callable
from math import ceil

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import leaky_relu_, one_hot

from pyzsl._bench.inputs import NEGATIVE_SLOPE, Operands

# Ways to multiply: torch.mm on the weight as stored, or on a transposed copy; or oneDNN.
AS_STORED, TRANSPOSED, ONEDNN = "weight as stored", "weight transposed", "weight packed"


def _even(total: int, most: int) -> int:
    """The step of at most `most` that covers `total` most evenly."""
    return ceil(total / ceil(total / max(1, most)))


def _front(buffer: Tensor, *shape: int) -> Tensor:
    """The first rows of a buffer, as [*shape, columns]."""
    return buffer[: torch.Size(shape).numel()].view(*shape, -1)


class Chunked:
    """Covers [B, C] with tiles of about `rows` pairs. Preparing the weight is not timed."""

    def __init__(self, operands: Operands, rows: int, layout: str, *, sigmoid: bool = True) -> None:
        self.operands, self.layout, self.sigmoid = operands, layout, sigmoid
        self.height, self.width = self._tile(rows)
        self.rows = self.height * self.width
        self.held_bytes = 0
        self.weight = operands.weight.T
        if layout != AS_STORED:
            self.held_bytes += operands.weight.nbytes
        if layout == TRANSPOSED:
            self.weight = self.weight.contiguous()
        if layout == ONEDNN:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(operands.weight, self.rows)  # noqa: SLF001
        self._buffers: dict[str, Tensor] = {}

    def __call__(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _tile(self, rows: int) -> tuple[int, int]:
        # Many samples to a tile, so that each class's term is read from memory once.
        height = _even(len(self.operands.x), rows // 16)
        return height, _even(len(self.operands.class_hidden), rows // height)

    def _buffer(self, name: str, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = self.operands.x.new_zeros(self.rows, columns, dtype=dtype)
            self.held_bytes += self._buffers[name].nbytes
        return self._buffers[name]

    def _generate(self, tile: Operands) -> tuple[Tensor, Tensor]:
        """The hidden layer [b, c, H] and the output [b, c, D]."""
        (features, width), shape = tile.weight.shape, (len(tile.x), len(tile.class_hidden))
        hidden = _front(self._buffer("hidden", width), *shape)
        torch.add(tile.sample_hidden[:, None], tile.class_hidden, out=hidden)
        rows = leaky_relu_(hidden, NEGATIVE_SLOPE).flatten(0, 1)
        if self.layout == ONEDNN:
            # Torch sends float32 products to MKL, which can run at half oneDNN's rate on AMD CPUs.
            out = torch.ops.mkldnn._linear_pointwise(  # noqa: SLF001
                rows, self.weight, tile.bias, "sigmoid" if self.sigmoid else "none", [], ""
            )
        else:
            out = _front(self._buffer("output", features), len(rows))
            torch.addmm(tile.bias, rows, self.weight, out=out)
            if self.sigmoid:
                out.sigmoid_()
        return hidden, out.view(*shape, features)

    def _norm(self, error: Tensor) -> Tensor:
        """In float32. One pass, where squaring and summing would take two."""
        if error.dtype != torch.float32:
            wide = self._buffer("wide", error.shape[2], torch.float32)
            error = _front(wide, *error.shape[:2]).copy_(error)
        norm: Tensor = vector_norm(error, dim=-1)
        return norm


class Distance(Chunked):
    def __call__(self) -> tuple[Tensor, ...]:
        x, _, class_hidden, _, _ = self.operands
        out = x.new_empty(len(x), len(class_hidden), dtype=torch.float32)
        for b in range(0, len(x), self.height):
            for c in range(0, len(class_hidden), self.width):
                where = slice(b, b + self.height), slice(c, c + self.width)
                tile = self.operands.part(*where)
                out[where] = self._norm(self._generate(tile)[1].sub_(tile.x[:, None]))
        return (out.square_(),)


class Loss(Chunked):
    """The losses and the gradients of their sum. A tile holds every class: none is recomputed."""

    def __init__(self, operands: Operands, rows: int, layout: str, *, target: Tensor) -> None:
        super().__init__(operands, rows, layout)
        self.target = target

    def _tile(self, rows: int) -> tuple[int, int]:
        classes = len(self.operands.class_hidden)
        return _even(len(self.operands.x), rows // classes), classes

    def __call__(self) -> tuple[Tensor, ...]:
        x, _, _, weight, _ = self.operands
        scale, aten = self.operands.scale, torch.ops.aten
        losses = x.new_empty(len(x), dtype=torch.float32)
        grad = Operands(*(torch.zeros_like(t, dtype=torch.float32) for t in self.operands))
        for b in range(0, len(x), self.height):
            samples = slice(b, min(b + self.height, len(x)))
            tile, target = self.operands.part(samples, slice(None)), self.target[samples]
            hidden, generated = self._generate(tile)
            error = _front(self._buffer("error", len(weight)), *hidden.shape[:2])
            torch.sub(generated, tile.x[:, None], out=error)
            log_p = self._norm(error).square_().mul_(-scale).log_softmax(1)
            losses[samples] = -log_p.gather(1, target[:, None])[:, 0]

            pull = (one_hot(target, self.width) - log_p.exp()).mul_(2 * scale)
            grad.x[samples] = -error.mul_(pull.to(x.dtype)[..., None]).sum(1)
            rows = aten.sigmoid_backward(error, generated, grad_input=error).flatten(0, 1)
            grad.bias.add_(rows.sum(0))
            if x.dtype == torch.float32:
                grad.weight.addmm_(rows.T, hidden.flatten(0, 1))
            else:
                grad.weight.add_(rows.T @ hidden.flatten(0, 1))
            back = _front(self._buffer("back", weight.shape[1]), *hidden.shape[:2])
            torch.mm(rows, weight, out=back.flatten(0, 1))
            aten.leaky_relu_backward(back, hidden, NEGATIVE_SLOPE, True, grad_input=back)
            grad.sample_hidden[samples] = back.sum(1)
            grad.class_hidden.add_(back[0] if len(back) == 1 else back.sum(0))
        return (losses, *grad)


class Product(Chunked):
    """`torch.mm` alone, on as many rows as a forward pass: the machine's rate, with no answer."""

    def __init__(self, operands: Operands, rows: int, layout: str) -> None:
        super().__init__(operands, rows, layout)
        self.hidden = self._generate(operands.part(slice(self.height), slice(self.width)))[0]

    def __call__(self) -> tuple[Tensor, ...]:
        pairs = len(self.operands.x) * len(self.operands.class_hidden)
        hidden, out = self.hidden.flatten(0, 1), self._buffers["output"]
        for _ in range(pairs // self.rows):
            torch.mm(hidden, self.weight, out=out)
        if rest := pairs % self.rows:
            torch.mm(hidden[:rest], self.weight, out=out[:rest])
        return ()


Build = Callable[[Operands, int, str], Chunked]
