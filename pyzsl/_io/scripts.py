"""Two tasks of very many classes: Korean syllables and Chinese characters, in Debian's fonts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyzsl._io.dataset import Dataset
from pyzsl._io.glyphs import Font, glyph_dataset
from pyzsl._io.ideographs import parts_from
from pyzsl._io.parts import Parts


class Script(NamedTuple):
    first: int  # code point
    size: int
    shape: tuple[int, int]
    baseline: float
    fonts: str
    new_fonts: str  # of a family that training does not meet
    unseen_fonts: int  # in how many of the training fonts an unseen class is tested
    packages: str

    @property
    def characters(self) -> list[str]:
        return [chr(code) for code in range(self.first, self.first + self.size)]


# The 30 distinct fonts of the packages that draw every syllable.
HANGUL = Script(
    first=0xAC00,
    size=11_172,
    shape=(32, 32),
    baseline=0.75,
    fonts="""
        NanumBarunGothic NanumBarunGothicBold NanumBarunGothicLight NanumBarunGothicUltraLight
        NanumBarunpenB NanumBarunpenR NanumBrush NanumGothic NanumGothicBold NanumGothicCoding
        NanumGothicCodingBold NanumGothicEcoR NanumGothicExtraBold NanumMyeongjo NanumMyeongjoBold
        NanumMyeongjoEcoR NanumMyeongjoExtraBold NanumPen UnBatang UnBatangBold UnDinaru
        UnDinaruBold UnDinaruLight UnDotum UnDotumBold UnGungseo UnPilgi UnPilgiBold
    """,
    new_fonts="UnGraphic UnGraphicBold",
    unseen_fonts=2,
    packages="fonts-nanum fonts-nanum-extra fonts-unfonts-core",
)
HANZI = Script(
    first=0x4E00,
    size=20_902,
    shape=(48, 48),
    baseline=0.86,
    fonts="""
        NotoSansCJK-Thin NotoSansCJK-Regular NotoSansCJK-Bold NotoSerifCJK-ExtraLight
        NotoSerifCJK-Regular NotoSerifCJK-Bold ukai uming LXGWWenKai-Light LXGWWenKai-Bold
    """,
    new_fonts="wqy-zenhei wqy-microhei",
    unseen_fonts=1,
    packages="fonts-noto-cjk fonts-noto-cjk-extra fonts-arphic-ukai fonts-arphic-uming "
    "fonts-lxgw-wenkai fonts-wqy-zenhei fonts-wqy-microhei",
)
FONT_FOLDER = Path("/usr/share/fonts")
# The place of Simplified Chinese in each of Noto's collections.
_NOTO_SC = 2


class Drawn(NamedTuple):
    """Both have the same training samples."""

    training_fonts: Dataset
    new_fonts: Dataset
    font: Path  # one that can write the classes' names


def _fonts(script: Script, names: str, folder: Path) -> list[Font]:
    found = {font.stem: font for font in folder.rglob("*.tt[fc]")}
    if missing := [name for name in names.split() if name not in found]:
        raise FileNotFoundError(
            f"{folder}: has no font {missing[0]}; on Debian, run: apt-get install {script.packages}"
        )
    return [Font(found[n], _NOTO_SC * n.startswith("Noto"), script.baseline) for n in names.split()]


def _drawn(script: Script, folder: Path, seen: Sequence[bool], parts: Parts | None) -> Drawn:
    sides = [_fonts(script, names, folder) for names in (script.fonts, script.new_fonts)]
    data, new = (
        glyph_dataset(
            script.characters,
            fonts,
            script.shape,
            np.array(seen),
            np.random.default_rng(0),
            unseen_fonts=count,
            parts=parts,
        )
        for fonts, count in zip(sides, (script.unseen_fonts, 1), strict=True)
    )
    names = [*np.array(data.sample_names)[data.train].tolist(), *(new.sample_names or ())]
    both: dict[str, Any] = {
        "features": np.concatenate([data.train_features, new.features]),
        "labels": np.concatenate([data.train_labels, new.labels]),
        "train": np.arange(len(data.train)),
        "test": len(data.train) + np.arange(len(new.labels)),
    }
    return Drawn(data, replace(data, **both, sample_names=tuple(names)), sides[1][0].path)


def hangul(fonts: Path = FONT_FOLDER) -> Drawn:
    """KS X 1001's 2,350 syllables are seen. It gives them two bytes, and spells the others out."""
    seen = [len(syllable.encode("euc_kr")) == 2 for syllable in HANGUL.characters]
    return _drawn(HANGUL, fonts, seen, None)


def is_first_level(character: str) -> bool:
    """Whether it is among the 3,755 commonest, which fill rows 16 to 55 of GB 2312."""
    return b"\xb0" <= character.encode("gb2312", "ignore") < b"\xd8"


def hanzi(descriptions: Path, fonts: Path = FONT_FOLDER) -> Drawn:
    characters = HANZI.characters
    parts = parts_from(descriptions, characters, [*filter(is_first_level, characters)])
    return _drawn(HANZI, fonts, [*map(is_first_level, characters)], parts)
