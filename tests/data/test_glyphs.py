import numpy as np
import pytest
from PIL import ImageFont

from pyzsl._io import glyphs
from pyzsl._io.glyphs import GLYPH_SHAPE, _text_fonts, accented_letters, part_attributes


@pytest.fixture(scope="module")
def letters():
    return accented_letters()


def image(data, name):
    return data.features[data.sample_names.index(name)].reshape(GLYPH_SHAPE)


def inked_rows(data, name):
    return np.flatnonzero(image(data, name).max(1) > 0.4)


def fonts_of(data, rows):
    return {data.sample_names[row].split(" in ")[1] for row in rows}


def test_classes_have_distinct_attributes(letters):
    assert letters.attributes.shape == (538, 77)
    assert len(np.unique(letters.attributes, axis=0)) == 538


def test_attributes_are_the_unicode_parts():
    # Columns: a, e, acute; then the jamo of g, a and final n.
    assert part_attributes("aéá").tolist() == [[1, 0, 0], [0, 1, 1], [1, 0, 1]]
    assert part_attributes("가간").tolist() == [[1, 1, 0], [1, 1, 1]]


def test_every_part_and_font_is_trained_on(letters):
    assert (~letters.seen).sum() == 150
    assert letters.attributes[letters.seen].any(0).all()
    assert len(fonts_of(letters, letters.train)) == 16


def test_a_fifth_of_each_seen_class_is_tested(letters):
    share = np.bincount(letters.test_labels) / np.bincount(letters.labels)
    assert (share[~letters.seen] == 1).all()
    np.testing.assert_allclose(share[letters.seen], 0.2, atol=0.06)


def test_seed_draws_only_the_split(letters):
    np.testing.assert_array_equal(accented_letters(0).test, letters.test)
    other = accented_letters(1)
    np.testing.assert_array_equal(other.features, letters.features)
    assert (other.seen != letters.seen).any()


def test_pixels_are_ink_on_a_blank_ground(letters):
    assert (letters.features.min(), letters.features.max()) == (0, 1)
    assert (letters.features.max(1) > 0.5).all()
    assert letters.features.mean() < 0.25
    assert [name[0] for name in letters.sample_names] == [
        letters.class_names[label] for label in letters.labels
    ]


def test_fonts_share_a_baseline_and_keep_case_and_marks(letters):
    for font in fonts_of(letters, letters.train):
        small, capital, accented = (inked_rows(letters, f"{c} in {font}") for c in "nNŇ")
        assert small[-1] == capital[-1] == accented[-1] == 23
        assert small[0] > capital[0] > accented[0]


def test_nothing_is_clipped(letters):
    # With one scale for the font, each glyph keeps the same share of its full-size ink.
    font = next(font for font in _text_fonts() if font.stem == "DejaVuSerif-BoldItalic")
    face = ImageFont.truetype(font, 64)
    shares = [
        image(letters, f"{letter} in {font.stem}").sum() / sum(face.getmask(letter))
        for letter in letters.class_names
    ]
    np.testing.assert_allclose(shares, np.median(shares), rtol=0.02)


def test_an_unseen_class_can_be_drawn_in_fewer_fonts():
    fonts, rng = [*map(glyphs.Font, glyphs._text_fonts()[:4])], np.random.default_rng(0)
    data = glyphs.glyph_dataset(
        list("abc"), fonts, (8, 8), np.array([True, True, False]), rng, unseen_fonts=2
    )
    assert np.bincount(data.labels).tolist() == [4, 4, 2]
