"""The Triton kernels behind `backend="triton"`. Nothing here is public.

`pyzsl.ops._triton` cuts a problem into waves of (sample, slot) pairs, and these kernels each take
one wave. None uses atomics: programs write partial results, which are added in a fixed order.
"""
