import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pyzsl
from tests.device.on_device import check
from tests.ops.support import require
from tests.synthetic import make_dataset


def agrees(module, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", f"tests.device.{module}", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stderr.endswith("agreed\n"), done.stderr


@pytest.mark.slow
def test_every_tensor_reaches_a_second_device_and_comes_back():
    agrees("on_device")


@pytest.mark.slow
@pytest.mark.parametrize("cases", ["usual", "extended"])
def test_a_shortlist_has_fixed_launches_and_never_waits(cases):
    require("triton", "cuda" if torch.cuda.is_available() else "cpu")
    agrees("searches", cases)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_models_and_benchmarks_run_on_the_gpu_by_default():
    assert pyzsl._runtime.device.resolve(None).type == "cuda"
    check(None)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta", "", "xla"])
def test_unusable_device_is_named_in_one_line(device):
    data = make_dataset()
    with pytest.raises(ValueError, match=rf"^device '{device}' cannot be used: .*\Z"):
        pyzsl.GCMCF(device=device).fit(data.train_features, data.train_labels, data.attributes)
