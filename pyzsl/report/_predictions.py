"""Predictions as a CSV table."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from pyzsl._files import replacing
from pyzsl.zeroshot._classes import Classes, Name


def _as_text(name: Name) -> Name:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe leads."""
    is_formula = isinstance(name, str) and name.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{name}" if is_formula else name


@contextmanager
def predictions_file(
    path: Path, classes: Classes
) -> Iterator[Callable[[Sequence[str], Tensor, Tensor], None]]:
    """Yields write(samples, class rows, probabilities). A sample with no label has empty cells."""
    names, seen = classes.names or range(len(classes)), classes.seen.tolist()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["sample", "label", "is_seen", "probability"])

        def write(samples: Sequence[str], rows: Tensor, probabilities: Tensor) -> None:
            for sample, row, p in zip(samples, rows.tolist(), probabilities.tolist(), strict=True):
                cells = ["", "", ""] if row < 0 else [_as_text(names[row]), seen[row], f"{p:.6g}"]
                table.writerow([_as_text(sample), *cells])

        yield write
