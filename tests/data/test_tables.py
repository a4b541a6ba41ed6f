"""A table of features, however it was written. What is unclear is refused, or told."""

import gzip
import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyzsl import load_dataset
from pyzsl._io import tables
from pyzsl._io.samples import Known, TableOptions, load_samples

CLASSES = ["snow owl", "tit", "Cetti's warbler", "NA"]


@pytest.fixture
def read(tmp_path):
    def read(text, known=None, labels=None, name="x.csv", **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        if labels is not None:
            (labels_file := tmp_path / "y.csv").write_text(labels, encoding="utf-8")
        with warnings.catch_warnings(action=options.pop("warnings", "error")):
            return load_samples(
                tmp_path / name,
                known or Known(),
                TableOptions(**options),
                labelled=True,
                labels=None if labels is None else labels_file,
            )

    return read


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    rows=st.integers(2, 12),
    headers=st.sampled_from([[*"abc"], [400, 410, 420], [0, 1, 2], ["lipid id", "b c", "é"]]),
    separator=st.sampled_from(",;\t| "),
    decimal=st.sampled_from(".,"),
    index=st.booleans(),
    quoting=st.sampled_from([0, 1, 2]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=st.sampled_from(["", "\ufeff", "Birds\n\n"]),
    suffix=st.sampled_from([".csv", ".TSV", ".txt.gz", ".xlsx", ".parquet"]),
)
def test_any_way_of_writing_a_table_gives_it_back(
    tmp_path_factory, seed, rows, headers, separator, decimal, index, quoting, ending, title, suffix
):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(rows, 3)) * 10.0 ** rng.integers(-6, 6, 3)).astype(np.float32)
    x[1, 1] = np.nan if seed % 2 else 0
    labels, is_test = rng.choice(CLASSES, rows), rng.random(rows) < 0.5
    names = [f"photo {n}, new.jpg" for n in rng.permutation(rows)]
    frame = pd.DataFrame(x, columns=[*map(str, headers)])
    frame = frame.assign(Label=labels, split=np.where(is_test, "Test", "training"), file=names)
    frame = frame.iloc[:, np.roll(range(6), seed % 4)]
    path = tmp_path_factory.mktemp("table") / f"x{suffix}"
    if suffix in (".xlsx", ".parquet"):
        (frame.to_excel if suffix == ".xlsx" else frame.to_parquet)(path, index=index)
    else:
        # Between spaces, an empty cell is no cell.
        options = {"na_rep": "nan", "index_label": "index"} if separator == " " else {}
        text = frame.to_csv(
            sep=separator,
            decimal="." if separator in ", " or quoting == 2 else decimal,
            index=index,
            quoting=quoting,
            lineterminator=ending,
            **options,
        )
        path.write_bytes((gzip.compress if "gz" in suffix else bytes)((title + text).encode()))
    with warnings.catch_warnings(action="error"):
        found = load_samples(path, Known(classes=CLASSES), labelled=True)
    np.testing.assert_array_equal(found.features, x)
    assert (found.columns, found.names) == ([*map(str, headers)], names)
    assert (found.labelled.tolist(), found.test.tolist()) == (labels.tolist(), is_test.tolist())


SPECTRA = "0.5,0.25,0.75\n0.25,0.5,0.125\n"


@pytest.mark.parametrize(
    "text", ["400,410,420\n" + SPECTRA, "400,410,420\n380,900,415\n700,20,600\n", "0,1\n1,1\n1,0\n"]
)
def test_first_row_that_could_be_a_header_is_refused_unless_something_settles_it(read, text):
    with pytest.raises(ValueError, match=r"could be a sample or a header.*header=True or False"):
        read(text)
    names = text.split()[0].split(",")
    for settled in ({"header": True}, {"labels": "a\nb\n"}, {"known": Known(columns=names)}):
        found = read(text, **settled)
        assert (len(found.features), found.columns) == (2, names)
    for settled in ({"header": False}, {"labels": "a\nb\na\n"}):
        found = read(text, **settled)
        assert (len(found.features), found.columns) == (3, None)


@pytest.mark.parametrize(
    ("first", "values"),
    [("1,2,3", [1, 2, 3]), (",2,3", [np.nan, 2, 3]), ("5,,", [5, np.nan, np.nan])],
)
def test_first_sample_is_kept(read, first, values):
    found = read(f"{first}\n4,5,6\n7,8,9\n").features
    np.testing.assert_array_equal(found, [values, [4, 5, 6], [7, 8, 9]])


def test_first_row_that_is_not_the_models_header_is_a_sample_and_says_so(read):
    with pytest.warns(UserWarning, match="so it is read as a sample"):
        found = read("1,2,3\n" + SPECTRA, Known((3,), [*"abc"]), warnings="always")
    assert len(found.features) == 3


@pytest.mark.parametrize("name", ["lipid id", "refractive_idx", "id", "X", "classID"])
def test_measurement_is_kept_whatever_its_name(read, name):
    assert read(f"{name},b\n0.5,1\n2,3\n").columns == [name, "b"]


@pytest.mark.parametrize(
    "name", ["", "Unnamed: 0.1", "...1", "level_0", "rowid", "ID", "row_number"]
)
def test_row_numbers_are_no_feature(read, name):
    assert read(f"{name},b\n1,0.5\n2,0.25\n").columns == ["b"]


@pytest.mark.parametrize(
    ("name", "column", "reason"),
    [
        ("ClassId", [3, 1, 3], "a key"),
        ("uv_idx", [3, 7, 5], "a key"),
        ("X", [1, 2, 3], "row numbers"),
        ("visit", range(8), "row numbers"),
        ("remark", ["blurred", "", "fine"], "text"),
    ],
)
def test_column_that_is_left_out_by_a_guess_is_named(read, name, column, reason):
    text = f"{name},b\n" + "".join(f"{cell},0.5\n" for cell in column)
    with pytest.warns(UserWarning, match=f"left out column '{name}': {reason}.*columns="):
        assert read(text, warnings="always").columns == ["b"]
    assert read(text, columns=["b"]).columns == read(text, Known(columns=["b"])).columns == ["b"]
    if reason != "text":
        assert read(text, columns=[f"{name}:b"]).features[:, 0].tolist() == [*column]


def test_columns_go_by_name_number_or_range(read):
    text = "a,b,c,d\n1,3,2,4\n"
    assert read(text, columns=["D", 0, "1:2"]).features.tolist() == [[4, 1, 3, 2]]
    for wrong in ("e", 4, "c:a"):
        with pytest.raises(ValueError, match=f"columns names '{wrong}', and the table has 'a'"):
            read(text, columns=[wrong])


@pytest.mark.parametrize(
    "text",
    [
        "id,fileName,label,a\n7,p.jpg,tit,1\n9,q.jpg,NA,2\n",
        "image_path,a,species\np.jpg,1,tit\nq.jpg,2,NA\n",
        '"label" "a"\n"p.jpg" "tit" 1\n"q.jpg" "NA" 2\n',
        "file,label,class_name,a\np.jpg,0,tit,1\nq.jpg,1,NA,2\n",
    ],
)
def test_names_and_labels_are_found_under_their_usual_headers_or_by_the_classes(read, text):
    found = read(text, Known(classes=CLASSES), warnings="ignore")
    assert (found.names, found.labelled.tolist()) == (["p.jpg", "q.jpg"], ["tit", "NA"])
    assert found.features.tolist() == [[1], [2]]


def test_table_without_a_header_has_its_labels_where_the_classes_are(read):
    found = read("p.jpg,1,tit\nq.jpg,2,snow owl\n", Known(classes=CLASSES))
    assert (found.names, found.labelled.tolist()) == (["p.jpg", "q.jpg"], ["tit", "snow owl"])


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("split", ["TRAINING", "test_unseen", "validation"]),
        ("Set", ["train", "testing", "dev"]),
        ("is_training_image", [1, 0, 1]),
        ("isTest", [False, True, False]),
    ],
)
def test_spellings_of_a_split(read, name, cells):
    found = read(f"a,{name}\n" + "".join(f"0.5,{cell}\n" for cell in cells))
    assert (found.columns, found.sides[1].tolist()) == (["a"], [1])


@pytest.mark.parametrize(
    "labels",
    [
        "snow owl\ntit\nsnow owl\n",
        "species\nsnow owl\ntit\nsnow owl\n",
        "0\nsnow owl\ntit\nsnow owl\n",
        ",0\n7,snow owl\n2,tit\n5,snow owl\n",
        '"","x"\n"1","snow owl"\n"2","tit"\n"3","snow owl"\n',
        "label;file\ntit;b.jpg\nsnow owl;birds/c.jpg\nsnow owl;a.jpg\ntit;z.jpg\n",
        "Birds\nof May\n\nfile,class\na.jpg,snow owl\nb.jpg,tit\nc.jpg,snow owl\n",
        "c.jpg\tsnow owl\nb.jpg\ttit\na.jpg\tsnow owl\n",
    ],
)
def test_labels_reach_their_samples(read, labels):
    found = read("file,x\na.jpg,5\nb.jpg,1\nc.jpg,3\n", Known(classes=CLASSES), labels)
    assert found.labelled.tolist() == ["snow owl", "tit", "snow owl"]


def test_labels_of_other_samples_are_refused(read):
    with pytest.raises(ValueError, match=r"y\.csv: has no single label for 'b\.jpg'"):
        read("file,x\na.jpg,5\nb.jpg,1\n", labels="file,label\na.jpg,tit\nz.jpg,tit\n")


def test_three_decimals_or_thousands(read):
    text = "a\tb\n5.512\t1.503\n6.251\t2.507\n"
    with pytest.warns(UserWarning, match="All have three"):
        assert read(text, warnings="always").features[0, 0] == np.float32(5.512)
    for unclear in (text.replace("\t", ";"), text.replace("6.251", "900"), text.replace(".", ",")):
        with pytest.raises(ValueError, match=r"three decimals or a thousands separator; decimal="):
            read(unclear)
    assert read(text, decimal=",").features[0].tolist() == [5512, 1503]


@pytest.mark.parametrize("row", range(300, 306))
@pytest.mark.parametrize(
    ("line", "message"),
    [("1,2,3", "line {} has more cells"), ("1,two", "line {}, column 2: 'two' is not a number")],
)
def test_a_mistake_far_down_is_found_wherever_a_chunk_starts(read, monkeypatch, row, line, message):
    monkeypatch.setattr(tables, "_BLOCK", 600)
    lines = ["a,b", *["0.5,1"] * 400]
    lines[row] = line
    with pytest.raises(ValueError, match=message.format(row + 1)):
        read("\n".join(lines))


def test_chunks_join_up_and_only_an_empty_row_is_no_sample(read, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK", 150)
    rows = [f"{n / 2},true,{n}" for n in range(300, 0, -1)]
    found = read(
        "\n".join(["a,b,c", *rows, *[",,", ""] * 60, "NA,NA,NA", "1 000,?,\u22121"])
    ).features
    expected = [*([n / 2, 1, n] for n in range(300, 0, -1)), [np.nan] * 3, [1000, np.nan, -1]]
    np.testing.assert_array_equal(found, expected)


def test_parquet_may_hold_each_sample_as_one_vector(tmp_path):
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    pd.DataFrame({"embedding": [*x], "label": [4, 5, 4]}, [*"pqr"]).to_parquet(
        tmp_path / "x.parquet"
    )
    found = load_samples(tmp_path / "x.parquet", labelled=True)
    assert (found.features.tolist(), found.names) == (x.tolist(), [*"pqr"])
    assert found.labelled.tolist() == ["4", "5", "4"]


@pytest.mark.parametrize("name", ["x.csv.gz", "x.csv.bz2", "x.csv.xz", "x.csv.zip", "x.parquet"])
def test_packed_table_is_read_whole_or_refused(tmp_path, name):
    frame = pd.DataFrame(np.random.default_rng(0).random((900, 2)), columns=[*"ab"])
    (frame.to_parquet if "parquet" in name else frame.to_csv)(path := tmp_path / name)
    np.testing.assert_array_equal(load_samples(path).features, frame.to_numpy(np.float32))
    whole = path.read_bytes()
    for damaged in (whole[: len(whole) // 2], b"a,b\n1,2\n"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{name}: truncated"):
            load_samples(path)


def test_what_was_read_is_logged_and_the_options_are_noted(tmp_path, caplog):
    (tmp_path / "features.csv").write_text("Birds\nlabel,a,b,c\ntit,1,5,2\nowl,3,2,1\n")
    (tmp_path / "attributes.csv").write_text("class,size\ntit,1\nowl,5\nwren,0.5\n")
    with caplog.at_level("INFO", "pyzsl"):
        data = load_dataset(tmp_path, columns=["a:b"])
    for fact in (
        "2 samples of 2 features",
        "title in line 1",
        "column 'c': not among",
        "3 classes",
    ):
        assert fact in caplog.text
    assert json.loads(data.provenance)["read_with"] == {"columns": ["a:b"]}


def test_a_quoted_cell_may_span_lines_and_blocks_but_a_stray_mark_loses_no_row(read, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK", 50)
    rows = [f'"line {n}\nand another",{n / 2}' for n in range(250)]
    assert read("\n".join(["sample,a", *rows])).names[-1] == "line 249\nand another"
    with pytest.raises(ValueError, match="line 502 is cut off, or has a stray quotation mark"):
        read("\n".join(["sample,a", *rows, '"p,1', "q,2"]))


ROWS = "0.5,0.25\n0.75,0.5\n0.25,0.125\n"


@pytest.mark.parametrize(
    ("key", "names", "labels"),
    [
        ("file", "a.jpg b.jpg c.jpg", "id,file,label\n1,c.jpg,NA\n2,b.jpg,tit\n3,a.jpg,tit\n"),
        ("file", "101.jpg 7.jpg 9.jpg", "id,label\n9,NA\n7,tit\n101,tit\n"),
        ("file", "a.jpg b.jpg c.jpg", ",file,species\n0,c.jpg,NA\n1,b.jpg,tit\n2,a.jpg,tit\n"),
        ("file", "2.jpg 1.jpg 0.jpg", ",label\n0,tit\n1,tit\n2,NA\n"),
        ("specimen", "p q r", "specimen,label\nr,NA\nq,tit\np,tit\n"),
        ("patient_id", "7 7 4", "patient_id,label\n4,NA\n7,tit\n"),
    ],
)
def test_labels_go_by_whichever_key_both_files_have(read, key, names, labels):
    text = f"{key},x\n" + "".join(f"{name},0.5\n" for name in names.split())
    assert read(text, Known(classes=CLASSES), labels).labelled.tolist() == ["tit", "tit", "NA"]


@pytest.mark.parametrize(
    ("text", "labels", "cause"),
    [
        ("a,b\n" + ROWS, ",label\n2,tit\n0,tit\n1,NA\n", "row numbers are shuffled"),
        ("id,x\n7,0.5\n8,0.5\n", "id,label\n7,tit\n7,NA\n8,tit\n", "no single label"),
        ("400,410\n" + ROWS, "0\n0\n1\n1\n", "could be a sample or a header"),
        ("a,b\n" + ROWS, "titt\ntit\ntit\n", "'titt' is no class"),
        ("x,y\n" + "0.5,1\n0.25,2\n" * 4, "1\n2\n" * 4, "column 'y' repeats the labels"),
        ("a;b\n" + "1;300\n" * 250 + "1;1.250\n", None, "three decimals or a thousands"),
    ],
)
def test_what_would_mislabel_or_change_samples_is_refused(read, text, labels, cause):
    with pytest.raises(ValueError, match=cause):
        read(text, Known(classes=CLASSES), labels)


def test_pandas_own_headers_in_both_files_do_not_cancel_out(read):
    with pytest.warns(UserWarning, match="one too many"):
        found = read("0,1\n" + ROWS, labels="0\n0\n1\n1\n", warnings=None)
    assert (found.features[:, 0].tolist(), [*found.labels]) == ([0.5, 0.75, 0.25], [*"011"])


@pytest.mark.parametrize(
    "top", ["650,17", "# made by me\n# model: a, b, c\na,b", "# a,b", "Lab\n# of May\na,b"]
)
def test_what_stands_above_the_samples_is_no_sample(read, top):
    assert read(f"{top}\n{ROWS}", labels="tit\n" * 3).features[:, 0].tolist() == [0.5, 0.75, 0.25]


def test_title_may_hold_the_separator(read):
    assert read("Lab, May\na,b,c,d\n1,5,3,4\n2,1,3,4\n").columns == [*"abcd"]


@pytest.mark.parametrize("name", ["X", "S.No", "pk", "image_index", "label_encoded", "patientid"])
def test_shuffled_serial_numbers_are_no_feature(read, name):
    text = f"{name},a\n" + "".join(f"{n * 7 % 11},0.5\n" for n in range(1, 11))
    with pytest.warns(UserWarning, match="a key"):
        assert read(text, warnings=None).columns == ["a"]


def test_shuffled_index_is_no_feature(read, tmp_path):
    frame = pd.DataFrame([[0.5, 0.25]] * 3, pd.Index([7, 2, 5]))
    assert read(frame.to_csv(), labels="tit\n" * 3).features.shape == (3, 2)
    frame.rename(columns=str).rename_axis("specimen").to_parquet(tmp_path / "x.parquet")
    with pytest.warns(UserWarning, match="specimen"):
        assert load_samples(tmp_path / "x.parquet").features.shape == (3, 2)


def test_split_comes_from_a_flag_or_from_the_labels(read):
    with pytest.warns(UserWarning, match="taken for the split"):
        assert [*read("a,train\n0.5,True\n0.5,False\n", warnings=None).test] == [False, True]
    labels = "file,label,split\nb,tit,holdout\na,tit,restval\n"
    assert [*read("file,x\na,5\nb,1\n", labels=labels).test] == [False, True]


def test_measurements_and_answers_are_features_whatever_their_header(read):
    found = read("path,is_training_load,smokes,test\n0.5,1.5,yes,2\n0.25,2.5,no,7\n")
    assert found.features.tolist() == [[0.5, 1.5, 1, 2], [0.25, 2.5, 0, 7]]


@pytest.mark.parametrize(
    "text", ["a.jpg,5,1\n", "a,b,split,is_train,id\n5,1,test,no,\n", '"a","b"\n"n",5,1\n']
)
def test_prediction_needs_only_the_models_columns(tmp_path, text):
    (tmp_path / "x.csv").write_text(text)
    assert load_samples(tmp_path / "x.csv", Known((2,), [*"ab"])).features.tolist() == [[5, 1]]


@pytest.mark.parametrize("columns", [pd.Index(["b"]), range(1, 2), np.array([1])])
def test_columns_may_be_any_sequence(tmp_path, columns):
    (tmp_path / "x.csv").write_text("a,b,label\n1,5,tit\n")
    (tmp_path / "a.csv").write_text("class,kg\ntit,1\nowl,2\n")
    data = load_dataset(tmp_path / "x.csv", attributes=tmp_path / "a.csv", columns=columns)
    assert data.features.tolist() == [[5]]
