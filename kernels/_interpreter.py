"""The primitives that Triton's interpreter gets wrong or lacks, each with a stand-in for it.

The interpreter holds bfloat16 as raw bits: it multiplies them as integers, truncates where a GPU
rounds, and misreads subnormal numbers. In Triton 3.6 with NumPy 2.4 it also cannot loop up to a
bound that is an argument.
"""

from typing import Any

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)

if isinstance(tl.sum, triton.JITFunction) == INTERPRETED:
    raise ImportError("TRITON_INTERPRET changed after Triton was imported")

if INTERPRETED:

    def span(*bounds: Any) -> range:
        return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))

    def widen(values: tl.tensor) -> tl.tensor:
        if values.dtype != tl.bfloat16:
            return values.to(tl.float32)
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32)
        return (bits << 16).to(tl.float32, bitcast=True)

    def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        if dtype != tl.bfloat16:
            return values.to(dtype)
        bits = values.to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        bits = tl.where(values == values, nearest_even, 0x7FC0)
        return bits.to(tl.uint16).to(dtype, bitcast=True)

    def add_product(
        total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr
    ) -> tl.tensor:
        return tl.dot(widen(left), widen(right), total, input_precision=PRECISION)

    def finished(product: tl.tensor) -> tl.tensor:
        return product

    def reciprocal(values: tl.tensor) -> tl.tensor:
        return 1 / values

else:
    span = tl.range

    @triton.jit
    def widen(values: tl.tensor) -> tl.tensor:
        return values.to(tl.float32)

    @triton.jit
    def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        return values.to(dtype)

    @triton.jit
    def add_product(
        total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr
    ) -> tl.tensor:
        return tl.dot(left, right, total, input_precision=PRECISION)

    @triton.jit
    def finished(product: tl.tensor) -> tl.tensor:
        """Makes a loop wait for a product whose left operand is in registers, by using it.

        On Hopper it would otherwise run on while the next step overwrites those registers.
        """
        code: tl.constexpr = "mov.b32 $0, $1;"
        return tl.inline_asm_elementwise(code, "=f,f", [product], tl.float32, is_pure=True, pack=1)

    @triton.jit
    def reciprocal(values: tl.tensor) -> tl.tensor:
        code: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
        return tl.inline_asm_elementwise(code, "=f,f", [values], tl.float32, is_pure=True, pack=1)
