"""Builds pyzsl, proves and times it on this machine's GPU, and writes OUT/gpu.json.

    python bench/gpu.py OUT

It downloads nothing, and needs no data. This Python must have pyzsl's dependencies, Triton,
pybind11, hypothesis, threadpoolctl and pytest-xdist, with nvcc, cmake and ninja on the path.
Each step has a time limit, and together they stay under ten minutes. Logs go to OUT too.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import pybind11

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu"
SITE = BUILD / "site"
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
HUGE = "two_billion"

# For an H100 in bfloat16: the speed-up over the best PyTorch, and the share of cuBLAS's rate.
TARGETS = {"cub": (1.0, 0.7), "hangul": (1.4, 0.7), "embed": (3.0, None)}
MOST_OF_EAGERS_MEMORY = 0.01


class Runner:
    def __init__(self, out, patience):
        self.out, self.patience, self.report = out, patience, {"steps": {}}

    def run(self, name, seconds, command):
        """Whether the command succeeded in time."""
        start, log = time.monotonic(), self.out / f"{name}.log"
        environment = os.environ | {"PYTHONPATH": str(SITE), "PYZSL_REQUIRE_TOOLS": "1"}
        with log.open("w") as file:
            process = subprocess.Popen(
                list(map(str, command)), cwd=ROOT, env=environment, stdout=file, stderr=file,
                start_new_session=True,
            )  # fmt: skip
            try:
                outcome = "passed" if process.wait(self.patience * seconds) == 0 else "failed"
            except subprocess.TimeoutExpired:
                outcome = "timed out"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        self.report["steps"][name] = {
            "outcome": outcome,
            "seconds": round(time.monotonic() - start),
        }
        print(f"{name}: {outcome}, see {log}", flush=True)
        return outcome == "passed"

    def test(self, name, seconds, arguments, under=()):
        results = self.out / f"{name}.xml"
        results.unlink(missing_ok=True)
        self.run(name, seconds, [*under, *PYTEST, f"--junitxml={results}", *arguments])
        if results.exists():
            suite = ElementTree.parse(results).find("testsuite")
            counts = {
                key: int(suite.get(key)) for key in ("tests", "failures", "errors", "skipped")
            }
            self.report["steps"][name] |= counts

    def build(self):
        """With CMake alone, which needs no network. Python then finds it beside the sources."""
        shutil.rmtree(SITE, ignore_errors=True)
        shutil.copytree(ROOT / "kernels", SITE / "pyzsl" / "kernels")
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_INSTALL_PREFIX": SITE,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        return self.run("configure", 25, ["cmake", "-B", BUILD, "-GNinja", *defines]) and self.run(
            "build", 65, ["cmake", "--build", BUILD, "--target", "install"]
        )

    def prove(self):
        workers = max(1, len(os.sched_getaffinity(0)) - 3)
        marked = ["-m", "gpu", "tests"]
        jobs = [
            ("contracts", [*marked, "-k", f"not {HUGE}", "-n", workers]),
            ("huge", [*marked, "-k", HUGE]),
        ]
        if shutil.which("compute-sanitizer"):
            # Torch's allocator would hide an overrun that stays within one of its blocks.
            tool = [
                "env",
                "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
                "compute-sanitizer",
                "--error-exitcode=1",
            ]
            jobs.append(
                ("memcheck", ["-m", "gpu", "tests/cuda", "tests/kernels/test_tiles.py"], tool)
            )
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda job: self.test(job[0], 280, *job[1:]), jobs))

    def time(self, *options):
        results = self.out / "bench.json"
        results.unlink(missing_ok=True)
        command = [sys.executable, "-m", "pyzsl", "bench", "--out", self.out, *options]
        if self.run("bench", 210, command):
            self.report |= json.loads(results.read_text())
            self.report["targets"] = list(map(held_to_targets, self.report["cases"]))


def held_to_targets(case):
    ours, eager = case["contenders"]["pyzsl"], case["contenders"].get("eager", {})
    speedup, share = TARGETS[case["shape"]]
    memory = ours["peak_bytes"] / eager["peak_bytes"] if eager.get("peak_bytes") else None
    return {
        "shape": case["shape"],
        "speedup": {"measured": ours["speedup"], "at least": speedup},
        "share_of_cublas": {"measured": ours["share_of_mm"], "at least": share},
        "share_of_eager_memory": {"measured": memory, "at most": MOST_OF_EAGERS_MEMORY},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    parser.add_argument("--device", default="cuda", help="for the timing")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    runner = Runner(arguments.out.resolve(), arguments.patience)
    try:
        if runner.build():
            runner.prove()
            runner.time("--op=distance", "--dtype=bfloat16", f"--device={arguments.device}")
    finally:
        (arguments.out / "gpu.json").write_text(json.dumps(runner.report, indent=2) + "\n")
    steps = runner.report["steps"].values()
    sys.exit(any(step["outcome"] != "passed" for step in steps))
