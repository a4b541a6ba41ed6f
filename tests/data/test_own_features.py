"""Features as tables, .npy and v7.3 files, joined to an attribute table."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io

from pyzsl import load_dataset
from pyzsl._io.mat import read_mat
from pyzsl._io.samples import load_samples

X = np.array([[1.5, -2, 3e-5], [4, 5.25, 6], [7, 8, 9]], np.float32)
LABELS = ["Snow_Owl", "tit", "Snow_Owl"]
TABLE = "sample,label,f1,f2,f3\na,Snow_Owl,1.5,-2,3e-5\nb,tit,4,5.25,6\nc,Snow_Owl,7,8,9\n"


@pytest.fixture
def attributes(tmp_path):
    (tmp_path / "attributes.csv").write_text("class,size\nwren,1\ntit,2\nsnow owl,5\n")
    return tmp_path / "attributes.csv"


def check(data):
    np.testing.assert_array_equal(data.features, X)
    assert [data.class_names[row] for row in data.labels] == LABELS
    assert data.attributes[data.labels, 0].tolist() == [1, 0.25, 1]
    assert data.seen.tolist() == [True, True, False]


def write_v73(path, **arrays):
    """As MATLAB does."""
    with h5py.File(path, "w", userblock_size=512) as file:

        def put(name, value):
            kind = (
                "char"
                if isinstance(value, str)
                else "cell"
                if isinstance(value, list)
                else "double"
            )
            if kind == "char":
                value = np.frombuffer(value.encode("utf-16-le"), "<u2")[None]
            elif kind == "cell":
                cells = [[put(f"#refs#/{name}{i}", own).ref] for i, own in enumerate(value)]
                value = np.array(cells, h5py.ref_dtype)
            stored = file.create_dataset(name, data=np.atleast_2d(value).T, compression="gzip")
            stored.attrs["MATLAB_class"] = np.bytes_(kind)
            return stored

        for name, value in arrays.items():
            put(name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace("f1,f2,f3", "400,410,420"),
        pd.DataFrame(X)
        .assign(label=LABELS, label_id=1, file=list("abc"))
        .to_csv(index_label="Unnamed: 0"),
        TABLE.replace(",", ";").replace(".", ","),
        "\ufeffBirds\r\n\r\n" + TABLE.replace("label", "Class").replace("\n", "\r\n\r\n"),
        pd.DataFrame(X).assign(label=LABELS, file=list("abc")).to_csv(sep="\t"),
    ],
)
def test_table_of_features(tmp_path, attributes, text):
    (tmp_path / "features.csv").write_bytes(text.encode())
    check(load_dataset(tmp_path / "features.csv", attributes=attributes))
    assert load_dataset(tmp_path).sample_names == ("a", "b", "c")


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_bare_numbers_lose_no_row(tmp_path, separator):
    for header in ("", separator.join("abc")):
        np.savetxt(tmp_path / "x.csv", X, delimiter=separator, header=header)
        np.testing.assert_array_equal(load_samples(tmp_path / "x.csv").features, X)


def test_first_row_with_gaps_is_no_title(tmp_path):
    (tmp_path / "x.csv").write_text("0.5,,\n1,2,3\n4,5,6\n")
    assert load_samples(tmp_path / "x.csv").features[:, 0].tolist() == [0.5, 1, 4]


def test_whole_numbers_written_as_floats_are_labels(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.savetxt(tmp_path / "y.txt", [1, 10, 1])
    found = load_samples(tmp_path / "x.npy", labels=tmp_path / "y.txt")
    assert found.labelled.tolist() == ["1", "10", "1"]


def test_labels_come_from_a_file_of_their_own(tmp_path, attributes):
    np.save(tmp_path / "features.npy", X)
    with pytest.raises(ValueError, match="has no labels"):
        load_dataset(tmp_path)
    (tmp_path / "labels.txt").write_text("Label\r\n" + "\r\n\r\n".join(LABELS))
    check(load_dataset(tmp_path))
    np.save(tmp_path / "y.npy", [0, 1, 0])
    with pytest.raises(ValueError, match="has no row for '0', '1', among the labels"):
        load_dataset(tmp_path, labels=tmp_path / "y.npy")


def test_split_column(tmp_path, attributes):
    pd.DataFrame(X).assign(label=LABELS, split=["train", "TEST", "val"]).to_csv(
        tmp_path / "features.csv"
    )
    data = load_dataset(tmp_path)
    assert (data.train.tolist(), data.test.tolist()) == ([0, 2], [1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("5.25", "five"), "line 3, column 4: 'five' is not a number"),
        (TABLE.replace("5.25", "5,25"), "line 3 has more cells"),
        (TABLE.replace("5.25", ""), "must be finite"),
        (TABLE.replace("tit", ""), "no label for sample b"),
        (TABLE[:-5], "line 4 is cut off"),
        ("class,label,f1\ntit,tit,1\ntit,wren,2\n", "two columns for the label"),
        ("label,f1\n", "holds no features"),
    ],
)
def test_mistakes_are_named(tmp_path, attributes, text, message):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(ValueError, match=f"x.csv: .*{message}"):
        load_dataset(tmp_path / "x.csv", attributes=attributes)


def test_v73_layout_of_xian(tmp_path):
    names = ["a.jpg", "é.jpg", "가.jpg"]
    write_v73(tmp_path / "res.mat", features=X.T, labels=np.array([1, 2, 1]), image_files=names)
    split = {"trainval_loc": np.array([1, 3]), "test_unseen_loc": np.array(2)}
    write_v73(tmp_path / "att_splits.mat", att=np.eye(4, 2), allclasses_names=["x", "yy"], **split)
    data = load_dataset(tmp_path)
    np.testing.assert_array_equal(data.features, X)
    assert (data.sample_names, data.class_names) == (tuple(names), ("x", "yy"))
    assert (data.labels.tolist(), data.test.tolist()) == ([0, 1, 0], [1])


def test_v73_file_that_matlab_wrote():
    folder = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
    ours = read_mat(folder / "testhdf5_7.4_GLNX86.mat", ["testdouble"], [])["testdouble"]
    np.testing.assert_allclose(ours, [np.arange(9) * np.pi / 4])


def test_v73_file_that_is_cut_or_declares_too_much_is_refused(tmp_path):
    write_v73(path := tmp_path / "x.mat", features=X)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match="truncated"):
        load_samples(path)
    for shape, message in [((2**20, 2**20), "over the limit"), ((2**10, 2**10), "too short")]:
        with h5py.File(path, "w") as file:
            file.create_dataset("features", shape, "f4", chunks=True)
        with pytest.raises(ValueError, match=message):
            load_samples(path)
