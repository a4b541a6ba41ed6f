import pytest
import torch

from tests.cuda.emulator import emulated
from tests.ops.support import require, threads

DEVICES = [pytest.param("cpu", id="emulated")]
if torch.cuda.is_available():
    DEVICES.append(pytest.param("cuda", id="on_gpu", marks=pytest.mark.gpu))


@pytest.fixture(params=DEVICES)
def device(request):
    """During the test, new tensors are made where backend="cuda" takes them."""
    with emulated() if request.param == "cpu" else torch.device("cuda"), threads(1):
        require("cuda", request.param)
        yield request.param
