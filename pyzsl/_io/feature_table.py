"""Features as a table: a row for each sample, perhaps with its name, its label and its side.

What is known of the samples decides before any guess, and a guess that changes the data is told.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyzsl._io import cells
from pyzsl._io.cells import are_classes, are_flags, are_whole, counts, is_text, is_value, role_of
from pyzsl._io.columns import only_numbered, places_of
from pyzsl._io.convert import Floats, as_matrix
from pyzsl._io.names import loose, match
from pyzsl._io.reading import MAX_NUMBERS, some
from pyzsl._io.tables import Block, Rows, Table, TableOptions
from pyzsl._runtime.warn import warn

# So many numbers in a row, as 1, 2, 3 and so on, do not come by chance.
_LONG_RUN = 8
_BY_HEADER = "header=True or False, or --header or --no-header, settles it"
_BY_COLUMNS = "columns=, or --columns, names the features"

# Such a header is a key's only if no number below it comes twice. R's is X.
_SERIAL = re.compile(
    r"x[.\d]*|((.+ )?(no?|nr)\.?)|row|pk|uid|.+ index|(patient|subject|user|item|record)id"
)

Head = dict[int, list[str]]  # the first cells of some columns, by number


class Known(NamedTuple):
    """What a trained model, an attribute table or a file of labels tells of the samples."""

    shape: tuple[int, ...] | None = None
    columns: Sequence[str] | None = None
    classes: Collection[str] = ()
    samples: int | None = None
    images: bool = False  # whether the model's features are pixels, so that they may come as images
    or_one_less: bool = False  # if the first label could be a header
    keys: Collection[str] = ()  # the headers under which a file of labels lists the samples


class FeatureTable(NamedTuple):
    features: Floats  # with NaN for a missing value
    columns: list[str] | None
    roles: dict[str, tuple[str, list[str]]]  # the header and cells of "sample", "label" and "split"
    notes: list[str]  # on how it was read


def _has_header(first: list[str], head: Head, known: Known) -> bool | None:
    """None for numbers that the rest must settle, such as a spectrometer's wavelengths."""
    texts = [n for n, own in head.items() if is_text(own)]
    if not head and known.shape == (len(first) - 1,):
        texts = [0]  # one sample, with its name
    numbers = [cell for n, cell in enumerate(first) if n not in texts]
    if not all(map(is_value, numbers)) or any(map(role_of, filter(None, first))):
        return True
    if not first[0] and all(first[1:]) and (0 in texts or counts(head.get(0, []))):
        return True  # pandas gives its index no name
    if set(known.columns or [""]) <= set(first) - {""} and not only_numbered(numbers):
        return True
    if numbers[1:] and only_numbered(numbers := numbers[not first[0] :]):
        fractions = not all(are_whole(own) for n, own in head.items() if n not in texts)
        is_uncounted = not known.samples or known.or_one_less
        if (not first[0] and are_whole(head.get(0, []))) or (
            is_uncounted and (fractions or not first[0] or len(numbers) >= _LONG_RUN)
        ):
            return True
    if not _rises_or_falls(numbers):
        return None if known.samples else False
    above_classes = [first[n] for n in texts if head and are_classes(head[n], known.classes)]
    is_no_class = above_classes and not are_classes(above_classes, known.classes)
    return True if is_no_class and are_whole(numbers) else None


def _rises_or_falls(numbers: list[str]) -> bool:
    steps = np.diff(np.array([cells.as_value(n, ".,"["," in n]) for n in numbers], float))
    return bool(len(steps) and ((steps > 0).all() or (steps < 0).all()))


def _is_header(x: Floats, first: list[str], known: Known) -> bool:
    """For a first row of `x` that could be one. It is a sample if it is like the others."""
    if known.samples == len(x) - 1:
        return True
    row, steps, rest = x[0], np.diff(x[0]), x[1:1000][np.isfinite(x[1:1000]).all(1)]
    is_counted = known.samples == len(x) and not known.or_one_less
    if is_counted or not (len(rest) and _rises_or_falls(first)):
        return False
    is_far = np.abs(row - row.clip(rest.min(), rest.max())).max() > np.ptp(rest)
    is_even = len(row) >= _LONG_RUN or (len(row) > 2 and np.allclose(steps, steps[0]))
    if not (is_far or only_numbered(first) or (is_even and (np.diff(rest) * steps <= 0).any())):
        return False
    doubt = f"its first row, {some(first)}, could be a sample or a header"
    if only_numbered(first) and known.columns == first:
        return True
    model = known.columns or []
    if (
        only_numbered(first)
        or not model
        or (all(map(is_value, model)) and not only_numbered(model))
    ):
        raise ValueError(f"{doubt}; {_BY_HEADER}")
    warn(f"{doubt}. Those are not the model's columns, so it is read as a sample; {_BY_HEADER}")
    return False


def is_split(name: str, column: list[str]) -> bool:
    is_flag = re.fullmatch(cells.SIDE_FLAG, cells.words_of(name)) and are_flags(column)
    return bool(is_flag) or role_of(name) == "split" or {*map(loose, column)} <= cells.SIDES.keys()


def _why_no_feature(name: str | None, column: list[str]) -> tuple[str, bool] | None:
    """The reason, and whether it is a guess."""
    role = None if name is None else "split" if is_split(name, column) else role_of(name)
    is_whole = are_whole(cell for cell in column if not cells.is_missing(cell))
    if counts(column) and (role == "key" or loose(name or "") == "id"):
        return "row numbers", False
    is_measured = not is_whole and all(map(is_value, column)) and not are_flags(column)
    if role == "label" or (role in ("sample", "split") and not is_measured):
        return f"a second column for the {role}", role == "label"
    if is_text(column) and not (name is not None and are_flags(column)):
        return "text", True
    is_serial = _SERIAL.fullmatch(cells.words_of(name or ""))
    if counts(column) and (is_serial or len(column) >= _LONG_RUN):
        return "row numbers", True
    is_distinct = len({*column}) == len(column) >= _LONG_RUN
    if is_whole and any(column) and (role == "key" or (is_serial and is_distinct)):
        return "a key, by its name and its whole numbers", True
    return None


def _chosen(wanted: Sequence[str | int], names: list[str]) -> list[int]:
    """The columns of the option: by name, by number, or as "first:last"."""
    places: list[int] = []
    for own in map(str, [wanted] if isinstance(wanted, str) else wanted):
        ends = [own] if own in names else own.split(":", 1)
        found = [
            int(end) if place < 0 and end.isdecimal() else place
            for end, place in zip(ends, match(ends, names), strict=True)
        ]
        if not 0 <= found[0] <= found[-1] < len(names):
            raise ValueError(f"columns names {own!r}, and the table has {some(names)}")
        places += range(found[0], found[-1] + 1)
    return [*dict.fromkeys(places)]


def label_column(
    names: list[str], spare: Head, classes: Collection[str], *, sought: bool = True
) -> int | None:
    """By its header or, if one is `sought`, by holding the classes' names."""
    fitting = [n for n, own in spare.items() if classes and are_classes(own, classes)]
    named = [n for n in spare if role_of(names[n]) == "label"]
    if sought and not named:
        numbered = [n for n in fitting if re.match("class|label|target|categ", loose(names[n]))]
        named = [n for n in fitting if is_text(spare[n])] or numbered
    named = [n for n in named if n in fitting] or named
    # A number and a name for the same class are no contradiction.
    pairs = {*zip(*(spare[n] for n in named), strict=True)}
    if sought and any(len({*spare[n]}) < len(pairs) for n in named):
        raise ValueError(f"has two columns for the label, {some(names[n] for n in named)}")
    return min(named, key=lambda n: not is_text(spare[n]), default=None)


def _roles(names: list[str], spare: Head, known: Known, labelled: bool) -> dict[str, int]:
    """Among the columns that are no features."""
    label = label_column(names, spare, known.classes, sought=labelled and not known.samples)
    spare = {n: own for n, own in spare.items() if n != label and any(own)}
    splits = [n for n, own in spare.items() if is_split(names[n], own)]
    if labelled and splits[1:]:
        raise ValueError(f"has two columns for the split, {some(names[n] for n in splits)}")
    shared = [n for n in spare if names[n] and loose(names[n]) in map(loose, known.keys)]
    samples = [n for n in spare if role_of(names[n]) == "sample" or n in shared]
    if 0 in spare and 0 not in splits and (not names[0] or (names[0] == "0" and is_text(spare[0]))):
        samples.append(0)
    sample = min(
        (n for n in samples if n not in splits),
        key=lambda n: (n not in shared, not is_text(spare[n]), not all(spare[n])),
        default=None,
    )
    found = {"sample": sample, "label": label, "split": min(splits, default=None)}
    return {role: place for role, place in found.items() if place is not None}


def _converted(
    rows: Rows, numbers: list[int], texts: list[int], flags: set[int], mark: str
) -> Block:
    x = np.empty((len(rows), len(numbers)))
    for values, (line, row) in zip(x, rows.items(), strict=True):
        if None in (found := [cells.as_value(row[n], mark) for n in numbers]):
            found = [
                cells.FLAGS.get(loose(row[n]), own) if n in flags else own
                for n, own in zip(numbers, found, strict=True)
            ]
        if None in found:
            place = numbers[found.index(None)]
            cause = f"{row[place]!r} is not a number; {_BY_COLUMNS}"
            raise ValueError(f"line {line}, column {place + 1}: {cause}")
        values[:] = found
    return x, [[row[n] for row in rows.values()] for n in texts]


def read_feature_table(
    path: Path, known: Known, options: TableOptions, labelled: bool
) -> FeatureTable:
    table = Table(path, head=True, limit=4 * MAX_NUMBERS)
    first, *body = table.rows.values()
    head = dict(enumerate(map(list, zip(*body, strict=True))))
    if (header := table.is_parquet or options.header) is None:
        header = _has_header(first, head, known)
    if not header:
        texts_below = {n: own for n, own in head.items() if header is None and is_text(own)}
        head = dict(enumerate(map(list, zip(first, *body, strict=True)))) | texts_below
    names = [n.lstrip("# ") or n for n in first] if header else [*map(str, range(len(first)))]

    reasons = {n: _why_no_feature(names[n] if header else None, own) for n, own in head.items()}
    places, given = [n for n, reason in reasons.items() if reason is None], None
    if options.columns is not None:
        places, given = _chosen(options.columns, names), ("not among the given columns", False)
    elif header and known.columns and (match(known.columns, names) >= 0).all():
        used, given = set(map(loose, known.columns)), ("not one of the model's", False)
        places = [n for n, name in enumerate(names) if loose(name) in used]
    elif not header and known.shape == (len(first),):
        places = [*head]
    if not (places and head):
        raise ValueError(f"holds no features; line {table.line} has {some(first)}")
    if header:
        places_of("the table", [names[n] for n in places], known.columns, others=True)
    spare = {n: head[n] for n in sorted(head.keys() - set(places))}
    roles = _roles(names, spare, known, labelled)

    def mark_of(columns: Iterable[list[str]]) -> str | None:
        return cells.decimal_mark(columns, table.separator, options.decimal)

    mark, others = mark_of(head[n][:1000] for n in places), [*roles.values()]
    flags = {n for n in places if not is_value(head[n][0]) and are_flags(head[n])}
    x, texts = np.empty((0, len(places)), np.float32), {role: list[str]() for role in roles}
    for block in table.blocks(places, others, mark, bool(header)):
        if isinstance(block, dict):
            mark = mark or mark_of([row[n] for row in block.values()] for n in places)
            block = _converted(block, places, others, flags, mark or ".")
        if x.size + block[0].size > MAX_NUMBERS:
            raise ValueError(f"holds over the limit of {MAX_NUMBERS} numbers")
        if count := len(block[0]):
            x.resize((len(x) + count, len(places)), refcheck=False)  # a join would need two
            x[-count:] = as_matrix("features", block[0], allow_nan=True, first_row=len(x) - count)
        for own, more in zip(texts.values(), block[1], strict=True):
            own += more
    if header is None and (header := _is_header(x, [first[n] for n in places], known)):
        x, texts, names = x[1:], {role: own[1:] for role, own in texts.items()}, first

    notes = [f"left out the title in line {line}" for line in table.titles]
    notes += [f"line {table.line} is the {'header' if header else 'first sample'}"]
    notes += [f"column {names[place]!r} holds the {role}" for role, place in roles.items()]
    if labelled and "split" in roles and re.fullmatch("(train|test)", loose(names[roles["split"]])):
        warn(f"{path}: column {names[roles['split']]!r} is taken for the split; {_BY_COLUMNS}")
    for place in sorted(spare.keys() - roles.values()):
        reason, is_guess = given or reasons[place] or ("", False)
        notes.append(f"left out column {names[place]!r}: {reason}")
        if is_guess:
            warn(f"{path}: {notes[-1]}; {_BY_COLUMNS}")
    found = {role: (names[roles[role]], own) for role, own in texts.items()}
    return FeatureTable(x, [names[n] for n in places] if header else None, found, notes)
