"""`pyzsl train`, `evaluate` and `predict`."""

import json
import warnings
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pyzsl.cli._options import DeviceOption

if TYPE_CHECKING:
    from torch import Tensor

_Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="A folder of .mat files, or an .npz file.")
]
_Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A folder that `train` wrote.")]
_Splits = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The splits file, if not att_splits.mat.")
]

# Samples that are predicted between two updates of the progress bar.
_ROWS = 1024
# Samples on which an approximate mode is held to the exact one.
_CHECKED_ROWS = 256


class _Method(StrEnum):
    GCM_CF = "gcm-cf"


class _Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"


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
    """Train a model on a dataset's training samples.

    Under `torchrun -m pyzsl train`, the processes share each batch and the first saves the model.
    """
    from pyzsl import GCMCF, load_dataset
    from pyzsl.cli._torchrun import joined
    from pyzsl.data._reading import blaming
    from pyzsl.report._tables import scores_table, show
    from pyzsl.zeroshot._storage import prepare_folder

    with joined(device) as job:
        dataset = load_dataset(data, splits=splits)
        if job.leads:
            prepare_folder(out)
        model = {_Method.GCM_CF: GCMCF}[method](
            seed=seed, epochs=epochs, progress=True, device=job.device, distributed=job.distributed
        )
        with blaming(data):
            model.fit(
                dataset.train_features,
                dataset.train_labels,
                dataset.attributes,
                class_names=dataset.class_names,
            )
    if not job.leads:
        return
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
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Labels for each sample.")] = 1,
    precision: Annotated[
        _Precision, typer.Option(case_sensitive=False, help="Of the generator's product.")
    ] = _Precision.FLOAT32,
    shortlist: Annotated[
        int | None,
        typer.Option(
            min=2, max=2**20, metavar="N", help="Try only each sample's N likeliest classes."
        ),
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Label samples, and write a row for each."""
    import pyzsl
    from pyzsl._progress import track
    from pyzsl.data._reading import blaming
    from pyzsl.data._samples import read_samples
    from pyzsl.report._predictions import predictions_file
    from pyzsl.zeroshot._gcmcf import as_mode
    from pyzsl.zeroshot._predictor import EXACT

    if out.suffix.lower() in (".npy", ".npz", ".mat", ".safetensors"):
        raise ValueError(f"{out}: --out is a CSV table, and would replace data or a model here")
    if out.is_dir():
        raise IsADirectoryError(f"{out}: is a folder, and --out is a CSV table")
    loaded, mode = pyzsl.load(model, device=device), as_mode(precision.value, shortlist)
    predictor = loaded._predictor
    if top > len(predictor.classes):
        raise ValueError(f"--top is {top}, but {model} has {len(predictor.classes)} classes")
    features, names = read_samples(samples, width=predictor.model.architecture.feature_size)

    def block(start: int, count: int) -> "Tensor":
        with blaming(samples):
            return loaded._samples(features[start : start + count], first_row=start)

    first = block(0, _CHECKED_ROWS)
    if mode != EXACT:
        print(
            f"On the first {len(first)} samples, {predictor.agreement(first, mode):.1%} of the "
            "labels are those of the exact search"
        )
    failures = 0
    with predictions_file(out, predictor.classes, top) as write:
        for start in track(range(0, len(features), _ROWS), "Predicting"):
            labels, probabilities = predictor.top(block(start, _ROWS), top, mode)
            write(names[start : start + _ROWS], labels, probabilities)
            failures += int((labels[:, 0] < 0).sum())
    if failures:
        warnings.warn(f"{samples}: {failures} samples hold NaN, and have no label", stacklevel=1)
    print(f"Wrote {len(features)} predictions to {out}")
