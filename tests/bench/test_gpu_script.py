import json
import os
import subprocess
import sys
from pathlib import Path
from pkgutil import iter_modules

import pytest

from tests.native import test_native
from tests.ops.support import require

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# The four packages and what they depend on.
ALLOWED = {
    *("torch", "torchgen", "functorch", "filelock", "fsspec", "jinja2", "markupsafe", "mpmath"),
    *("networkx", "setuptools", "sympy", "typing_extensions", "triton", "numpy"),
    *("pytest", "py", "iniconfig", "packaging", "pluggy", "pygments", "pyzsl"),
}


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param(["contracts", "models", "timing"], id="usual"),
        pytest.param(["huge", "memcheck"], id="others"),
    ],
)
def test_dry_run_needs_only_torch_triton_numpy_and_pytest(tmp_path, steps):
    require("triton")
    for tool in ("c++", "cmake", "ninja"):
        test_native.require(tool)
    installed = {module.name for module in iter_modules([str(Path(pytest.__file__).parents[1])])}
    hidden = [name for name in installed - ALLOWED if not name.startswith("_")]
    assert "rich" in hidden
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n"
    )
    done = subprocess.run(
        [sys.executable, ROOT / "bench" / "gpu.py", tmp_path, "--dry", "--steps", *steps],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        check=False,
    )
    log = (tmp_path / "gpu.log").read_text()
    assert done.returncode == 0, log
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert set(report["steps"]) == {"build", *steps}
    reads_memory_events = "tests/cuda/test_kernels.py::test_scratch_does_not_grow" in log
    assert reads_memory_events == ("contracts" in steps)
    assert ("two_billion" in log) == ("huge" in steps)
    if "contracts" in steps:
        assert "tests/nn/test_gpu.py::" in log
        assert "rich" in report["steps"]["models"]["needs"]
        assert report["cases"][0]["targets"]["speedup"]["measured"] > 0
