"""What works on a model of any kind."""

import os
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

import numpy as np

import pyzsl
from pyzsl._core import BaseModel
from pyzsl._io.extract import read_test_photos
from pyzsl._io.samples import File, Samples
from pyzsl._runtime.device import Device
from pyzsl.data import Dataset


def load(folder: File, *, device: Device = None, backbone: File | None = None) -> BaseModel[Any]:
    """Opens a model of any class that `save` wrote. Nothing is unpickled.

    `device` is where it predicts: by default, a GPU if there is one. `GCMCF.load` and the like open
    a model of their own class alone, and tell a type checker so. `backbone` is the folder or hub
    name of the network that reads its photos, if that has moved.
    """
    for module in iter_modules(pyzsl.__path__):  # a kind joins the registry when it is imported
        if module.name[0] != "_" and module.name not in ("cli", "kernels", "report"):
            import_module(f"pyzsl.{module.name}")
    return BaseModel.load(folder, device=device, backbone=backbone)


def evaluate(
    model: BaseModel[Any],
    data: Dataset | File,
    *,
    baselines: bool = True,
    include_training: bool = False,
    progress: bool = False,
    agreement: float | None = None,
    margin: float | None = None,
    false_rejection: float | None = None,
    tables: bool = False,
) -> dict[str, Any]:
    """Scores in percent on `data.test`. Accuracies are means over classes.

    For a model that reads photos, `data` may be a folder with a folder of them for each class.
    Test samples that the model was trained or calibrated on are left out, with a warning.
    `include_training` scores them too, and scores `data.train` if there is no test sample.
    Calibration samples are also scored if no other is left.
    `agreement` scores a search that is tuned to it, on up to half of the test samples and without
    their labels. `margin` stands in for `margin_`. The model itself stays as it is.

    An `OpenSetRecognizer` gives the scores of its own `evaluate`. A zero-shot model gives:

    - `zsl_top1`, `unseen`, `seen`, `harmonic`, `ausuc` and `gate_auroc`. Each is None if it needs
      a side that has no test sample, and `zsl_top1` also if there is only one unseen class.
    - `baselines`, unless that argument is false: the same for `eszsl` and `kernel_ridge`. These
      are first tuned and trained on `data.train`, with the model's attributes.
    - `left_out`, the number of samples that were left out, or None if the model cannot tell.
      If such samples were scored, their number is `included_training`.
    - `search`, with `agreement`: the `choice`, and its `agreement` on the other samples.
    - `protocol`: the method, seed, settings and split, and what else the samples were used for.
    - `rejected`, with `false_rejection`: the shares of `seen`, `unseen` and `unlisted` classes'
      samples that are rejected, and the `auroc` for the last. The other scores reject nothing.
    - `tables`, on request: the DataFrames `samples`, `classes`, `confusions`, `curve`,
      `calibration` and `risk_coverage`. `calibration_error` comes with them.
    """
    source: Dataset | Samples
    if isinstance(data, str | os.PathLike) and model.state_.provenance.backbone is not None:
        source = read_test_photos(model.state_.reader, Path(data), progress=progress)
        rows = np.arange(len(source.names))
    elif isinstance(data, Dataset):
        source, rows = data, data.test if len(data.test) or not include_training else data.train
    else:
        raise TypeError(f"data must be a pyzsl.Dataset, not {type(data).__name__}")
    model.state_.check_backbone(source)
    if len(rows) == 0:
        raise ValueError("the dataset has no test samples")
    return model.evaluate_on(
        source,
        rows,
        baselines=baselines,
        include_training=include_training,
        progress=progress,
        agreement=agreement,
        margin=margin,
        false_rejection=false_rejection,
        tables=tables,
    )
