import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyzsl._io.attribute_table import AttributeFile, AttributeTable
from pyzsl._io.attributes import Encoding
from pyzsl._io.cells import as_number, decimal_mark

CLEAN = """\
animal,weight,length,stripes,colour
zebra,350.5,2.3 m,yes,"black, white"
horse,500.5,2.4 m,no,brown
émeu,50.5,1.4 m,no,brown
"""
NAMES = ("weight", "length", "stripes", "colour: black", "colour: brown", "colour: white")
VALUES = [[2 / 3, 0.9, 1, 1, 0, 1], [1, 1, 0, 0, 1, 0], [0, 0, 0, 0, 1, 0]]
SEMICOLONS = CLEAN.replace(",", ";").replace("; ", ", ")


def read(path, text=None, encoding="utf-8"):
    if text is not None:
        path.write_bytes(text.encode(encoding))
    cells = AttributeFile(path).table()
    return cells.classes, *Encoding.fit(cells)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        SEMICOLONS,
        SEMICOLONS.replace(".", ","),
        SEMICOLONS.replace(";", "\t").replace('"', ""),
        SEMICOLONS.replace(";", " | ").replace('"', ""),
        "sep=;\n" + SEMICOLONS,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
        "Animals, by the zoo\nMay 2024,,,,\n\n" + CLEAN,
        "".join(f",{line},,\n" for line in CLEAN.splitlines()),
        CLEAN.replace("animal", ""),
        pd.read_csv(io.StringIO(CLEAN.replace("animal", "class"))).to_csv(),
        CLEAN.replace(" m,", " m2,").replace("brown", "brown.", 1),
        CLEAN.replace("yes", "TRUE").replace(",no,", ", N ,").replace("brown", "Brown", 1),
        CLEAN.replace("350.5", '"3,505.0"').replace("500.5", "5 005").replace(",50.5", ",505"),
    ],
)
def test_tables_as_people_save_them_give_the_same_attributes(tmp_path, text):
    classes, encoding, values = read(tmp_path / "T.CSV", text)
    assert (classes, encoding.names) == (["zebra", "horse", "émeu"], NAMES)
    np.testing.assert_allclose(values, VALUES, atol=1e-6)


def test_workbook_and_data_frame_give_them_too(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), index_col=0)
    frame["stripes"] = frame["stripes"] == "yes"
    frame.to_excel(tmp_path / "t.xlsx", startrow=2, startcol=1)
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    book.active["B1"], book.create_sheet("Notes")["A1"] = "Animals", "weighed in May"
    book.save(tmp_path / "t.xlsx")
    with pytest.warns(UserWarning, match="only its first sheet, 'Sheet1'"):
        np.testing.assert_allclose(read(tmp_path / "t.xlsx")[2], VALUES, atol=1e-6)
    np.testing.assert_allclose(Encoding.fit(AttributeTable.of_frame(frame))[1], VALUES, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("horse", "zebra"), "names the class 'zebra' more than once"),
        (CLEAN.replace("length", "Weight"), "names the column 'weight' more than once"),
        (CLEAN.replace("500.5", ""), "no value for 'weight of horse'"),
        (CLEAN.replace("500.5", "N/A"), "no value for 'weight of horse'"),
        (CLEAN.replace("horse", ""), "no class name in line 3"),
        (CLEAN.replace("length", ""), "column 3 has no name"),
        (CLEAN + "pony,500.5,2.4 m,No,Brown\n", "same attributes apart: 'horse', 'pony'"),
        (CLEAN.replace("500.5", "heavy"), "'weight' of 'horse' must be a number like the others"),
        (CLEAN.replace("1.4 m", "140 cm"), "'length' of 'émeu' must be a number in m"),
        (CLEAN.replace('"', ""), "line 2 has more cells than line 1"),
        (CLEAN.replace('white"', "white"), "line 2 is cut off, or has a stray quotation mark"),
        (SEMICOLONS.replace("2.3", "2,3"), "mixes decimal marks"),
        ("name;weight\na;1.250\nb;900\n", "'1.250' could have three decimals or a thousands"),
        ("a,1,0\nb,0,1\nc,1,1\n", "line 1 must name the columns"),
        ("horse,brown,500\nbear,brown,300\ncat,grey,4\n", "line 1 must name the columns"),
        ("name\tweight\na\t1.200 kg\nb\t900 kg\n", "'1.200' could have three decimals"),
        ("name,share\na,45%\nb,0.5\nc,80%\n", "'share' of 'b' must be a number in %"),
        (CLEAN.replace("yes", "NA"), "no value for 'stripes of zebra'"),
        (CLEAN.replace("350.5", "#DIV/0!"), "no value for 'weight of zebra'"),
        ("name\na\nb\n", "needs a header, then a row for each class"),
        ("\n\n", "the table is empty"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "t.csv", text)


def test_typed_numbers_have_no_decimal_mark(tmp_path):
    frame = pd.DataFrame({"a": [1.125, 1, 2], "b": ["2,5 m", "2 m", "3 m"]}, list("xyz"))
    frame.to_excel(tmp_path / "t.xlsx")
    for values in read(tmp_path / "t.xlsx")[2], Encoding.fit(AttributeTable.of_frame(frame))[1]:
        assert values[0].tolist() == [0.125, 0.5]


def test_ranges_are_words_and_say_so(tmp_path):
    with pytest.warns(UserWarning, match="'size' is read as words, since it holds '10-12', '3-4'"):
        read(tmp_path / "t.csv", "name,size,wild\na,10-12,y\nb,3-4,n\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named(tmp_path, encoding):
    with pytest.raises(ValueError, match="is not UTF-8"):
        read(tmp_path / "t.csv", CLEAN, encoding)


def test_later_tables_get_the_first_encoding(tmp_path):
    saved = Encoding.from_json(read(tmp_path / "t.csv", CLEAN)[1].as_json())
    (tmp_path / "new.csv").write_text(
        "x;Colour;STRIPES;length;weight\ntiger;orange/black;y;3,4;275,5"
    )
    with pytest.warns(UserWarning, match="knows no 'orange' in 'colour'"):
        values = saved.encode(AttributeFile(tmp_path / "new.csv").table())
    np.testing.assert_allclose(values, [[0.5, 2, 1, 1, 0, 0]], atol=1e-6)
    with pytest.raises(ValueError, match=r"'length', .* is in only one"):
        saved.encode(AttributeTable(["cat"], {"weight": ["4"]}))


@settings(max_examples=100, derandomize=True)
@given(st.integers(-(10**9), 10**9), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_grouped_numbers_read_back(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(".,", marks))
    assert as_number(text, decimal_mark([[text]], ";")) == cents / 100


@pytest.mark.slow
def test_descriptions_are_embedded_by_their_meaning(tmp_path):
    text = """name,about
    zebra,A wild horse of Africa with black and white stripes.
    pony,"A small horse, kept for children to ride."
    trout,A freshwater fish that lives in cold rivers.
    salmon,A large fish that swims upstream from the sea.
    """
    _, encoding, values = read(tmp_path / "t.csv", text)
    assert set(encoding.names) == {"about"}
    assert (values @ values.T - 2 * np.eye(4)).argmax(1).tolist() == [1, 0, 3, 2]
    alone = AttributeTable(["pony"], {"about": ["A small horse, kept for children to ride."]})
    np.testing.assert_allclose(encoding.encode(alone)[0], values[1], atol=1e-5)


@pytest.mark.parametrize(
    ("columns", "largest", "together"), [(20, 1, True), (8, 1, False), (20, 1000, False)]
)
def test_many_columns_on_one_scale_keep_their_proportions(columns, largest, together):
    values = np.random.default_rng(0).uniform(0, 100, (30, columns))
    values[:, 0] *= 0.02
    values[:, 1] *= largest
    frame = pd.DataFrame(values, [f"class {n}" for n in range(30)]).add_prefix("trait ")
    attributes = Encoding.fit(AttributeTable.of_frame(frame))[1]
    assert np.ptp(attributes[:, 0]) == pytest.approx(0.02 if together else 1, rel=0.1)
    assert (attributes.min(), attributes.max()) == (0, 1)
