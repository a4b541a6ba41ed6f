"""Gates and models in a forked child, and on a daemon thread while Python exits."""

import pytest

from tests.ops.test_process import run

pytestmark = pytest.mark.slow

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np, torch
import pyzsl

torch.set_num_threads(2)

def in_child(work):
    "Its exit status, after it has shut down as any Python process does."
    if os.fork() == 0:
        signal.alarm(60)
        sys.exit(work())
    return os.wait()[1]
"""
# Threads that spin would take most of the time on a busy machine.
UNHURRIED = {"OMP_WAIT_POLICY": "passive"}
CALLS = """
from tests.nn.many import World

w = World(1000, 128, 64, samples=200)
def fit():
    x, y, attributes = w.x.numpy(), np.arange(200) % 8, w.attributes[:10].numpy()
    return pyzsl.GCMCF(epochs=1, settings={"calibrated": False}).fit(x, y, attributes)

gate, tiled, model = w.gate(), w.gate(tiled=True, tile_size=50_000), fit()
five = w.x, torch.ones(200, 128), torch.rand(1000, 128), w.fc2.weight.detach(), None
calls = [
    lambda: gate(w.x, w.z).label,
    lambda: gate(w.x).label,
    lambda: tiled(w.x[:16], w.z[:16]).label,
    lambda: pyzsl.ops.counterfactual_gate(*five, w.seen).label,
    lambda: model.predict(w.x.numpy()),
]
"""


def test_a_child_that_is_the_first_to_use_pyzsl_keeps_its_threads():
    script = """
        logits = torch.rand(500, 500) @ torch.rand(500, 500) + 1

        def work():
            label = pyzsl.ops.topk_gate(logits + 1, torch.ones(500) > 0).label
            return not torch.equal(label, (logits + 1).argmax(1)) or torch.get_num_threads() != 2

        print(in_child(work))
    """
    assert run(PRELUDE, script) == ["0"]


def test_every_call_works_in_a_child_even_one_forked_during_a_change():
    script = """
        from concurrent.futures import ThreadPoolExecutor

        expected = [call().tolist() for call in calls]
        inside, done = threading.Event(), threading.Event()

        def stall(*_):
            if not inside.is_set():
                inside.set()
                done.wait()

        w.fc1.register_forward_hook(stall)
        writer = threading.Thread(target=gate.refresh, args=(w.fc1, w.fc2), daemon=True)
        writer.start()
        inside.wait()

        def work():
            with ThreadPoolExecutor(3) as pool:
                same = list(pool.map(lambda call: call().tolist(), calls)) == expected
            same &= [call().tolist() for call in calls] == expected
            gate.add_classes(w.attributes, False)
            return not same or fit().predict(w.x.numpy()).tolist() != expected[-1]

        print(in_child(work))
        loader = torch.utils.data.DataLoader(
            calls, batch_size=None, collate_fn=lambda call: call().tolist(), num_workers=1,
            multiprocessing_context="fork", timeout=60,
        )
        print(list(loader) == expected)
        done.set()
        writer.join()
    """
    assert run(PRELUDE, CALLS, script, **UNHURRIED) == ["0", "True"]


def test_python_exits_cleanly_while_daemon_threads_compute():
    script = """
        class SlowToFinalize:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        def loop(call):
            while True:
                call()

        def leave(calls, slowly):
            os.dup2(1, 2)  # a thread's traceback then fails the test
            for call in calls:
                threading.Thread(target=loop, args=(call,), daemon=True).start()
            time.sleep(0.05)
            sys.kept = slowly and SlowToFinalize()

        for slowly in (False, True, False):
            print(in_child(lambda: leave(calls, slowly)), flush=True)
    """
    assert run(PRELUDE, CALLS, script, **UNHURRIED) == ["0"] * 3
