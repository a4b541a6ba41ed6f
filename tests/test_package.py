"""Installs the package as users do, and runs it away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROGRAM = """
import json, torch, pyzsl.nn, pyzsl._C
ones = torch.ones(1, 2)
distance = pyzsl.ops.counterfactual_distance(
    ones, ones, ones, torch.eye(2), None, activation="identity", backend="cpu"
)
print(json.dumps([distance.item(), pyzsl.__file__, pyzsl._C.__file__]))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python_without_the_editable_install(path, *arguments, cwd):
    """-S skips the .pth files, and the dependencies come through PYTHONPATH."""
    environment = os.environ | {"PYTHONPATH": f"{path}:{sysconfig.get_path('purelib')}"}
    return run(sys.executable, "-S", *arguments, cwd=cwd, env=environment)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, as on a machine without nvcc. `make release` builds the full one."""
    folder = tmp_path_factory.mktemp("dist")
    # NOTFOUND is what CMake's search leaves behind. Optimising would only take longer.
    settings = ["-Ccmake.define.CMAKE_CUDA_COMPILER=NOTFOUND", "-Ccmake.build-type=None"]
    settings += ["-Ccmake.define.CMAKE_UNITY_BUILD=ON"]
    run(sys.executable, "-m", "build", "--outdir", folder, *settings, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, wheel)
    return folder


def test_sdist_holds_every_native_source(wheel):
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {str(path.relative_to(ROOT)) for path in (ROOT / "csrc").rglob("*.*")} <= names


def test_package_built_without_nvcc_says_so(site, tmp_path):
    program = PROGRAM + "print(pyzsl.ops._backends.obstacle('cuda', ones))"
    out = python_without_the_editable_install(site, "-c", program, cwd=tmp_path)
    assert "built without CUDA" in out


def test_wheel_is_typed_and_brings_no_runtime_of_its_own(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"pyzsl/py.typed", "pyzsl/report/page.html"} <= set(names)
    assert [Path(name).name.split(".")[0] for name in names if ".so" in name] == ["_C"]


@pytest.mark.parametrize("inside", [False, True], ids=["elsewhere", "in the checkout"])
def test_installed_kernels_run(site, tmp_path, inside):
    cwd = ROOT if inside else tmp_path
    distance, source, kernels = json.loads(
        python_without_the_editable_install(site, "-c", PROGRAM, cwd=cwd)
    )
    assert distance == 2
    assert Path(source).is_relative_to(ROOT if inside else site)
    assert Path(kernels).is_relative_to(site)


def test_installed_triton_kernels_run_in_the_interpreter(site, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    program = """if True:
        import json, torch, pyzsl.kernels._all, pyzsl.ops
        found = []
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            ones, weight = torch.ones(1, 2), torch.eye(2, dtype=dtype, requires_grad=True)
            distance = pyzsl.ops.counterfactual_distance(
                ones, ones, ones, weight, None, activation="identity", backend="triton"
            )
            distance.backward()
            found.append([distance.item(), weight.grad.tolist()])
        print(json.dumps([found, pyzsl.kernels._all.__file__]))
    """
    found, kernels = json.loads(
        python_without_the_editable_install(site, "-c", program, cwd=tmp_path)
    )
    assert found == [[2, [[4, 4], [4, 4]]]] * 3
    assert Path(kernels).is_relative_to(site)


def test_installed_command_runs(site, tmp_path):
    out = python_without_the_editable_install(
        site, site / "bin" / "pyzsl", "info", "--json", cwd=tmp_path
    )
    assert json.loads(out)["backends"]["cpu"] == "available"


def test_unbuilt_sources_say_what_is_wrong(tmp_path):
    shutil.copytree(ROOT / "pyzsl", tmp_path / "pyzsl", ignore=shutil.ignore_patterns("*.so"))
    program = "import pyzsl; del pyzsl.__path__[1:]; import pyzsl.ops"
    with pytest.raises(AssertionError, match="compiled kernels are not built"):
        python_without_the_editable_install(tmp_path, "-c", program, cwd=tmp_path)


def test_modules_import_no_third_party_package_but_torch_and_numpy():
    program = (
        "import sys, numpy, torch; before = {name.split('.')[0] for name in sys.modules}\n"
        "import pyzsl.nn; after = {name.split('.')[0] for name in sys.modules}\n"
        "print(*after - before - sys.stdlib_module_names)"
    )
    assert run(sys.executable, "-c", program).split() == ["pyzsl"]
