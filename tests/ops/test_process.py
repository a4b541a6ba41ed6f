"""What can be seen only in a process of its own: imports, memory, signals, forks and exits."""

import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]

PRELUDE = """
import torch
from pyzsl import ops
from tests.ops.support import integers, make_inputs, make_seen

torch.set_num_threads(2)

def endless(samples=4096, classes=100_000, width=512):
    "Inputs that take little memory and most of an hour."
    inputs = make_inputs(samples, 1, width, width)
    return inputs._replace(class_hidden=inputs.class_hidden.expand(classes, -1))
"""


def command(*parts):
    return [sys.executable, "-c", "\n".join(map(dedent, parts))]


def run(*parts, succeeds=True, **environment):
    result = subprocess.run(
        command(*parts),
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert (result.returncode == 0) == succeeds, result.stderr
    return result.stdout.split() if succeeds else result.stderr


def test_import_and_first_call_load_no_other_third_party_package():
    script = """
        import sys, numpy, torch

        def packages():
            return {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names

        before = packages()
        import pyzsl.ops
        ones = torch.ones(2, 2)
        pyzsl.ops.counterfactual_gate(ones, ones, ones, ones, None, torch.tensor([True, False]))
        print(*packages() - before)
    """
    assert run(script) == ["pyzsl"]


def test_environment_chooses_the_instruction_set():
    script = "from pyzsl.ops._native import native; print(native.instruction_set())"
    assert run(script, PYZSL_ISA="Portable") == ["portable"]


def test_unknown_instruction_set_in_the_environment_stops_the_import():
    assert "PYZSL_ISA: this CPU runs" in run("import pyzsl.ops", succeeds=False, PYZSL_ISA="mmx")


@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_memory_does_not_grow_with_the_pairs(name):
    script = f"""
        from pathlib import Path

        def peak():
            return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

        def work(samples, classes, pairs):
            leaves, target = make_inputs(pairs, pairs, 64, 64).leaves(), integers(0, pairs, pairs)
            ops.counterfactual_distance(*leaves, backend="{name}").sum().backward()
            leaves, target = make_inputs(samples, classes, 1, 1).leaves(), integers(0, 9, samples)
            ops.counterfactual_loss(*leaves, target, backend="{name}").backward()
            ops.counterfactual_gate(*leaves, make_seen(classes), normalize=True, backend="{name}")

        work(32, 32_768, 128)
        start = peak()
        work(512, 32_768, 512)
        print(peak() - start)
        torch.ones(2, 512, 32_768)
        print(peak() - start)
    """
    # [B, C, H] and [B, C, D] of the distance, and [B, C] of the others, would each take 64 MiB.
    # A fixed threshold makes glibc return large blocks, so that the peak is what was in use.
    growth, control = map(float, run(PRELUDE, script, MALLOC_MMAP_THRESHOLD_="2000000"))
    assert growth < 24
    assert control > 64


def test_ctrl_c_ends_each_long_call_and_leaves_the_kernels_usable():
    script = """
        import signal

        signal.signal(signal.SIGINT, signal.default_int_handler)
        inputs, target, seen = endless(), integers(0, 9, 4096), make_seen(100_000)
        grad, needs = torch.ones(1, 100_000).expand(4096, -1), [True, True, False, True, True]
        logits = torch.zeros(1, 1 << 23).expand(1 << 18, -1)
        all_seen = torch.ones(1 << 23, dtype=torch.bool)
        small = make_inputs(9, 17, 70, 270)
        expected = ops.counterfactual_distance(*small, backend="cpu")
        for call in (
            lambda: ops.counterfactual_gate(*inputs, seen, backend="cpu"),
            lambda: ops.counterfactual_loss(*inputs, target, backend="torch"),
            lambda: ops.topk_gate(logits, all_seen, k=1, backend="cpu"),
            lambda: torch.ops.pyzsl.distance_backward(
                "cpu", grad, needs, *inputs, None, None, "sigmoid", 0.2
            ),
        ):
            try:
                print("ready", flush=True)
                call()
            except KeyboardInterrupt:
                assert torch.equal(ops.counterfactual_distance(*small, backend="cpu"), expected)
                print("interrupted", flush=True)
    """
    with subprocess.Popen(
        command(PRELUDE, script), cwd=ROOT, stdout=subprocess.PIPE, bufsize=0
    ) as child:

        def next_line(seconds):
            assert select.select([child.stdout], [], [], seconds)[0], "the child is stuck"
            return child.stdout.readline().strip()

        try:
            for _ in range(4):
                assert next_line(120) == b"ready"
                time.sleep(0.3)
                child.send_signal(signal.SIGINT)
                assert next_line(10) == b"interrupted"
        finally:
            child.kill()


def test_forked_child_does_not_wait_for_its_parents_threads():
    script = """
        import os, signal

        inputs = make_inputs(9, 17, 70, 270)
        expected = ops.counterfactual_distance(*inputs, backend="cpu").tolist()
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(ops.counterfactual_distance(*inputs, backend="cpu").tolist() != expected)
        print(os.wait()[1])
    """
    assert run(PRELUDE, script) == ["0"]


def test_python_runs_and_exits_cleanly_while_a_daemon_thread_computes():
    script = """
        import threading, time

        class SlowToFinalize:
            def __del__(self, sleep=time.sleep):
                sleep(0.6)

        arguments = (*endless(), make_seen(100_000))
        threading.Thread(
            target=ops.counterfactual_gate, args=arguments, kwargs={"backend": "cpu"}, daemon=True
        ).start()
        time.sleep(0.3)
        kept = SlowToFinalize()
        print("done")
    """
    assert run(PRELUDE, script) == ["done"]
