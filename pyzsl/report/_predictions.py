"""Predictions as a CSV table."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from pyzsl._io.photos import is_photo
from pyzsl._runtime.files import replacing
from pyzsl.zeroshot._classes import Classes, Name

_DATA_SUFFIXES = (".npy", ".npz", ".mat", ".safetensors", ".gz", ".bin", "ubyte", ".xlsx")


def as_text(name: Name) -> Name:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe leads."""
    is_formula = isinstance(name, str) and name.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{name}" if is_formula else name


def check_table_name(path: Path, *inputs: Path) -> None:
    is_data = path.name.lower().endswith(_DATA_SUFFIXES)
    if is_data or is_photo(path) or path.resolve() in map(Path.resolve, inputs):
        raise ValueError(f"{path}: --out is a CSV table, and would replace data or a model here")
    if path.is_dir():
        raise IsADirectoryError(f"{path}: is a folder, and --out is a CSV table")


@contextmanager
def table_file(path: Path, *more_columns: str) -> Iterator[Any]:
    """Yields a CSV writer, after the header."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["sample", "label", "is_seen", "probability", *more_columns])
        yield table


@contextmanager
def predictions_file(
    path: Path, classes: Classes, top: int = 1
) -> Iterator[Callable[[Sequence[Name], Tensor, Tensor], None]]:
    """Yields write(samples, class rows, probabilities), the last two [N, top].

    A place with no label has empty cells.
    """
    names, seen = classes.names or range(len(classes)), classes.seen.tolist()
    others = [f"{name}_{place}" for place in range(2, top + 1) for name in ("label", "probability")]
    with table_file(path, *others) as table:

        def write(samples: Sequence[Name], rows: Tensor, probabilities: Tensor) -> None:
            for sample, own, ps in zip(samples, rows.tolist(), probabilities.tolist(), strict=True):
                cells: list[Name] = []
                for row, p in zip(own, ps, strict=True):
                    cells += ["", ""] if row < 0 else [as_text(names[row]), f"{p:.6g}"]
                cells.insert(1, "" if own[0] < 0 else seen[own[0]])
                table.writerow([as_text(sample), *cells])

        yield write
