"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="DEVICE",
        help="cpu, cuda, cuda:1 and so on. By default, a GPU if there is one.",
    ),
]
DataArgument = Annotated[
    Path, typer.Argument(metavar="DATA", help="A folder of .mat files, or an .npz file.")
]
ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A folder that `train` wrote.")
]
SplitsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The splits file, if not att_splits.mat.")
]
