import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pyzsl._bench import Case, Result, Shape, Timing, clock, memory, run, speedup
from pyzsl._bench.contenders import Field

MIB = 1 << 20
# 10^9 operations a product.
SHAPE = Shape(50, 100, 100, 1000)

needs_meter = pytest.mark.skipif(
    not os.access("/proc/self/clear_refs", os.W_OK)
    or not hasattr(ctypes.CDLL(None), "malloc_trim"),
    reason="the memory meter needs Linux and glibc",
)


def result_of(op, dtype="float32", **seconds):
    timings = {name.replace("_", "-"): Timing([value]) for name, value in seconds.items()}
    return Result(Case(op, SHAPE, dtype), timings)


def test_median_and_spread():
    timing = Timing([9.0, 1.0, 2.0])
    assert (timing.seconds, timing.spread) == (2, 4)


def test_rival_is_the_fastest_chunked_contender():
    result = result_of("distance", "bfloat16", pyzsl=1, eager=2, chunked=8, chunked_float32=4)
    assert (result.rival, result.speedup("pyzsl")) == ("chunked-float32", 4)


def test_loss_is_rated_on_three_products_and_mm_on_one():
    result = result_of("loss", pyzsl=2, eager=3, chunked=1, mm=0.5)
    assert (result.speedup("pyzsl"), result.speedup("mm")) == (1.5, None)
    assert (result.gflops("pyzsl"), result.gflops("mm")) == (1.5, 2)
    assert result.share_of_mm("pyzsl") == 0.75


def test_ratios_are_absent_without_their_yardsticks():
    result = result_of("loss", pyzsl=2)
    assert result.rival is result.speedup("pyzsl") is result.share_of_mm("pyzsl") is None


def test_contenders_take_turns_in_a_rotating_order():
    order = []
    times = clock.interleave({name: lambda n=name: order.append(n) for name in "abc"}, 2, 0)
    assert "".join(order) == "abcbca"
    assert [len(rounds) for rounds in times.values()] == [2, 2, 2]


def native_scratch():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    block = ctypes.c_void_p(libc.malloc(16 * MIB))
    ctypes.memset(block, 1, 16 * MIB)
    libc.free(block)


@pytest.mark.slow
@needs_meter
@pytest.mark.parametrize("on_worker", [False, True])
def test_meter_sees_native_memory_that_is_freed_and_reused(on_worker):
    with ThreadPoolExecutor(1) as worker:
        call = (lambda: worker.submit(native_scratch).result()) if on_worker else native_scratch
        for _ in range(3):
            call()
        assert memory.peak_extra(call) == pytest.approx(16 * MIB, abs=4 * MIB)


@pytest.mark.slow
@needs_meter
def test_meter_forgets_earlier_peaks():
    torch.ones(16 * MIB)
    assert memory.peak_extra(lambda: None) < 2 * MIB


@pytest.mark.slow
@needs_meter
def test_buffers_kept_between_calls_count_as_memory():
    case = Case("distance", Shape(2, 64, 4096, 1))
    contender = Field(case).contender("chunked")
    contender.call()
    assert run.peak_bytes(case, "chunked", contender) >= 2 * 64 * 4096 * 4


def test_speedup_names_both_baselines():
    ratios = speedup((3, 20, 8, 8))
    assert list(ratios) == ["chunked", "eager"]
    assert min(ratios.values()) > 0
