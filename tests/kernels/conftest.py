from importlib.util import find_spec

import pytest
import torch

from tests.ops.conftest import one_thread  # noqa: F401  (it applies here too)
from tests.ops.support import require

# These import the kernels. Without Triton, the contract tests report that it is missing.
collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture(
    params=[pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"]
)
def real_tiles(request, monkeypatch):
    """Runs on a GPU, or in the interpreter with a GPU's tiles in place of its own large ones."""
    require("triton", request.param)
    monkeypatch.setattr("pyzsl.kernels._tiling.INTERPRETED", False)
    monkeypatch.setattr("pyzsl.kernels._tuning._chosen", {})
    with torch.device(request.param):
        yield
