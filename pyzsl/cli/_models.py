"""`pyzsl train`, `evaluate` and `predict`."""

import json
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from pyzsl.cli._options import DeviceOption

_Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="A folder of .mat files, or an .npz file.")
]
_Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A folder that `train` wrote.")]
_Splits = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The splits file, if not att_splits.mat.")
]

# Samples that are predicted between two updates of the progress bar.
_ROWS = 1024


class _Method(StrEnum):
    GCM_CF = "gcm-cf"


def train(
    data: _Data,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The folder to save the model in.")],
    method: Annotated[
        _Method, typer.Option(case_sensitive=False, help="The model to train.")
    ] = _Method.GCM_CF,
    splits: _Splits = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, metavar="N", help="Fixes the result.")
    ] = 0,
    epochs: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**6,
            metavar="N",
            help="Of each training run, in place of the recipe's own.",
        ),
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Train a model on a dataset's training samples."""
    from pyzsl import GCMCF, load_dataset
    from pyzsl._device import resolve
    from pyzsl.data._reading import blaming
    from pyzsl.report._tables import scores_table, show
    from pyzsl.zeroshot._storage import prepare_folder

    place, dataset = resolve(device), load_dataset(data, splits=splits)
    prepare_folder(out)
    model = {_Method.GCM_CF: GCMCF}[method](seed=seed, epochs=epochs, progress=True, device=place)
    with blaming(data):
        model.fit(
            dataset.train_features,
            dataset.train_labels,
            dataset.attributes,
            class_names=dataset.class_names,
        )
    model.save(out)
    if held_out := model._record["held_out"]:
        show(
            scores_table(
                {"GCM-CF": held_out}, "On held-out training classes, which also chose the settings"
            )
        )
    print(f"Saved the model in {out}")


def evaluate(
    model: _Model,
    data: _Data,
    splits: _Splits = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    baselines: Annotated[
        bool, typer.Option(help="Also train and score ESZSL and kernel-ridge prototypes.")
    ] = True,
    device: DeviceOption = None,
) -> None:
    """Score a model on a dataset's test samples, in percent."""
    import pyzsl
    from pyzsl.data._reading import blaming
    from pyzsl.report._tables import evaluation_table, show

    loaded, dataset = pyzsl.load(model, device=device), pyzsl.load_dataset(data, splits=splits)
    with blaming(data):
        result = pyzsl.evaluate(loaded, dataset, baselines=baselines, progress=True)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(evaluation_table(result))


def predict(
    model: _Model,
    samples: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="Features: .npy, .npz, .mat or a dataset's folder."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The table to write.")],
    device: DeviceOption = None,
) -> None:
    """Label samples, and write a row for each."""
    import pyzsl
    from pyzsl._progress import track
    from pyzsl.data._reading import blaming
    from pyzsl.data._samples import read_samples
    from pyzsl.report._predictions import predictions_file

    if out.suffix.lower() in (".npy", ".npz", ".mat", ".safetensors"):
        raise ValueError(f"{out}: --out is a CSV table, and would replace data or a model here")
    if out.is_dir():
        raise IsADirectoryError(f"{out}: is a folder, and --out is a CSV table")
    loaded = pyzsl.load(model, device=device)
    predictor = loaded._predictor
    features, names = read_samples(samples, width=predictor.model.architecture.feature_size)
    with blaming(samples):
        x = loaded._samples(features)

    failures = 0
    with predictions_file(out, predictor.classes) as write:
        for start in track(range(0, len(x), _ROWS), "Predicting"):
            labels, probabilities = predictor.top(x[start : start + _ROWS], 1)
            write(names[start : start + _ROWS], labels[:, 0], probabilities[:, 0])
            failures += int((labels < 0).sum())
    if failures:
        warnings.warn(f"{samples}: {failures} samples hold NaN, and have no label", stacklevel=1)
    print(f"Wrote {len(x)} predictions to {out}")
