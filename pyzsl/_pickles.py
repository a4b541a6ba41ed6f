"""Migrates format 1's pickles of models and datasets, which name the private modules of their day.

pickle looks a class up in `sys.modules`, so that is where the way to its present home must stand.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "_learning.space": "_core.sample_encoders",
    "data._attributes": "_io.attributes",
    "data._dataset": "_io.dataset",
    "explain._labelling": "explain._classifier",
    "explain._speaker": "explain._model",
    "openset._rules": "openset._scoring",
    "zeroshot._classes": "_core.classes",
    "zeroshot._embedding": "_core.class_encoders",
    "zeroshot._methods": "zeroshot._estimator",
    "zeroshot._recipe": "zeroshot._config",
    "zeroshot._sample_gates": "zeroshot._two_stage",
    "zeroshot._staged": "zeroshot._two_stage",
}
_RENAMED = {
    "Linear": "LinearClassifier",
    "Memory": "FeatureBank",
    "Speaker": "Captioner",
    "StagedPredictor": "TwoStagePredictor",
    "ZeroShot": "ZeroShotClassifier",
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if not name[0].isupper():  # only classes were pickled
            raise AttributeError(name)
        home = import_module(f"pyzsl.{_MOVED[self.__name__.removeprefix('pyzsl.')]}")
        return getattr(home, _RENAMED.get(name, name))


sys.modules.update({f"pyzsl.{old}": _Moved(f"pyzsl.{old}") for old in _MOVED})
