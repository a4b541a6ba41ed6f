"""Builds pyzsl, proves and times it on this machine's GPU, and writes OUT/gpu.json.

    python bench/gpu.py OUT
    python bench/gpu.py OUT --steps memcheck    # gives one step all the time
    python bench/gpu.py OUT --dry               # without a GPU

It needs torch, Triton, NumPy and pytest, with a C++ compiler, nvcc, cmake and ninja on the path. It
downloads nothing, and ends within ten minutes with whatever it has by then. The steps' output goes
to OUT/gpu.log.

A dry run takes the installed pyzsl. It configures the build, collects the tests, and times a tiny
shape on the CPU.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from threading import RLock
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
STEPS = ("build", "contracts", "huge", "memcheck", "models", "timing")
# The whole run, the part of it that is kept for the timing, and an interrupted step's last words.
SECONDS, TIMING_SECONDS, GRACE_SECONDS = 560, 150, 10

CONTRACTS = ["tests/ops", "tests/cuda", "tests/kernels", "tests/nn/test_gpu.py"]
HUGE = "two_billion"
# Torch's allocator would hide an overrun that stays within one of its blocks.
SANITIZER = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"]
# This test reads the profiler's memory events, and only that allocator reports them.
NEEDS_ALLOCATOR = "scratch_does_not_grow"
# What the estimators import beside torch and NumPy.
MODELS_NEED = ("PIL", "matplotlib", "rich", "safetensors", "scipy")


class Runner:
    def __init__(self, out, scratch, dry):
        self.out, self.scratch, self.dry = out, scratch, dry
        self.report, self.lock = {"dry": dry, "steps": {}}, RLock()
        self.build_folder = scratch / "build" if dry else ROOT / "build" / "gpu"
        self.site = self.build_folder / "site"
        paths = [str(self.site), *filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT)]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYZSL_REQUIRE_TOOLS": "1",
        }
        (out / "gpu.log").write_text("")

    def note(self, name, outcome, **facts):
        with self.lock:
            self.report["steps"][name] = {"outcome": outcome, **facts}
            (self.out / "gpu.json").write_text(json.dumps(self.report, indent=2) + "\n")
            print(name, outcome, facts or "", flush=True)

    def run(self, name, deadline, command):
        """The outcome. A late command is interrupted first, so that pytest still reports."""
        with TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                list(map(str, command)), cwd=ROOT, env=self.environment, stdout=output,
                stderr=output, start_new_session=True,
            )  # fmt: skip
            try:
                status = process.wait(deadline - GRACE_SECONDS - time.monotonic())
                outcome = "passed" if status == 0 else "failed"
            except subprocess.TimeoutExpired:
                outcome = "timed out"
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGINT)
                    process.wait(GRACE_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            with self.lock, (self.out / "gpu.log").open("a") as log:
                log.write(f"### {name}: {outcome}\n{output.read()}\n")
        return outcome

    def build(self, deadline):
        """With CMake alone, which needs no network. Python then finds it beside the sources."""
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_INSTALL_PREFIX": self.site,
            "PYZSL_CUDA": "OFF" if self.dry else "ON",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": ROOT / "bench" / "pybind11",
            "TORCH_HEADERS": Path(find_spec("torch").origin).parent / "include",
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        configure = ["cmake", "-B", self.build_folder, "-GNinja", *defines]
        install = ["cmake", "--build", self.build_folder, "--target", "install"]
        start, outcome = time.monotonic(), self.run("configure", deadline, configure)
        if outcome == "passed" and not self.dry:
            shutil.rmtree(self.site, ignore_errors=True)
            shutil.copytree(ROOT / "kernels", self.site / "pyzsl" / "kernels")
            outcome = self.run("build", deadline, install)
        self.note("build", outcome, seconds=round(time.monotonic() - start))
        return outcome == "passed"

    def test(self, name, deadline, arguments, shards=1, under=()):
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        command = [*under, *pytest, "-m", "gpu", *arguments]
        if self.dry:  # without a GPU, the contract tests have no variants that are marked for one
            command, shards = [*pytest, "--collect-only", *arguments], 1
        results = [self.scratch / f"{name}-{index}.xml" for index in range(shards)]

        def shard(index):
            own = ["-p", "tests.shards", f"--shard={index}/{shards}", "--junitxml", results[index]]
            return self.run(name, deadline, [*command, *own])

        start = time.monotonic()
        with ThreadPoolExecutor(shards) as pool:
            outcomes = list(pool.map(shard, range(shards)))
        counts = Counter()
        for path in filter(Path.exists, results):
            suite = ElementTree.parse(path).find("testsuite")
            counts.update({key: int(suite.get(key)) for key in ("tests", "failures", "skipped")})
            counts["failures"] += int(suite.get("errors"))
        worst = min(outcomes, key=["failed", "timed out", "passed"].index)
        self.note(name, worst, seconds=round(time.monotonic() - start), **counts)

    def prove(self, steps, deadline):
        # Compiling Triton's kernels takes most of the time, so there is a process for each core.
        shards = max(1, len(os.sched_getaffinity(0)) - 3)
        drawn = [] if find_spec("hypothesis") else ["--ignore=tests/ops/test_drawn_shapes.py"]
        checked = ["tests/cuda", "tests/kernels/test_tiles.py", "-k", f"not {NEEDS_ALLOCATOR}"]
        jobs = {
            "contracts": ([*CONTRACTS, *drawn, "-k", f"not {HUGE}"], shards),
            "huge": (["tests/ops/test_gpu.py", "-k", HUGE],),
            "memcheck": (checked, 2, SANITIZER),
            "models": (["tests/device/test_device.py"],),
        }
        absent = {
            "memcheck": [] if self.dry or shutil.which(SANITIZER[2]) else [SANITIZER[2]],
            "models": [name for name in MODELS_NEED if not find_spec(name)],
        }

        def step(name):
            if absent.get(name):
                self.note(name, "left out", needs=absent[name])
            else:
                self.test(name, deadline, *jobs[name])

        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(step, [name for name in jobs if name in steps]))

    def time(self, deadline):
        results, start = self.scratch / "timing.json", time.monotonic()
        command = [sys.executable, "-m", "bench.gpu_timing", results, *["--dry"] * self.dry]
        outcome = self.run("timing", deadline, command)
        if results.exists():
            self.report |= json.loads(results.read_text())
        self.note("timing", outcome, seconds=round(time.monotonic() - start))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--steps", nargs="+", choices=STEPS, default=STEPS, help="the build always comes first"
    )
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for the whole run")
    parser.add_argument("--dry", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    end, timed = time.monotonic() + arguments.seconds, "timing" in arguments.steps
    with TemporaryDirectory() as scratch:
        runner = Runner(arguments.out.resolve(), Path(scratch), arguments.dry)
        if runner.build(end):
            runner.prove(
                arguments.steps, end - timed * TIMING_SECONDS * arguments.seconds / SECONDS
            )
            if timed:
                runner.time(end)
    outcomes = {step["outcome"] for step in runner.report["steps"].values()}
    sys.exit(not outcomes <= {"passed", "left out"})
