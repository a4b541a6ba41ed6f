"""The cases of `pyzsl bench` on every named shape, under pytest-benchmark.

    pytest bench -k "distance and embed"

Answers are checked, and speed is only recorded. Contenders run one after another here, so on a
busy machine trust the ratios of `pyzsl bench`, which interleaves them.
"""

from functools import lru_cache

import pytest

from pyzsl._bench import clock, contenders
from pyzsl._bench.cases import OPS, plan
from pyzsl._bench.check import Checker
from pyzsl._bench.results import gflops
from pyzsl._bench.run import admit, peak_bytes
from pyzsl._runtime.device import resolve

ENTRIES = [
    pytest.param(case, name, id=f"{case.name} {name}".replace(" ", "-"))
    for case in plan(ops=OPS, device=resolve(None))
    for name in contenders.names(case)
]


@lru_cache(maxsize=1)
def checker(case):
    return Checker(contenders.Field(case))


@pytest.mark.benchmark(min_rounds=3)
@pytest.mark.parametrize(("case", "name"), ENTRIES)
def test_speed(benchmark, case, name):
    try:
        contender = admit(checker(case), name)
    except contenders.Unavailable as reason:
        pytest.skip(str(reason))
    benchmark.group = case.name
    benchmark(clock.seconds, contender.call)  # which waits for a GPU
    if benchmark.stats is not None:
        benchmark.extra_info.update(
            gflops=gflops(case, name, benchmark.stats["median"]),
            peak_bytes=peak_bytes(case, name, contender),
            setting=contender.setting,
        )
