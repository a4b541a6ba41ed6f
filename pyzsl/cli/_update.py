"""`pyzsl update` and `pyzsl export`: a trained model's life in service."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import pyzsl
from pyzsl.cli import _options as common

if TYPE_CHECKING:
    from pyzsl._io.samples import Samples
    from pyzsl.zeroshot import ZeroShotModel


def _labelled(
    model: "ZeroShotModel", path: Path, table: common.Table
) -> "Path | Samples | pyzsl.Dataset":
    from pyzsl._io.samples import is_dataset
    from pyzsl.cli import _inputs

    if _inputs.has_photos(path):
        _inputs.reader_for(model.state_, path)
        return path
    if not is_dataset(path):
        return _inputs.read_samples(model.state_, path, table, labelled=True)
    return pyzsl.load_dataset(path, **table._asdict())


def _describe(model: "ZeroShotModel") -> str:
    seen = model.seen_
    return f"{seen.sum()} seen and {(~seen).sum()} unseen classes, margin {model.margin_:.4g}"


@common.reads_tables
def update(
    folder: common.ModelArgument,
    table: common.Table,
    remove: Annotated[
        list[str] | None,
        typer.Option("--remove", "--remove-classes", metavar="CLASS", help="May be repeated."),
    ] = None,
    changed: Annotated[
        Path | None,
        typer.Option(
            "--update",
            "--update-classes",
            metavar="TABLE",
            help="Other attributes for some classes.",
        ),
    ] = None,
    add: Annotated[
        Path | None,
        typer.Option("--add", "--add-classes", metavar="TABLE", help="New classes' attributes."),
    ] = None,
    samples: Annotated[
        Path | None,
        typer.Option(
            "--samples",
            "--add-samples",
            metavar="DATA",
            help="To learn from: a folder of photos per class, or labelled features.",
        ),
    ] = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(metavar="DATA", help="Other such samples, to fit the margin and so on."),
    ] = None,
    margin: Annotated[
        float | None, typer.Option(metavar="NUMBER", help="A margin of your own.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Save it here, and leave MODEL as it is.")
    ] = None,
    backbone: common.BackboneOption = None,
    device: common.DeviceOption = None,
) -> None:
    """Change a zero-shot model's classes, teach it new samples, or calibrate it, in seconds.

    The changes are made in the order of the options below. If one fails, nothing is saved.
    """
    import numpy as np

    from pyzsl._core import is_exported, storage
    from pyzsl._io.reading import file_context
    from pyzsl.zeroshot import ZeroShotModel

    if not (remove or changed or add or samples or calibrate or margin is not None):
        raise ValueError(
            "there is nothing to do; give --add, --update, --remove, --samples, --calibrate or "
            "--margin"
        )
    model = pyzsl.load(folder, device=device, backbone=backbone)
    if not isinstance(model, ZeroShotModel):
        raise ValueError(f"{folder}: update takes a zero-shot model, not {type(model).__name__}")
    home = storage.locate(folder).parent
    before, out = _describe(model), out or home
    if remove:
        with file_context(folder):
            classes = model.state_.fitted.classes
            model.remove_classes(classes.labels(classes.rows_by_title(np.array(remove))))
    if changed:
        model.update_classes(changed)
    if add:
        model.add_classes(add)
    if samples:
        with file_context(samples):
            model.add_samples(_labelled(model, samples, table))
    if calibrate:
        with file_context(calibrate):
            model.calibrate(_labelled(model, calibrate, table))
    if margin is not None:
        model.set_margin(margin)
    if is_exported(home) and out.resolve() != home.resolve():
        model.export(out)
    else:
        model.save(out)
    print(f"Before: {before}\nNow: {_describe(model)}\nSaved the model in {out}")


def export(
    folder: common.ModelArgument,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The folder to write.")],
    backbone: common.BackboneOption = None,
) -> None:
    """Write a model with copies of its pretrained networks, so that it needs no download."""
    pyzsl.load(folder, device="cpu", backbone=backbone).export(out)
    print(f"Exported the model to {out}")
