"""What works on a model of any kind."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import pyzsl
from pyzsl._core import BaseModel
from pyzsl._io.samples import File
from pyzsl._runtime.device import Device
from pyzsl.data import Dataset


def load(folder: File, *, device: Device = None, backbone: File | None = None) -> BaseModel[Any]:
    """Opens a model of any class that `save` wrote. Nothing is unpickled.

    `device` is where it predicts: by default, a GPU if there is one. `GCMCF.load` and the like open
    a model of their own class alone, and tell a type checker so. `backbone` is the folder or hub name of
    the network that reads its photos, if that has moved.
    """
    for module in iter_modules(pyzsl.__path__):  # a kind joins the registry when it is imported
        if module.name[0] != "_" and module.name not in ("cli", "kernels", "report"):
            import_module(f"pyzsl.{module.name}")
    return BaseModel.load(folder, device=device, backbone=backbone)


def evaluate(
    model: BaseModel[Any],
    data: Dataset,
    *,
    baselines: bool = True,
    include_training: bool = False,
    progress: bool = False,
    agreement: float | None = None,
) -> dict[str, Any]:
    """Scores in percent on `data.test`. Accuracies are means over classes.

    Test samples that the model was trained or calibrated on are left out, with a warning.
    `include_training` scores them too, and scores `data.train` if there is no test sample.
    Calibration samples are also scored if no other is left.
    `agreement` scores a search that is tuned to it, on up to half of the test samples and without
    their labels. The model itself stays as it is.

    An `OpenSetRecognizer` gives the scores of its own `evaluate`. A zero-shot model gives:

    - `zsl_top1`, `unseen`, `seen`, `harmonic`, `ausuc` and `gate_auroc`. Each is None if it needs
      a side that has no test sample, and `zsl_top1` also if there is only one unseen class.
    - `baselines`, unless that argument is false: the same for `eszsl` and `kernel_ridge`. These
      are first tuned and trained on `data.train`, with the model's attributes.
    - `left_out`, the number of samples that were left out, or None if the model cannot tell.
      If such samples were scored, their number is `included_training`.
    - `search`, with `agreement`: the `choice`, and its `agreement` on the other samples.
    """
    if not isinstance(data, Dataset):
        raise TypeError(f"data must be a pyzsl.Dataset, not {type(data).__name__}")
    rows = data.test if len(data.test) or not include_training else data.train
    if len(rows) == 0:
        raise ValueError("the dataset has no test samples")
    return model.evaluate_on(
        data,
        rows,
        baselines=baselines,
        include_training=include_training,
        progress=progress,
        agreement=agreement,
    )
