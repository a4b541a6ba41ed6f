"""`pyzsl extract`."""

from pathlib import Path
from typing import Annotated

import typer

from pyzsl.cli._options import DeviceOption

_FILE, _CACHE = "dataset.npz", "cache"


def extract(
    images: Annotated[
        Path, typer.Argument(metavar="IMAGES", help="A folder with a folder of photos per class.")
    ],
    attributes: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A CSV, TSV or XLSX table with a row for each class."),
    ],
    out: Annotated[Path, typer.Option(metavar="DATA", help="The folder to write the dataset in.")],
    test: Annotated[
        Path | None, typer.Option(metavar="IMAGES", help="Test photos, laid out likewise.")
    ] = None,
    backbone: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="On the Hugging Face hub, or a folder. By default, DINOv2."
        ),
    ] = None,
    text_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Likewise, for descriptions of classes.")
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Make a dataset from photos. After an interruption, the same command goes on."""
    import numpy as np

    from pyzsl._io import extract as _extract
    from pyzsl._io.arrays import keys_of
    from pyzsl._io.described import Described
    from pyzsl._io.leaks import warn_of_leaks
    from pyzsl._io.pretrained import BACKBONE, TEXT_MODEL
    from pyzsl._io.reading import files_in, some
    from pyzsl._runtime.device import resolve

    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"{out}: is a file, and --out is a folder")
    for file in files_in(out, ".npz", ".mat") if out.exists() else []:
        if file.name != _FILE or "provenance" not in keys_of(file):
            raise FileExistsError(f"{file}: is another dataset; choose another folder")
    if any(out.resolve().is_relative_to(path.resolve()) for path in (images, test) if path):
        raise ValueError(f"{out}: lies among the photos, and would count as a class")
    place, table = resolve(device), Described(attributes, text_model or TEXT_MODEL)
    data = _extract.extract(images, test, table, backbone or BACKBONE, place, out / _CACHE)
    data.save(out / _FILE)
    warn_of_leaks(out, data)
    print(f"Attribute columns: {table.encoding.summary()}")
    if not data.seen.all():
        print(f"Unseen classes: {some(np.array(data.class_names)[~data.seen].tolist())}")
    print(f"Wrote {data} to {out}")
