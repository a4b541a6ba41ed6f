"""Options that several commands take."""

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
