"""The benchmarks behind `pyzsl bench` and the `bench/` folder."""

from pyzsl._bench.cases import Case, Shape, plan
from pyzsl._bench.results import Result, Timing
from pyzsl._bench.run import measure, speedup

__all__ = ["Case", "Result", "Shape", "Timing", "measure", "plan", "speedup"]
