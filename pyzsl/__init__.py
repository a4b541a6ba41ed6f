"""Zero-shot recognition through fused counterfactual kernels."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

from pyzsl._runtime import fork  # noqa: F401  (the parent may fork before it has used anything else)

# Python started in a checkout finds these sources first, and the compiled module only if the
# installed package is searched too.
__path__ = extend_path(__path__, __name__)

__version__ = "0.1.0"
__all__ = [
    "GCMCF",
    "TFVAEGAN",
    "Contrast",
    "Dataset",
    "Explainer",
    "OpenSetRecognizer",
    "evaluate",
    "load",
    "load_captions",
    "load_dataset",
    "nn",
    "ops",
]

if TYPE_CHECKING:
    from pyzsl import nn, ops
    from pyzsl._models import evaluate, load
    from pyzsl.data import Dataset, load_captions, load_dataset
    from pyzsl.explain import Explainer
    from pyzsl.openset import OpenSetRecognizer
    from pyzsl.zeroshot import GCMCF, TFVAEGAN, Contrast

# Loaded on first use, so that `import pyzsl.ops` brings in nothing but torch and NumPy.
_HOMES = {
    "GCMCF": "zeroshot",
    "TFVAEGAN": "zeroshot",
    "Contrast": "zeroshot",
    "OpenSetRecognizer": "openset",
    "Explainer": "explain",
    "evaluate": "_models",
    "load": "_models",
    "Dataset": "data",
    "load_dataset": "data",
    "load_captions": "data",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'pyzsl' has no attribute {name!r}")
    if name in _HOMES:
        return getattr(import_module(f"pyzsl.{_HOMES[name]}"), name)
    return import_module(f"pyzsl.{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
