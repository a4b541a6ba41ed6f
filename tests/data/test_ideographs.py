"""Descriptions of Chinese characters, in the format of BabelStone's IDS.TXT."""
# ruff: noqa: RUF001

import numpy as np
import pytest

import pyzsl
from pyzsl._io import ideographs, scripts
from pyzsl._io.ideographs import parts_from
from tests.signs import PARTS, signs

LINES = """\
# Made up for the tests
#\t{7}\ta made-up hook\t⿰丨丶
#\t{8}\tone with no description (F2C4)
U+8A01\t訁\t^〾言$(G)
U+8A00\t言\t^⿱{8}口$(G)
U+53E3\t口\t^口$(G)
U+6728\t木\t^木$(G)
U+674F\t杏\t^⿱木口$(GT)
U+5446\t呆\t^⿱口朩$(J)\t^⿱口木$(GT)
U+6797\t林\t^⿰木木$(G)
U+68EE\t森\t^⿱木林$(G)\t*a note
U+4FDD\t保\t^⿰{7}呆$(G)
U+4E52\t乒\t^\u31ef兵丶$(G)
"""


def read(tmp_path, characters, seen="", text=LINES):
    (file := tmp_path / "IDS.TXT").write_text(text, "utf-8", newline="")
    return ["".join(own) for own in parts_from(file, characters, seen)]


@pytest.mark.parametrize("text", [LINES, "\ufeff" + LINES.replace("\n", "\r\n\r\n")])
def test_rare_components_are_taken_apart_in_their_mainland_form(tmp_path, text):
    expected = ["⿱木口", "⿱口木", "⿱木⿰木木", "⿰⿰丨丶⿱口木", "口", "乒", "⿱{8}口"]
    assert read(tmp_path, "杏呆森保口乒訁", text=text) == expected


def test_a_component_of_many_seen_characters_stays_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(ideographs, "COMMON", 2)
    assert read(tmp_path, "森保", seen="林森保") == ["⿱木林", "⿰⿰丨丶⿱口木"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hello", "does not describe '杏'"),
        (LINES.replace("^木$", "^⿰杏口$"), "in terms of itself"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"IDS\.TXT.*{message}"):
        read(tmp_path, "杏", text=text)


def test_the_first_level_has_3755_characters():
    assert sum(map(scripts.is_first_level, scripts.HANZI.characters)) == 3755


def test_nearly_every_real_character_has_parts_of_its_own(real_data):
    characters = scripts.HANZI.characters
    seen = [*filter(scripts.is_first_level, characters)]
    parts = parts_from(real_data / "hanzi" / "IDS.TXT", characters, seen)
    assert len(set(parts)) > 20_850
    assert parts[characters.index("杏")] == ("⿱", "木", "口")


def test_missing_fonts_name_their_packages(tmp_path):
    with pytest.raises(FileNotFoundError, match="apt-get install fonts-nanum"):
        scripts.hangul(tmp_path)


def test_a_dataset_keeps_its_parts_and_the_shape_of_its_images(tmp_path):
    (data := signs()).save(tmp_path / "signs.npz")
    loaded = pyzsl.load_dataset(tmp_path / "signs.npz")
    assert loaded.parts == tuple(map(tuple, PARTS))
    assert '"image_shape": [1, 12, 12]' in loaded.provenance
    np.testing.assert_array_equal(loaded.features, data.features)


@pytest.mark.parametrize(
    ("header", "cells", "parts"),
    [
        ("IDS", ["⿱木口", "⿱口木"], [("⿱", "木", "口"), ("⿱", "口", "木")]),
        ("Parts", ["red cube", "cube red"], [("red", "cube"), ("cube", "red")]),
        ("sequence", ["ACG", "GCA"], [("A", "C", "G"), ("G", "C", "A")]),
        ("parts", ["wing, tail", "wing"], None),
    ],
)
def test_a_tables_column_of_parts(tmp_path, header, cells, parts):
    np.savez(tmp_path / "x.npz", features=np.eye(2), labels=["a", "b"])
    (tmp_path / "classes.tsv").write_text(f"class\t{header}\na\t{cells[0]}\nb\t{cells[1]}\n")
    data = pyzsl.load_dataset(tmp_path / "x.npz", attributes=tmp_path / "classes.tsv")
    assert data.parts == (parts and tuple(parts))
