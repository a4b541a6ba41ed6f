import os
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests import tiers

# Triton reads this when it is imported. With a GPU, its kernels are tested there instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Spares torch.compile its trial of the C++ compiler.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    tiers.mark_slow(items)
    # A core takes a file at a time. With the short ones last, none waits long for another.
    items.sort(key=lambda item: tiers.folder_of(item) in tiers.GRIDDED)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("PYZSL_DATA"):
        pytest.skip("PYZSL_DATA is not set")
    return Path(os.environ["PYZSL_DATA"]).resolve()


@pytest.fixture
def quick_judge(monkeypatch):
    """For tests of an explainer's scores that do not need `class_accuracy` to be good."""
    from pyzsl.explain import _evaluate

    monkeypatch.setattr(_evaluate, "_CONFIG", _evaluate._CONFIG.changed({"least_steps": 1}))


@pytest.fixture(scope="session", autouse=True)
def own_inductor_cache(tmp_path_factory):
    """torch reuses cached code that it wrote for a CPU with wider vectors, and that crashes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@contextmanager
def patching_once():
    """Triton's interpreter patches its language anew for every call of a device function.

    That is most of its time, and once for each module has the same effect.
    """
    with pytest.MonkeyPatch.context() as patch:
        if find_spec("triton"):
            from triton.runtime.interpreter import InterpretedFunction

            patch_and_call, modules = InterpretedFunction.__call__, set()

            def call(self, *arguments, **options):
                if self.fn.__module__ in modules:
                    return self.rewrite()(*arguments, **options)
                modules.add(self.fn.__module__)
                return patch_and_call(self, *arguments, **options)

            patch.setattr(InterpretedFunction, "__call__", call)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    with patching_once():
        yield
