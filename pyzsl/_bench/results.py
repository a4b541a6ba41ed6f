"""What was measured, and the ratios that follow from it."""

from dataclasses import dataclass, field
from statistics import median

from pyzsl._bench.cases import Case


@dataclass(frozen=True)
class Timing:
    rounds: list[float]
    peak_bytes: int | None = None
    setting: str | None = None

    @property
    def seconds(self) -> float:
        return median(self.rounds)

    @property
    def spread(self) -> float:
        """From the fastest round to the slowest, as a share of the median."""
        return (max(self.rounds) - min(self.rounds)) / self.seconds


def gflops(case: Case, name: str, seconds: float) -> float | None:
    """Useful GFLOP/s. `mm` makes one product, however many the case needs."""
    flops = case.product_flops if name == "mm" else case.flops
    return flops / seconds / 1e9 if flops else None


@dataclass(frozen=True)
class Result:
    case: Case
    timings: dict[str, Timing]
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def rival(self) -> str | None:
        ran = (name for name in self.case.rivals if name in self.timings)
        return min(ran, key=lambda name: self.timings[name].seconds, default=None)

    def speedup(self, name: str) -> float | None:
        """The rival's time over this contender's. `mm` does another job, and has none."""
        if self.rival is None or name == "mm":
            return None
        return self.timings[self.rival].seconds / self.timings[name].seconds

    def gflops(self, name: str) -> float | None:
        timing = self.timings.get(name)
        return gflops(self.case, name, timing.seconds) if timing else None

    def share_of_mm(self, name: str) -> float | None:
        rate, yardstick = self.gflops(name), self.gflops("mm")
        return rate / yardstick if rate and yardstick else None

    def as_json(self) -> dict[str, object]:
        return {
            "op": self.case.op,
            "shape": self.case.shape_name,
            "sizes": self.case.sizes,
            "dtype": self.case.dtype,
            "rival": self.rival,
            "contenders": {
                name: {
                    "seconds": timing.seconds,
                    "spread": timing.spread,
                    "round_seconds": timing.rounds,
                    "speedup": self.speedup(name),
                    "gflops": self.gflops(name),
                    "share_of_mm": self.share_of_mm(name),
                    "peak_bytes": timing.peak_bytes,
                    "setting": timing.setting,
                }
                for name, timing in self.timings.items()
            },
            "skipped": self.skipped,
        }
