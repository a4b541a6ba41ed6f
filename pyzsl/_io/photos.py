"""Finding photos, and opening them as their owners see them."""

import os
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from pyzsl._io.reading import FileError, some
from pyzsl._runtime.warn import warn

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
_SUFFIXES = ".jpg .jpeg .jfif .png .webp .bmp .tif .tiff .gif .ppm .pgm .heic .heif .hif .avif"
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")
# A backbone sees only the middle, and would first enlarge all of a thin strip.
_MOST_ASPECT = 4
# JPEG's decoder can shrink a large photo at no cost. No side falls below this.
_DECODED_SIDE = 768
PICTURE = 64

Photo = Path | Image.Image | BinaryIO


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES.split()


def _entries(folder: Path) -> list[Path]:
    visible = (p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _LITTER)
    return sorted(visible)


def photos_in(path: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Searches recursively, and follows links unless they lead back to a folder `above`."""
    if not path.is_dir():
        yield from [path] if is_photo(path) else []
    elif (real := os.path.realpath(path)) not in above:
        for entry in _entries(path):
            yield from photos_in(entry, above | {real})


def list_photos(folder: str | os.PathLike[str]) -> list[Path]:
    """The photos in a folder and its subfolders, in the order in which a model answers for them."""
    path = Path(folder)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    if not (found := [*photos_in(path)]):
        raise FileError(path, "holds no photo" if path.is_dir() else "is not a photo")
    return found


def is_one_photo(value: Any) -> bool:
    """Or a folder of them."""
    kinds = str, bytes, os.PathLike, Image.Image
    return isinstance(value, kinds) or hasattr(type(value), "readinto")


def _photos_of(value: Any, place: int, *, is_alone: bool) -> list[Photo]:
    if not is_one_photo(value) or value == "":
        raise ValueError(
            f"photos must be paths, PIL images, open files or their bytes; number {place} is "
            f"{value!r:.40}"
        )
    if not isinstance(value, str | os.PathLike):
        return [BytesIO(value) if isinstance(value, bytes) else value]
    # A file that is named outright need not have a photo's suffix. Among several, one that is
    # missing counts as broken.
    is_file = (path := Path(value)).is_file() or (
        not is_alone and is_photo(path) and not path.exists()
    )
    return [path] if is_file else [*list_photos(path)]


def as_photos(values: Any) -> list[Photo] | None:
    """From a photo, a folder, or a sequence of either. None if `values` are something else."""
    if is_one_photo(values):
        return _photos_of(values, 0, is_alone=True)
    is_column = getattr(values, "ndim", None) == 1 and getattr(values.dtype, "kind", "") in "OU"
    if not (is_column or isinstance(values, list | tuple | Iterator)):
        return None
    if not any(map(is_one_photo, values := list(values))):
        return None
    return [own for n, value in enumerate(values) for own in _photos_of(value, n, is_alone=False)]


def folders_in(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def photos_by_class(folder: Path) -> dict[str, list[Path]]:
    """Each subfolder is a class, and may be empty."""
    if not folder.is_dir():
        raise FileError(folder, "is not a folder" if folder.exists() else "no such folder")
    found = {entry.name: list(photos_in(entry)) for entry in folders_in(folder)}
    if not any(found.values()):
        raise FileError(folder, "needs a folder of photos for each class, and has none")
    if loose := [entry.name for entry in _entries(folder) if is_photo(entry) and entry.is_file()]:
        warn(f"{folder}: skipped {some(loose)}, in no class's folder")
    return found


def _upright(photo: Photo) -> Image.Image:
    """A copy, so that a caller's image stays as it is."""
    if isinstance(photo, Image.Image):
        return ImageOps.exif_transpose(photo)
    if isinstance(photo, Path) and not photo.is_file():
        raise OSError("not a file" if photo.exists() else "no such file")
    with Image.open(photo, formats=_FORMATS) as stored:
        stored.draft(None, (_DECODED_SIDE, _DECODED_SIDE))
        return ImageOps.exif_transpose(stored)


def open_photo(photo: Photo, name: str = "the photo") -> Image.Image:
    """Upright and in RGB, with white behind what is transparent. Raises ValueError if broken.

    The error has its path or, if it has none, `name`.
    """
    import pillow_heif

    pillow_heif.register_heif_opener()
    path = photo if isinstance(photo, Path) else Path(name)
    try:
        image = _upright(photo)
        if image.mode.startswith(("I", "F")):
            # Pillow would clip deep grey at 255. A scale from its own maximum would brighten it.
            values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
            if not -white / 20 <= values.min() <= values.max() <= 1.05 * white:
                raise ValueError(
                    f"its values leave the range 0 to {white}; save it with 8 or 16 bits"
                )
            image = Image.fromarray((255 / white * values).clip(0, 255).round().astype(np.uint8))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        size = tuple(min(side, _MOST_ASPECT * min(image.size)) for side in image.size)
        image = image.convert("RGB")
        return image if size == image.size else ImageOps.fit(image, (size[0], size[1]))
    except UnidentifiedImageError as error:
        raise FileError(path, f"is damaged, or not one of {', '.join(_FORMATS)}") from error
    except Exception as error:  # each of Pillow's decoders has its own
        raise FileError(path, f"cannot be read ({error})") from error


def picture_of(image: Image.Image) -> NDArray[np.uint8]:
    """The middle square, small."""
    return np.asarray(ImageOps.fit(image, (PICTURE, PICTURE), Image.Resampling.HAMMING))
