"""The rows of a CSV, TSV or XLSX table, as people save them."""

import csv
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from pyzsl._io.numbers import as_cell, is_number
from pyzsl._io.reading import MAX_TEXT_BYTES, FileError, parsing, text_lines
from pyzsl._runtime.warn import warn

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
# In order of preference: a decimal comma never comes with the separator comma.
_SEPARATORS = "\t;|,"
# The rows from which the layout is told.
_HEAD = 200


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    """Without titles, empty rows and empty columns. All rows are as long as the first."""

    first: Row
    rows: Iterator[Row]  # the others, read on demand
    separator: str  # empty for a workbook


def _filled(rows: Iterable[tuple[int, Iterable[object]]]) -> Iterator[Row]:
    for line, cells in rows:
        if any(stripped := [*map(as_cell, cells)]):
            yield Row(line, stripped)


def _separator(lines: list[str]) -> str:
    """The one that splits the most rows into the same number of cells."""

    def agreement(separator: str) -> int:
        widths = Counter[int]()
        with suppress(csv.Error):
            widths.update(map(len, csv.reader(lines, delimiter=separator, skipinitialspace=True)))
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max(_SEPARATORS, key=agreement)
    return best if agreement(best) else " "


def _text_rows(path: Path, limit: int) -> tuple[Iterator[Row], str]:
    lines = text_lines(path, limit)
    head = list(islice(lines, _HEAD))
    separator = _separator(head)
    reader = csv.reader(chain(head, lines), delimiter=separator, skipinitialspace=True, strict=True)

    def rows() -> Iterator[tuple[int, list[str]]]:
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise FileError(
                path, f"line {start} is cut off, or has a stray quotation mark ({error})"
            ) from error

    return _filled(rows()), separator


def _sheet_rows(path: Path) -> Iterator[Row]:
    import openpyxl

    with parsing(path, "an Excel .xlsx file") as file:
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_TEXT_BYTES:
            raise FileError(path, f"unpacks to over the limit of {MAX_TEXT_BYTES} bytes")
        sheets = {}
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()
            if sheet.sheet_state == "visible" and (
                rows := list(_filled(enumerate(sheet.values, 1)))
            ):
                sheets[sheet.title] = rows
    if len(sheets) > 1:
        warn(f"{path}: only its first sheet, {next(iter(sheets))!r}, is read")
    return iter(next(iter(sheets.values()), []))


def _without_titles(head: list[Row]) -> list[Row]:
    """A title leaves the last column empty, and fills one cell or under half of them."""
    counts = [sum(map(bool, row.cells)) for row in head]
    usual = sorted(counts)[len(counts) // 2]
    last = max(i for i, cell in enumerate(head[counts.index(usual)].cells) if cell)
    for start, (row, count) in enumerate(zip(head, counts, strict=True)):
        spans = len(row.cells) > last and bool(row.cells[last])
        measures = len(row.cells) > last and all(
            is_number(cell) and not cell.isdecimal() for cell in row.cells if cell
        )
        if spans or measures or (count > 1 and 2 * count >= usual):
            return head[start:]
    return head


def read_table(path: Path, limit: int = MAX_TEXT_BYTES, *, whole_rows: bool = False) -> Table:
    """`limit` is a text file's size in bytes. With `whole_rows`, a short line is an error."""
    if path.suffix.lower() not in SUFFIXES:
        raise FileError(path, f"a table's name must end in one of {', '.join(SUFFIXES)}")
    is_sheet = path.suffix.lower() == ".xlsx"
    rows, separator = (_sheet_rows(path), "") if is_sheet else _text_rows(path, limit)
    head = list(islice(rows, _HEAD))
    if not head:
        raise FileError(path, "the table is empty")
    head = _without_titles(head)
    if separator == " " and head[0].cells[0] == "#":  # NumPy's header
        del head[0].cells[0]
    width = len(head[0].cells)
    kept = sorted({i for row in head for i, cell in enumerate(row.cells[:width]) if cell})

    def aligned(row: Row) -> Row:
        if whole_rows and separator and len(row.cells) <= kept[-1]:
            raise FileError(
                path, f"line {row.line} is cut off: it is shorter than line {head[0].line}"
            )
        padded = row.cells + [""] * (width - len(row.cells))
        cells = padded[:width] if len(kept) == width else [padded[column] for column in kept]
        if sum(map(bool, cells)) < sum(map(bool, row.cells)):
            raise FileError(
                path,
                f"line {row.line} has more cells than line {head[0].line}, the table's first"
                + f"; a cell that holds {separator!r} needs quotation marks" * bool(separator),
            )
        return Row(row.line, cells)

    return Table(aligned(head[0]), map(aligned, chain(head[1:], rows)), separator)
