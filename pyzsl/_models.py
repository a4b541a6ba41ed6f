"""What works on a model of any kind."""

import os
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from pyzsl._core import storage
from pyzsl._core.estimator import Saved, plain_torch
from pyzsl._io.labelled import Labelled
from pyzsl._io.reading import file_context
from pyzsl._runtime.device import Device, resolve
from pyzsl.data import Dataset
from pyzsl.explain import Explainer, _explainer
from pyzsl.openset import OpenSetRecognizer, _recognizer
from pyzsl.zeroshot import _evaluate, _methods
from pyzsl.zeroshot._estimator import Estimator, as_mode


def load(folder: str | os.PathLike[str], *, device: Device = None) -> Any:
    """Opens a model of any class that `save` wrote. Nothing is unpickled.

    `device` is where it predicts: by default, a GPU if there is one.
    """
    file, place = storage.locate(Path(folder)), resolve(device)
    model: Saved[Any]
    with file_context(file), plain_torch(place):
        tensors, config = storage.read(file)
        try:
            arguments = deepcopy(config["parameters"]) | {"device": device}
            if config["method"] in _methods.METHODS:
                model = _methods.estimator(config["method"], **arguments)
            elif config["method"] == _recognizer.METHOD:
                model = OpenSetRecognizer(**arguments)
            elif config["method"] == _explainer.METHOD:
                model = Explainer(**arguments)
            else:
                raise ValueError(f"holds a {config['method']!r} model; upgrade pyzsl to open it")
            model._open(tensors, config)
        except (LookupError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"damaged: its configuration and tensors do not fit ({error})"
            ) from error
        model._move(place)
    return model


def evaluate(
    model: Estimator | OpenSetRecognizer,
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

    Returns:
        `zsl_top1`, `unseen`, `seen`, `harmonic`, `ausuc` and `gate_auroc`, each None if it needs a
        side that has no test sample; `zsl_top1` also needs two unseen classes to choose between.
        Unless `baselines` is false, `baselines` holds the same for `eszsl` and `kernel_ridge`.
        These are tuned and trained on `data.train` first, with the model's attributes.
        An `OpenSetRecognizer` gives the scores of its own `evaluate`.
        If samples were left out, `left_out` is their number; it is None if the model cannot tell.
        If they were scored, their number is `included_training`.
        With `agreement`, `search` holds the `choice`, and its `agreement` on the other samples.
    """
    if not isinstance(data, Dataset):
        raise TypeError(f"data must be a pyzsl.Dataset, not {type(data).__name__}")
    if isinstance(model, Explainer):
        raise TypeError("an Explainer is scored on captions, by its own `evaluate`")
    rows = data.test if len(data.test) or not include_training else data.train
    if len(rows) == 0:
        raise ValueError("the dataset has no test samples")
    model, mode = copy(model), as_mode(agreement=agreement)
    if isinstance(model, OpenSetRecognizer):
        if agreement is not None:
            raise ValueError("agreement does not apply to an open-set model")
        labels = data.labels
        if data.class_names is not None and model.classes_.dtype.kind != "i":
            labels = np.array(data.class_names)[labels]
        source = Labelled(
            data.features, labels, data.train, rows, None, data._columns, data.pictures
        )
        return model._evaluate(*model._test_of(source), baselines, include_training, progress)
    train, test = (_evaluate.Part.of(model, data, own) for own in (data.train, rows))
    assert test is not None
    if not model._knows_samples:
        _evaluate.recognise(model, train, test, len(data.attributes))
    parts = _evaluate.without_leaks(model, train, test, include_training)
    return _evaluate.evaluate(
        model, *parts, baselines=baselines, progress=progress, mode=mode
    ).scores
