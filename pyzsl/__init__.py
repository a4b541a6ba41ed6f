"""Zero-shot recognition through fused counterfactual kernels."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

from pyzsl import _pickles
from pyzsl._runtime import fork  # the parent may fork before it has used anything else

# Python started in a checkout finds these sources first, and the compiled module only if the
# installed package is searched too.
__path__ = extend_path(__path__, __name__)
__version__ = "0.1.0"

if TYPE_CHECKING:
    from pyzsl import nn, ops
    from pyzsl._compare import Comparison, compare
    from pyzsl._core import BaseModel, ClassKFold, harmonic_score
    from pyzsl._io.extract import extract
    from pyzsl._models import evaluate, load
    from pyzsl.data import Dataset, list_photos, load_captions, load_dataset
    from pyzsl.explain import Explainer
    from pyzsl.openset import OpenSetRecognizer
    from pyzsl.zeroshot import GCMCF, TFVAEGAN, Contrast

__all__ = ["GCMCF", "TFVAEGAN", "BaseModel", "Contrast", "Explainer", "OpenSetRecognizer"]
__all__ += ["ClassKFold", "Dataset", "evaluate", "harmonic_score", "load", "load_captions"]
__all__ += ["Comparison", "compare", "extract", "list_photos", "load_dataset", "nn", "ops"]


def __getattr__(name: str) -> Any:
    """Loads a name on first use, so that `import pyzsl.ops` brings in only torch and NumPy."""
    if name in ("nn", "ops"):
        return import_module(f"pyzsl.{name}")
    if name in __all__:
        for home in (
            "data",
            "_io.extract",
            "_core",
            "_models",
            "zeroshot",
            "openset",
            "explain",
            "_compare",
        ):
            if name in vars(module := import_module(f"pyzsl.{home}")):
                return getattr(module, name)
    raise AttributeError(f"module 'pyzsl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
