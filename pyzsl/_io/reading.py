"""What the readers of every format share: finding files, size limits and one-line errors."""

import bz2
import difflib
import gzip
import lzma
import math
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import Any, BinaryIO, TextIO
from zipfile import BadZipFile, ZipFile

MAX_NUMBERS = 2**34
# Of captions, attribute tables and lists, which become Python strings.
MAX_TEXT_BYTES = 2**31
# No deflate stream expands by more than this.
MAX_COMPRESSION = 1032


class FileError(ValueError):
    """A mistake in a file, as one line that starts with the file's name."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, " ".join(str(cause).split()))

    def __str__(self) -> str:
        return "{}: {}".format(*self.args)


@contextmanager
def file_context(path: Path) -> Iterator[None]:
    """Name `path` in the errors of checks on its content."""
    try:
        yield
    except FileError:
        raise
    except ValueError as error:
        raise FileError(path, error) from error
    except MemoryError as error:
        raise FileError(path, "does not fit in memory") from error


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[BinaryIO]:
    """Open `path` for a library's parser, which may raise anything on damaged input."""
    with path.open("rb") as file, file_context(path):
        if path.stat().st_size == 0:
            raise FileError(path, "the file is empty")
        try:
            yield file
        except (FileError, MemoryError):
            raise
        except Exception as error:
            raise FileError(path, f"truncated, damaged or not {kind} ({error})") from error


def _open_zip(path: Path, mode: str) -> Any:
    with ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise FileError(path, f"must hold one file, and holds {len(names)}")
        return archive.open(names[0])


_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


@contextmanager
def open_text(path: Path, limit: int = MAX_TEXT_BYTES) -> Iterator[TextIO]:
    """As UTF-8, and unpacked if its name says that it is compressed."""

    if path.stat().st_size > limit:
        raise FileError(path, f"is over the limit of {limit} bytes")
    try:
        unpacked = _OPENERS.get(path.suffix.lower(), open)(path, "rb")
        with TextIOWrapper(unpacked, "utf-8-sig", newline="") as file:
            yield file
    except UnicodeError as error:
        cause = 'is not UTF-8 text; in a spreadsheet, save it as "CSV UTF-8"'
        raise FileError(path, cause) from error
    except (EOFError, OSError, BadZipFile, lzma.LZMAError, zlib.error) as error:
        if getattr(error, "errno", None):  # the system's, and not an unpacker's
            raise
        raise FileError(path, f"truncated or damaged ({error})") from error


def read_list(path: Path) -> list[str]:
    """The lines that are not empty."""
    with open_text(path) as file:
        return [text for line in file if (text := line.strip())]


def files_in(folder: Path, *suffixes: str, stem: str | None = None) -> list[Path]:
    """The folder's files of some kinds, without hidden ones such as macOS's `._` companions."""
    pattern = f"{stem or '[^.].*'}({'|'.join(map(re.escape, suffixes))})"
    return sorted(
        p for p in folder.iterdir() if re.fullmatch(pattern, p.name.lower()) and not p.is_dir()
    )


def file_named(folder: Path, stem: str, *suffixes: str) -> Path | None:
    found = files_in(folder, *suffixes, stem=stem)
    if len(found) > 1:
        raise FileError(folder, f"holds both {found[0].name} and {found[1].name}; keep one")
    return found[0] if found else None


def some(names: Iterable[object]) -> str:
    """The first few, for a message."""
    shown = [repr(name) for name in names]
    return ", ".join(shown[:5]) + (f" and {len(shown) - 5} more" if len(shown) > 5 else "")


def check_size(
    path: Path, name: str, shape: tuple[int, ...], capacity: int, limit: float = MAX_NUMBERS
) -> None:
    """Refuse an array before it is allocated. The file has room for `capacity` of its entries."""
    count = math.prod(shape)
    if count > limit:
        raise FileError(path, f"{name} has shape {shape}, over the limit of {limit} numbers")
    if count > capacity:
        raise FileError(path, f"truncated or damaged: too short for {name} of shape {shape}")


def select(
    path: Path, stored: Iterable[str], required: Collection[str], optional: Collection[str]
) -> dict[str, str]:
    """Map each wanted name to the file's own spelling, which may differ in letter case."""
    stored = list(stored)
    wanted = [*required, *optional]
    found: dict[str, str] = {}
    for name in stored:
        if name.lower() in wanted and found.setdefault(name.lower(), name) != name:
            raise FileError(path, f"holds both {found[name.lower()]!r} and {name!r}; keep one")
    for name in required:
        if name not in found:
            raise FileError(path, f"has no {name!r}; it holds {', '.join(stored) or 'nothing'}")
    # Without names, the samples and the split are the same.
    absent = [n for n in optional if n not in found and not n.endswith(("names", "files"))]
    for name in stored:
        if name.lower() not in wanted:
            for meant in difflib.get_close_matches(name.lower(), absent, n=1, cutoff=0.75):
                raise FileError(path, f"holds {name!r} but no {meant!r}; rename or remove it")
    return found
