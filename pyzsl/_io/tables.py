"""Where a table lies in its file, as people save it: text, a workbook or Parquet."""

import csv
import re
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from io import StringIO
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from pyzsl._io.cells import (
    NA_SPELLINGS,
    are_whole,
    as_cell,
    counts,
    is_number,
    is_text,
    is_value,
    role_of,
)
from pyzsl._io.reading import MAX_TEXT_BYTES, FileError, open_text, parsing
from pyzsl._runtime.warn import warn

_TEXT, _PACKED = (".csv", ".tsv", ".txt"), ("", ".gz", ".bz2", ".xz", ".zip")
SUFFIXES = (*(text + packed for text in _TEXT for packed in _PACKED), ".xlsx", ".parquet")
# In order of preference: a decimal comma never comes with the separator comma.
_SEPARATORS = "\t;|,"
# The rows that show a table's layout: so many, or in a wide table those that hold so many cells.
_HEAD, _LEAST_HEAD, _HEAD_CELLS = 200, 16, 20_000
# What is converted at a time: characters of text, and rows of Parquet.
_BLOCK, _PARQUET_ROWS = 1 << 23, 1024
_THREADS = 2

Rows = dict[int, list[str]]  # by the line on which they start
# Some columns as an array of numbers, and the cells of some others.
Block = tuple[Any, list[list[str]]]


class _QuoteError(ValueError):
    """A table that may have been written without quoting."""


class TableOptions(NamedTuple):
    """What settles an ambiguous table. `load_dataset` describes them."""

    header: bool | None = None
    columns: Sequence[str | int] | None = None
    decimal: str | None = None


def is_table(path: Path) -> bool:
    return path.name.lower().endswith((*SUFFIXES, ".token"))  # Flickr30k's captions


def _filled(rows: Iterable[tuple[int, Iterable[object]]]) -> Iterator[tuple[int, list[str]]]:
    return ((line, cells) for line, row in rows if any(cells := [*map(as_cell, row)]))


def _separator(lines: list[str]) -> str:
    """The one that splits the most lines into the same number of cells, or else spaces."""
    lines = [re.sub('"[^"]*"', "", line) for line in lines]
    found = {own: Counter(line.count(own) for line in lines if own in line) for own in _SEPARATORS}
    common = [own for own in _SEPARATORS if 3 * found[own].total() > len(lines)]
    return max(common, key=lambda own: max(found[own].values()), default=" ")


def _sheet_rows(path: Path) -> Rows:
    import openpyxl

    with parsing(path, "an Excel .xlsx file") as file:
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_TEXT_BYTES:
            raise FileError(path, f"unpacks to over the limit of {MAX_TEXT_BYTES} bytes")
        sheets = {}
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()
            if sheet.sheet_state == "visible" and (
                rows := dict(_filled(enumerate(sheet.values, 1)))
            ):
                sheets[sheet.title] = rows
    if len(sheets) > 1:
        warn(f"{path}: only its first sheet, {next(iter(sheets))!r}, is read")
    return next(iter(sheets.values()), {})


def _entries(vectors: Any) -> list[Any]:
    """A column for each place in the vectors. A missing one has every entry missing."""
    rows = vectors.to_numpy(zero_copy_only=False)
    gap = np.full(max(len(row) for row in [(), *rows] if row is not None), np.nan)
    return [*map(pa.array, np.stack([gap if row is None else row for row in rows]).T)]


def _parquet_batches(path: Path) -> Iterator[Any]:
    """As they would be in text: pandas' index comes first, and a vector takes many columns."""
    import pyarrow.parquet as pq

    with parsing(path, "a Parquet file") as file:
        schema = (parquet := pq.ParquetFile(file)).schema_arrow
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        entries = {own.name: getattr(own.type, "value_type", pa.null()) for own in schema}
        # Lists of whole numbers, such as tokens or boxes, are features only if nothing else is.
        has_floats = any(map(pa.types.is_floating, [*schema.types, *entries.values()]))
        is_vector = pa.types.is_floating if has_floats else pa.types.is_integer
        for batch in parquet.iter_batches(_PARQUET_ROWS):
            columns: list[tuple[str, Any]] = []
            for name, own in zip(batch.schema.names, batch.columns, strict=True):
                if is_vector(entries[name]):
                    columns += [(f"{name} {n}", entry) for n, entry in enumerate(_entries(own))]
                elif name in index and pa.types.is_integer(own.type) and not role_of(name):
                    columns += [(f"{name} key", own)]
                else:
                    columns += [("" if name == "__index_level_0__" else name, own)]
            names, arrays = zip(*sorted(columns, key=lambda own: bool(own[0])), strict=True)
            yield pa.record_batch([*arrays], [*names])


def _batch_rows(batch: Any, line: int) -> Rows:
    rows = zip(*(column.to_pylist() for column in batch.columns), strict=True)
    return {n: [*map(as_cell, row)] for n, row in enumerate(rows, line)}


def _comments(rows: list[list[str]], separator: str) -> int:
    """Lines that start with #. NumPy's header does too, and has a name for each column."""
    marked = [*takewhile(lambda row: row[0].startswith("#"), rows[:-1])]
    widths = [len(row) - (separator == " " and row[0] == "#") for row in marked]
    return [*widths, width := len(rows[len(marked)])].index(width)


def _titles(rows: list[list[str]]) -> int:
    """A title leaves the last column empty, and fills one cell or under half of them."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = sorted(filled)[len(rows) // 2]
    last = max(place for place, cell in enumerate(rows[filled.index(usual)]) if cell)
    full = next(
        place
        for place, (row, count) in enumerate(zip(rows, filled, strict=True))
        if any(row[last:]) or (count > 1 and 2 * count >= usual)
    )
    if rows[full + 2 :] and len(rows[full]) < last and not any(map(is_value, rows[full + 1])):
        full += any(map(is_number, rows[full + 2]))  # a title with a comma in it
    # Above other numbers, a whole row with a few is a sample with gaps.
    while full and len(row := rows[full - 1]) > last and all(map(is_value, row + rows[full][1:])):
        full -= 1
    return full


class Table:
    """`rows` lack titles, empty rows and empty columns, and are all as long as the first.

    With `head` they are only the first few, and `blocks` gives them all.
    """

    def __init__(self, path: Path, *, head: bool = False, limit: int = MAX_TEXT_BYTES) -> None:
        self._path, self._head, self._limit, self._quoted = path, head, limit, True
        self.separator, self.is_parquet = "", path.suffix.lower() == ".parquet"
        self._starts_quoted = False
        if not is_table(path):
            raise ValueError("a table's name must end in .csv, .tsv, .txt, .xlsx or .parquet")
        if self.is_parquet:
            rows = Rows()
            for batch in islice(_parquet_batches(path), 1 if head else None):
                rows[1] = batch.schema.names
                rows |= _batch_rows(batch[: _LEAST_HEAD if head else None], len(rows) + 1)
        elif path.suffix.lower() == ".xlsx":
            rows = _sheet_rows(path)
        else:
            rows = self._text_rows()
        if not rows:
            raise ValueError("the table is empty")
        lines = [*rows][
            0 if self.is_parquet else _comments([*islice(rows.values(), _HEAD)], self.separator) :
        ]
        lines = lines[0 if self.is_parquet else _titles([rows[line] for line in lines[:_HEAD]]) :]
        self.titles, self.line = [*rows][: -len(lines)], lines[0]
        first, others = rows[self.line], [rows[line] for line in lines[1:_HEAD]]
        if self.separator == " " and first[0] == "#":  # NumPy's header
            del first[0]
        # R's header has no cell for the rows' names. A stray comma in each row would look the same.
        if others and all(len(row) == len(first) + 1 and row[-1] for row in others):
            names = [row[0] for row in others]
            is_delimited = self.separator.isspace() or self._starts_quoted
            if counts(names) or (is_delimited and (is_text(names) or are_whole(names))):
                first.insert(0, "")
        filled = {n for line in lines for n, cell in enumerate(rows[line][: len(first)]) if cell}
        self._places, self._width = sorted(filled), len(rows[lines[-1]])
        self.rows = self._aligned({line: rows[line] for line in lines})

    def _tokenised(self, lines: Iterable[str], start: int) -> Iterator[tuple[int, list[str]]]:
        quoting = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        options: dict[str, Any] = {"delimiter": self.separator, "quoting": quoting}
        reader, line = csv.reader(lines, skipinitialspace=True, strict=True, **options), start
        try:
            for cells in reader:
                if self.separator in "\t|" and any(
                    "\n" in c and self.separator in c for c in cells
                ):
                    raise csv.Error("a quotation takes in other rows")
                yield from _filled([(line, cells)])
                line = start + reader.line_num
        except csv.Error as error:
            raise _QuoteError(
                f"line {line} is cut off, or has a stray quotation mark ({error})"
            ) from error

    def _text_rows(self) -> Rows:
        with open_text(self._path, self._limit) as file:
            lines = [*islice(file, _HEAD)]
            self._starts_quoted = all(line.startswith('"') for line in lines[:2])
            self.separator, rows = _separator([*filter(str.strip, lines)]), Rows()
            try:
                for line, cells in self._tokenised(chain(lines, file), 1):
                    rows[line], enough = cells, min(_HEAD, _HEAD_CELLS // len(cells))
                    if self._head and len(rows) >= max(_LEAST_HEAD, enough):
                        break
            except _QuoteError:
                if not self._quoted or self.separator not in "\t|":
                    raise
                self._quoted = False  # as such files often are written
                return self._text_rows()
        return rows

    def _aligned(self, rows: Rows) -> Rows:
        for line, row in rows.items():
            if self._head and self.separator and len(row) <= self._places[-1]:
                raise ValueError(f"line {line} is cut off: it is shorter than line {self.line}")
            rows[line] = [row[place] if place < len(row) else "" for place in self._places]
            if sum(map(bool, rows[line])) < sum(map(bool, row)):
                hint = f"; a cell that holds {self.separator!r} needs quotation marks"
                raise ValueError(
                    f"line {line} has more cells than line {self.line}, the table's first"
                    + hint * bool(self.separator)
                )
        return rows

    def blocks(
        self, numbers: list[int], texts: list[int], mark: str | None, header: bool
    ) -> Iterator[Block | Rows]:
        """The rows, some at a time.

        Arrow is fast but strict. What it cannot read, such as grouped digits or a mistake, comes as
        `Rows`. So does a row without a number, which may be an empty one, and any fraction
        of a table that has shown no decimal mark.
        """

        def converted(batch: Any) -> Block | None:
            floats = batch.select([self._places[n] for n in numbers])
            if set(floats.schema.types) != {pa.float64()}:
                floats = floats.cast(
                    pa.schema((name, pa.float64()) for name in floats.schema.names)
                )
            x = floats.to_tensor(null_to_nan=True).to_numpy()
            cells = [_cells(batch[self._places[n]]) for n in texts]
            return None if np.isnan(x).all(1).any() else (x, cells)

        line = [*self.rows][header]
        if self.is_parquet:
            for batch in _parquet_batches(self._path):
                yield _unless_invalid(converted, batch) or self._aligned(_batch_rows(batch, line))
                line += len(batch)
        elif not self.separator:
            yield dict(islice(self.rows.items(), header, None))
        else:
            kinds = dict.fromkeys(map(str, range(self._width)), pa.null())
            kinds |= {str(place): pa.string() for place in self._places}
            kinds |= {str(self._places[n]): pa.float64() for n in numbers}
            mark = mark or ("." if self.separator in ", " else "~")
            # Spellings that start as numbers do would slow every cell down.
            gaps = [own for own in NA_SPELLINGS if own[:1] not in "-1"] + [""] * (
                self.separator != " "
            )
            options = (
                pa.csv.ReadOptions(column_names=[*kinds], block_size=1 << 30, use_threads=False),
                pa.csv.ParseOptions(delimiter=self.separator, quote_char=self._quoted and '"'),
                pa.csv.ConvertOptions(column_types=kinds, null_values=gaps, decimal_point=mark),
            )

            def parsed(text: str) -> Block | None:
                table = pa.csv.read_csv(pa.py_buffer(text.encode()), *options)
                # Arrow would let a stray quotation mark take in the next lines.
                is_whole = len(table) and ('"' not in text or len(table) >= _lines(text))
                return converted(table.combine_chunks().to_batches()[0]) if is_whole else None

            with open_text(self._path, self._limit) as file:
                next(islice(file, line - 1, line - 1), None)
                for text, block in _ahead(
                    partial(_unless_invalid, parsed), _pieces(file, self._quoted)
                ):
                    yield block or self._aligned(
                        dict(self._tokenised(StringIO(text, newline=""), line))
                    )
                    line += _lines(text)


def _lines(text: str) -> int:
    return text.count("\n") or text.count("\r")


def _pieces(file: TextIO, quoted: bool) -> Iterator[str]:
    """Each ends with a line, and outside quotation marks."""
    while text := file.read(_BLOCK) + file.readline():
        more, is_open = [], quoted and '"' in text and text.count('"') % 2
        while is_open and (line := file.readline()):
            more.append(line)
            is_open = not line.count('"') % 2
        yield "".join([text, *more])


def _ahead(convert: Callable[[str], Any], texts: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Each with its result, which threads compute while the next are read."""
    with ThreadPoolExecutor(_THREADS) as pool:
        started = ((text, pool.submit(convert, text)) for text in texts)
        waiting = deque(islice(started, _THREADS))
        while waiting:
            waiting.extend(islice(started, 1))
            text, result = waiting.popleft()
            yield text, result.result()


def _cells(column: Any) -> list[str]:
    """Labels recur, so each distinct cell is converted and held once."""
    encoded = column.dictionary_encode()
    cells = np.array([*map(as_cell, encoded.dictionary.to_pylist()), ""], object)
    return list(cells[encoded.indices.fill_null(-1).to_numpy()])


def _unless_invalid(convert: Callable[[Any], Block | None], values: Any) -> Block | None:
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return convert(values)
    return None
