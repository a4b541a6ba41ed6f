"""Zero-shot tasks drawn from fonts: a character is a class, and its Unicode parts describe it."""

import json
import math
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from pyzsl._io.convert import Floats, Indices
from pyzsl._io.dataset import Dataset
from pyzsl._io.parts import Parts

GLYPH_SHAPE = (32, 24)  # height, width

_UNSEEN_LETTERS = 150
_TEST_SHARE = 0.2
# Glyphs are drawn large and then shrunk, so that hinting does not move their marks.
_OVERSAMPLING = 2
# The middle of the advance, on the baseline: a mark then leaves its base letter in place.
_ANCHOR = "ms"
# As a share of the height: two marks over a capital take three times the room of a descender.
_BASELINE = 0.75


class Font(NamedTuple):
    path: Path
    face: int = 0  # in a collection
    baseline: float = _BASELINE


def accented_letters(seed: int = 0) -> Dataset:
    """Latin letters, plain and accented, in Matplotlib's fonts. `seed` draws the split."""
    letters = _latin_letters()
    rng = np.random.default_rng(seed)
    seen = _draw_seen(part_attributes(letters), _UNSEEN_LETTERS, rng)
    return glyph_dataset(letters, [*map(Font, _text_fonts())], GLYPH_SHAPE, seen, rng)


def glyph_dataset(
    characters: Sequence[str],
    fonts: Sequence[Font],
    shape: tuple[int, int],
    seen: NDArray[np.bool_],
    rng: np.random.Generator,
    *,
    unseen_fonts: int | None = None,
    parts: Parts | None = None,
) -> Dataset:
    """One sample, with ink 1 on 0, for each character in each font that has it.

    The test set is every sample of an unseen class and about a fifth of each seen class. With
    `unseen_fonts`, an unseen class is drawn in only that many fonts, chosen at random. Without
    `parts`, a class's attributes say what Unicode decomposes it into.
    """
    wanted = np.ones((len(fonts), len(characters)), bool)
    if unseen_fonts is not None:
        wanted = seen | (rng.random(wanted.shape).argsort(0) < unseen_fonts)
    images, classes, names = [], [], []
    for font, rows in zip(fonts, wanted, strict=True):
        charmap = FT2Font(str(font.path)).get_charmap()
        present = [row for row, name in enumerate(characters) if rows[row] and ord(name) in charmap]
        if present:
            images.append(render([characters[row] for row in present], font, shape))
            classes += present
            names += [f"{characters[row]} in {font.path.stem}" for row in present]
    labels = np.array(classes, np.int64)
    described: Any = part_attributes(characters) if parts is None else parts
    columns = [unicodedata.name(part, part).lower() for part in _all_parts(characters)]
    return Dataset(
        features=np.concatenate(images).reshape(len(labels), -1),
        labels=labels,
        attributes=described,
        test=_draw_test(labels, seen, rng),
        class_names=characters,
        sample_names=names,
        attribute_names=None if parts else columns,
        provenance=json.dumps({"image_shape": shape}),
    )


def part_attributes(characters: Sequence[str]) -> Floats:
    """`[C, parts]`: which parts each character decomposes into, in code point order."""
    decomposed, parts = map(_parts, characters), _all_parts(characters)
    return np.array([[part in own for part in parts] for own in decomposed], np.float32)


def render(characters: Sequence[str], font: Font, shape: tuple[int, int]) -> Floats:
    """`[C, height, width]`, on one baseline and at the largest one scale that clips nothing."""
    height, width = shape
    baseline = int(font.baseline * height)
    # The basic layout is the one that every build of Pillow has.
    face = ImageFont.truetype(
        font.path, _OVERSAMPLING * height, font.face, layout_engine=ImageFont.Layout.BASIC
    )
    boxes = np.array([face.getbbox(character, anchor=_ANCHOR) for character in characters])
    (left, top), (right, bottom) = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    scale = max((right - left) / width, -top / baseline, bottom / (height - baseline))
    size = math.ceil(scale * width), math.ceil(scale * height)
    origin = (size[0] - left - right) // 2, round(scale * baseline)
    images = np.empty((len(characters), height, width), np.float32)
    for image, character in zip(images, characters, strict=True):
        canvas = Image.new("L", size)
        ImageDraw.Draw(canvas).text(origin, character, fill=255, font=face, anchor=_ANCHOR)
        image[:] = np.asarray(canvas.resize((width, height), Image.Resampling.HAMMING)) / 255
    return images


def _parts(character: str) -> frozenset[str]:
    return frozenset(unicodedata.normalize("NFD", character))


def _all_parts(characters: Sequence[str]) -> list[str]:
    return sorted(frozenset().union(*map(_parts, characters)))


def _latin_letters() -> list[str]:
    # Keyed by parts: ǖ and ṻ differ only in the order of their marks, which attributes lack.
    letters: dict[frozenset[str], str] = {}
    for character in map(chr, range(0x1F00)):  # Latin Extended Additional ends here
        if character.isalpha() and min(_parts(character)).isascii():
            letters.setdefault(_parts(character), character)
    return list(letters.values())


def _text_fonts() -> list[Path]:
    # Matplotlib's other fonts hold mathematical symbols, some at the code points of letters.
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = sorted([*folder.glob("DejaVu*.ttf"), *folder.glob("STIXGeneral*.ttf")])
    if not fonts:
        raise FileNotFoundError(f"{folder}: Matplotlib's DejaVu and STIX fonts are missing")
    return fonts


def _draw_seen(attributes: Floats, unseen: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Hide `unseen` classes at random, but never the last seen class that has some part."""
    seen = np.ones(len(attributes), bool)
    uses = attributes.sum(0)
    for row in rng.permutation(len(attributes)):
        if (~seen).sum() < unseen and (uses > attributes[row]).all():
            seen[row] = False
            uses -= attributes[row]
    return seen


def _draw_test(labels: Indices, seen: NDArray[np.bool_], rng: np.random.Generator) -> Indices:
    test = ~seen[labels]
    for label in np.flatnonzero(seen):
        rows = np.flatnonzero(labels == label)
        test[rng.choice(rows, round(_TEST_SHARE * len(rows)), replace=False)] = True
    return np.flatnonzero(test)
