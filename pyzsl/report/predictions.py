"""Predictions and explanations, as a CSV table, paragraphs or JSON. A sample with NaN has none."""

import csv
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from math import isfinite, isnan
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyzsl._core import Classes, Name
from pyzsl._io.photos import is_photo
from pyzsl._runtime.files import replacing
from pyzsl.explain import Reason

if TYPE_CHECKING:
    import pandas as pd

_DATA_SUFFIXES = (".npy", ".npz", ".mat", ".safetensors", ".gz", ".bin", "ubyte", ".xlsx")
# The cells label, is_seen and probability of a sample that is of no class, and the columns that a
# table gains where that can happen.
REJECTED, REJECTION_COLUMNS = (-1, False, ""), ("unknown_score", "nearest")


def as_text(name: Name) -> Name:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe leads."""
    is_formula = isinstance(name, str) and name.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{name}" if is_formula else name


def write_frame(path: Path, frame: "pd.DataFrame") -> None:
    with replacing(path) as file:
        texts = frame.select_dtypes(exclude=["number", "bool"])
        frame = frame.assign(**{str(name): texts[name].map(as_text) for name in texts})
        frame.to_csv(file, index=False, lineterminator="\n", errors="backslashreplace")


def write_frames(folder: Path, frames: Mapping[str, "pd.DataFrame"]) -> None:
    """As NAME.csv. Those are common names, so only a table of the same kind is replaced."""
    paths = {name: folder / f"{name}.csv" for name in frames}
    for name, path in paths.items():
        header = ",".join(frames[name].columns).encode()
        if path.exists():
            with path.open("rb") as file:
                if file.readline(len(header) + 2).rstrip() != header:
                    raise FileExistsError(f"{path}: is another table; choose another folder")
    for name, path in paths.items():
        write_frame(path, frames[name])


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
    path: Path, classes: Classes, top: int = 1, threshold: float | None = None
) -> Iterator[Callable[[Sequence[Name], Tensor, Tensor, Tensor | None], None]]:
    """Yields write(samples, class rows [N, top], probabilities [N, top], unknown scores [N]).

    A place with no label has empty cells. The scores are for a `threshold`.
    """
    names, seen = classes.titles, classes.seen.tolist()
    others = [f"{name}_{place}" for place in range(2, top + 1) for name in ("label", "probability")]

    def cells_of(rows: list[int], probabilities: list[float], score: float) -> list[Name]:
        cells: list[Name] = []
        for row, p in zip(rows, probabilities, strict=True):
            cells += ["", ""] if row < 0 else [as_text(names[row]), f"{p:.6g}"]
        cells.insert(1, "" if rows[0] < 0 else seen[rows[0]])
        if threshold is None:
            return cells
        more = ["" if isnan(score) else f"{score:.6g}", cells[0]]
        return [*REJECTED, *[""] * len(others), *more] if score > threshold else cells + more

    with table_file(path, *others, *(() if threshold is None else REJECTION_COLUMNS)) as table:

        def write(
            samples: Sequence[Name], rows: Tensor, probabilities: Tensor, scores: Tensor | None
        ) -> None:
            columns = rows, probabilities, torch.zeros(len(rows)) if scores is None else scores
            for sample, *own in zip(samples, *(t.tolist() for t in columns), strict=True):
                table.writerow([as_text(sample), *cells_of(*own)])

        yield write


def gate_text(reason: Reason) -> str:
    side, odds = "seen" if reason.is_seen else "unseen", reason.log_odds
    return f"{side}, by log-odds of {abs(odds):.1f}" if odds and isfinite(odds) else side


def as_paragraph(sample: Name, reason: Reason | None) -> str:
    if reason is None:
        return f"{sample}: no label, since it holds NaN"
    if reason.is_rejected:
        return f"{sample}: none of the classes; the nearest is {reason.runner_up}"
    lines = {
        "gate": reason.contrast and gate_text(reason),
        "runner-up": str(reason.runner_up),
        "contrast": reason.contrast,
        "sentence": reason.sentence,
        "in words": reason.contrast_sentence,
    }
    chance = "" if reason.probability is None else f" ({reason.probability:.0%})"
    details = (f"  {title + ':':11}{text}" for title, text in lines.items() if text)
    return "\n".join([f"{sample}: {reason.label}{chance}", *details])


def write_reasons(path: Path, samples: Sequence[Name], reasons: Sequence[Reason | None]) -> None:
    columns = "log_odds", "runner_up", "contrast", "sentence", "contrast_sentence"
    with table_file(path, *columns) as table:
        for sample, r in zip(samples, reasons, strict=True):
            if r is None:
                table.writerow([as_text(sample), *[""] * (3 + len(columns))])
                continue
            numbers = (
                "" if value is None else f"{value:.6g}" for value in (r.probability, r.log_odds)
            )
            said = (str(own or "") for own in (r.contrast, r.sentence, r.contrast_sentence))
            texts = map(as_text, (r.runner_up, *said))
            table.writerow([as_text(sample), as_text(r.label), r.is_seen, *numbers, *texts])


def reasons_as_json(samples: Sequence[Name], reasons: Sequence[Reason | None]) -> str:
    rows = [
        {"sample": sample} | ({"label": None} if reason is None else asdict(reason))
        for sample, reason in zip(samples, reasons, strict=True)
    ]
    # JSON has no infinity and no NaN.
    return json.dumps(json.loads(json.dumps(rows), parse_constant=lambda _: None), indent=2)
