"""When the back end cannot run, it says why."""

from types import SimpleNamespace

import pytest
import torch

from pyzsl.ops import _triton
from tests.ops.test_process import run

TRY = """
    import torch
    from pyzsl import ops

    arguments = torch.ones(1, 2), torch.tensor([True, False])
    ops.topk_gate(*arguments)
    ops.topk_gate(*arguments, backend="triton")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "reason"),
    [
        ("", "CPU tensors need TRITON_INTERPRET=1"),
        ("import sys; sys.modules['triton'] = None", "Triton is not installed"),
        (
            "import os, triton; os.environ['TRITON_INTERPRET'] = '1'",
            "TRITON_INTERPRET changed after Triton was imported",
        ),
    ],
    ids=["no interpreter", "no Triton", "interpreter too late"],
)
def test_process_that_cannot_run_it_is_told_why(prelude, reason):
    error = run(prelude, TRY, succeeds=False, TRITON_INTERPRET="0")
    assert f'RuntimeError: backend="triton" cannot run: {reason}.' in error


def test_float64_and_other_devices_are_refused():
    assert "float64" in _triton.obstacle(torch.empty(0, dtype=torch.float64))
    assert "on meta" in _triton.obstacle(torch.empty(0, device="meta"))


@pytest.mark.parametrize(
    ("capability", "reason"),
    [((7, 5), "it needs sm_80 or later, and this card is sm_75"), ((8, 0), None), ((12, 0), None)],
)
def test_card_must_be_ampere_or_later(monkeypatch, capability, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    tensor = SimpleNamespace(dtype=torch.float32, is_cpu=False, is_cuda=True, device="cuda:0")
    assert _triton.obstacle(tensor) == reason
