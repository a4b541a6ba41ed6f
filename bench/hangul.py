"""Draws the Hangul task, trains on it with defaults, and scores it beside the baselines.

    apt-get install fonts-nanum fonts-nanum-extra fonts-unfonts-core
    python bench/hangul.py OUT

OUT gets `hangul.npz`, `new-fonts.npz` and `model`, which `bench/gates.py` times.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import pyzsl
from pyzsl._io.glyphs import glyph_dataset
from pyzsl.report.tables import evaluation_rows, scores_table, show

SYLLABLES = [chr(code) for code in range(0xAC00, 0xD7A4)]
# KS X 1001 gives its 2,350 syllables two bytes each, and spells the others out.
SEEN = np.array([len(syllable.encode("euc_kr")) == 2 for syllable in SYLLABLES])

# The 30 distinct fonts of the three packages that draw every syllable. One family is kept back.
TRAINING_FONTS = """
    NanumBarunGothic NanumBarunGothicBold NanumBarunGothicLight NanumBarunGothicUltraLight
    NanumBarunpenB NanumBarunpenR NanumBrush NanumGothic NanumGothicBold NanumGothicCoding
    NanumGothicCodingBold NanumGothicEcoR NanumGothicExtraBold NanumMyeongjo NanumMyeongjoBold
    NanumMyeongjoEcoR NanumMyeongjoExtraBold NanumPen UnBatang UnBatangBold UnDinaru UnDinaruBold
    UnDinaruLight UnDotum UnDotumBold UnGungseo UnPilgi UnPilgiBold
"""
NEW_FONTS = "UnGraphic UnGraphicBold"


def draw(names, folder, unseen_fonts):
    found = {font.stem: font for font in folder.rglob("*.ttf")}
    if missing := [name for name in names.split() if name not in found]:
        raise SystemExit(f"{folder} has no {missing[0]}.ttf\n\n{__doc__}")
    fonts, rng = [found[name] for name in names.split()], np.random.default_rng(0)
    return glyph_dataset(SYLLABLES, fonts, (32, 32), SEEN, rng, unseen_fonts=unseen_fonts)


def datasets(out, fonts):
    """The task, and the same with every sample of the new fonts as its test set."""
    if not (out / "new-fonts.npz").exists():
        data, new = draw(TRAINING_FONTS, fonts, 2), draw(NEW_FONTS, fonts, 1)
        out.mkdir(parents=True, exist_ok=True)
        data.save(out / "hangul.npz")
        pyzsl.Dataset(
            features=np.concatenate([data.train_features, new.features]),
            labels=np.concatenate([data.train_labels, new.labels]),
            attributes=data.attributes,
            test=len(data.train) + np.arange(len(new.labels)),
            class_names=SYLLABLES,
        ).save(out / "new-fonts.npz")
    return {
        "Training fonts": pyzsl.load_dataset(out / "hangul.npz"),
        "New fonts": pyzsl.load_dataset(out / "new-fonts.npz"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fonts", type=Path, default=Path("/usr/share/fonts"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    tasks = datasets(arguments.out, arguments.fonts)
    data, start = tasks["Training fonts"], time.process_time()
    model = pyzsl.GCMCF(seed=arguments.seed, progress=True)
    model.fit(data.train_features, data.train_labels, data.attributes, class_names=SYLLABLES)
    print(f"{data}: trained in {time.process_time() - start:.0f} CPU seconds")
    model.save(arguments.out / "model")
    for title, task in tasks.items():
        rows, _ = evaluation_rows(pyzsl.evaluate(model, task), "gcm-cf")
        show(scores_table(rows, f"{title}: test scores in percent"))
