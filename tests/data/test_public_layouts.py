"""The field's own files, as they are downloaded, and attribute tables as people make them."""

import json
import os
import signal

import numpy as np
import pandas as pd
import pytest
import scipy.io
from PIL import Image

import pyzsl
from pyzsl._io.attribute_table import AttributeFile
from pyzsl._io.attributes import Encoding
from pyzsl._io.photos import open_photo
from pyzsl._io.samples import load_samples
from tests.models import TEST, TRAIN, fit, untrained

MATRIX = "  80.50   2.00\n  40.50  92.00\n  60.50  47.00\n"
SCALED = {"horse": [1, 0], "polar bear": [0, 1], "zebra": [0.5, 0.5]}


@pytest.fixture
def load(tmp_path):
    """The first file holds the attributes."""

    def load(files, labels=("horse", "polar bear"), **options):
        table = "label,a\n" + "".join(f"{label},0.5\n" for label in labels)
        for name, text in (files | {"x.csv": table}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        return pyzsl.load_dataset(
            tmp_path / "x.csv", attributes=tmp_path / next(iter(files)), **options
        )

    return load


def by_class(data):
    return dict(zip(data.class_names, data.attributes.tolist(), strict=True))


def test_matrix_of_awa2_goes_by_names_or_by_the_numbers_of_its_list(load):
    files = {
        "predicate-matrix-continuous.txt": MATRIX,
        "classes.txt": "     1\thorse\n     2\tpolar+bear\n     3\tzebra\n",
        "predicates.txt": "     1\tbig\n     2\twhite\n",
    }
    data = load(files)
    assert (by_class(data), data.attribute_names) == (SCALED, ("big", "white"))
    assert by_class(load(files, [1, 2])) == dict(zip("123", SCALED.values(), strict=True))
    with pytest.raises(ValueError, match=r"classes\.txt .* its 3 rows, and there are 1"):
        load(files | {"classes.txt": "horse"})


def test_matrix_of_cub_has_its_lists_in_the_folders_above(load):
    data = load(
        {
            "CUB_200_2011/attributes/class_attribute_labels_continuous.txt": MATRIX,
            "CUB_200_2011/classes.txt": "1 horse\n2 Polar_Bear\n3 zebra\n",
            "attributes.txt": "1 has_size::big\n2 has_color::white\n",
        }
    )
    assert (by_class(data), data.attribute_names[1]) == (SCALED, "has_color::white")


@pytest.mark.parametrize("counts", ["", "3 2\n"], ids=["GloVe", "word2vec"])
def test_each_word_of_a_file_of_vectors_is_a_class(load, counts):
    assert (
        by_class(load({"v.txt": counts + "horse 4 -1 \npolar_bear 0 1e0 \nzebra 2 0 \n"})) == SCALED
    )


def test_a_list_picks_its_classes_from_a_vocabulary(load):
    vectors = (
        'the 0.1 0.2\n" 9 9\n. . . 8 8\nhorse 4 0\npolar -1 1\nnull 7 7\nbear 1 3\nzebra 2 1\n'
    )
    files = {"glove.txt": vectors, "classes.txt": "horse\npolar bear\nzebra\n"}
    assert by_class(load(files)) == SCALED
    with pytest.raises(ValueError, match="no vector for 'okapi'"):
        load(files | {"classes.txt": "horse\npolar bear\nokapi\n"})


@pytest.mark.parametrize(
    "text",
    [
        "class,hooves,white\nhorse,x,\npolar bear,,X\n",
        "class,hooves,white\nhorse,✓,-\npolar bear,-,✓\n",
        "class;hooves;white\nhorse;WAHR;F\npolar bear;FALSCH;T\n",
        ",animal,hooves,white\n7,horse,1,0\n3,polar bear,0,1\n",
        "ID,Name,hooves,white\n1,horse,y,n\n2,polar bear,n,y\n",
        "hooves,white,class\nx,,horse\n,x,polar bear\n",
    ],
)
def test_ticks_flags_and_a_class_column_anywhere(load, text):
    data = load({"a.csv": text})
    assert by_class(data) == {"horse": [1, 0], "polar bear": [0, 1]}
    assert data.attribute_names == ("hooves", "white")


def test_later_class_may_have_no_tick_but_needs_its_numbers(load, tmp_path):
    saved = json.loads(load({"a.csv": "class,white,kg\nhorse,,5\npolar bear,x,3\n"}).provenance)
    encoding = Encoding.from_json(saved["encoding"])
    (path := tmp_path / "new.csv").write_text(",class,white,kg\n0,okapi,,4\n")
    table = AttributeFile(path).table(wanted=["white", "kg"])
    assert (table.classes, encoding.encode(table).tolist()) == (["okapi"], [[0, 0.5]])
    with pytest.raises(ValueError, match="no value for 'kg of okapi'"):
        encoding.encode(table._replace(columns={"white": [""], "kg": [""]}))


def test_mega_is_not_milli_but_a_released_model_still_takes_its_own_unit(load, tmp_path):
    with pytest.raises(ValueError, match="must be a number in mW like the others, not '3 MW'"):
        load({"a.csv": "class,power\nhorse,5 mW\npolar bear,3 MW\n"})
    assert load({"a.csv": "class,mass\nhorse,5 KG\npolar bear,3 kg\n"}).attributes.sum() == 1
    released = {"columns": [{"name": "power", "kind": "number", "unit": "mw"}], "text_model": ""}
    (path := tmp_path / "new.csv").write_text("class,power\nokapi,3 MW\n")
    assert Encoding.from_json(released).encode(AttributeFile(path).table()).tolist() == [[3]]


def test_list_of_numbers_is_not_taken_for_a_decimal(load):
    files = {"a.csv": 'class,months\nhorse,"1,2"\npolar bear,"5,11"\n'}
    with pytest.raises(ValueError, match=r"'1,2' could be a number or a list.*decimal="):
        load(files)
    assert load(files, decimal=",").attribute_names == ("months",)
    months = ("months: 1", "months: 11", "months: 2", "months: 5")
    assert load(files, decimal=".").attribute_names == months
    assert load({"a.csv": files["a.csv"].replace("1,2", "1,2,5")}).attribute_names == months


def test_names_match_whatever_their_apostrophe_and_accents(load):
    names = ["Cetti\u2019s warbler", "e\u0301meu"]
    data = load({"a.csv": "class,size\nCetti's warbler,1\némeu,9\n"}, names)
    assert data.attributes[data.labels, 0].tolist() == [0, 1]
    table = pd.DataFrame({"size": [1, 9]}, ["Cetti's warbler", "émeu"])
    model = fit("gcm-cf", TRAIN.x, np.array(names)[TRAIN.labels % 2], table)
    assert model.seen_.all()


SAID = [['"Slow" sign, and a horse', "It's brown."], ["A tiger."]]
PAIRS = [("139", SAID[0][0]), ("139", SAID[0][1]), ("1", SAID[1][0])]
FILES = [(f"{key:0>12}.jpg", said) for key, said in PAIRS]
LISTS = pd.DataFrame({"image": [FILES[0][0], FILES[2][0]], "captions": SAID})
KARPATHY = [{"filename": name, "sentences": [{"raw": said}]} for name, said in FILES]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("token.txt", "".join(f"{name}#{n}\t{said}\n" for n, (name, said) in enumerate(FILES))),
        (
            "results.csv",
            "image_name| comment_number| comment\n" + "".join(f"{n}| 0| {s}\n" for n, s in FILES),
        ),
        ("karpathy.json", json.dumps({"images": KARPATHY})),
        ("ids.json", json.dumps([{"image_id": int(key), "caption": said} for key, said in PAIRS])),
        ("ids.csv", pd.DataFrame(PAIRS, columns=["image_id", "caption"]).to_csv()),
        ("lists.csv", LISTS.to_csv()),
        ("arrays.csv", LISTS.assign(captions=[*map(np.array, SAID)]).to_csv()),
        ("lists.parquet", None),
    ],
    ids=lambda value: str(value)[:14],
)
def test_captions_in_the_public_layouts(tmp_path, name, text):
    LISTS.to_parquet(tmp_path / name) if text is None else (tmp_path / name).write_text(text)
    names = [f"val2017/{name}" for name in LISTS.image]
    data = pyzsl.Dataset(
        features=np.eye(2), labels=[0, 1], attributes=np.eye(2), sample_names=names
    )
    assert pyzsl.load_captions(tmp_path / name, data) == SAID


def test_ids_that_are_sample_names_are_not_row_numbers(tmp_path):
    data = pyzsl.Dataset(
        features=np.eye(2), labels=[0, 1], attributes=np.eye(2), sample_names=[*"21"]
    )
    (tmp_path / "c.tsv").write_text('image_id\tcaption\n1\t"one\n2\ttwo"\n')
    assert pyzsl.load_captions(tmp_path / "c.tsv", data) == [['two"'], ['"one']]


@pytest.mark.parametrize("shape", [(-1, 12, 1, 1), (-1, 1, 12)])
def test_pooled_features_may_keep_their_axes(tmp_path, shape):
    np.save(tmp_path / "x.npy", TEST.x.reshape(shape))
    np.testing.assert_array_equal(load_samples(tmp_path / "x.npy").features, TEST.x)
    for kind in ("gcm-cf", "open-set"):
        found = fit(kind, TRAIN.x.reshape(shape)).predict(TEST.x.reshape(shape))
        assert found.tolist() == fit(kind).predict(TEST.x).tolist()


def test_images_may_have_their_channels_last():
    first, labels = np.random.default_rng(0).random((40, 3, 8, 6)), np.arange(40) % 2
    last = first.transpose(0, 2, 3, 1)
    one, other = (untrained("open-set").fit(own, labels) for own in (first, last))
    assert other.unknown_score(last).tolist() == one.unknown_score(first).tolist()
    expected = one.counterfactuals(first[:2]).transpose(0, 1, 3, 4, 2)
    np.testing.assert_array_equal(other.counterfactuals(last[:2]), expected)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.pgm", "i4", 65535), ("a.tif", "i4", 65535), ("a.tif", ">u2", 65535), ("a.tif", "f4", 1)],
)
def test_dim_deep_image_stays_dim(tmp_path, name, dtype, white):
    Image.fromarray(np.full((8, 8), white / 5, dtype)).save(tmp_path / name)
    assert np.unique(open_photo(tmp_path / name)).tolist() == [51]


def test_float_image_of_an_unknown_scale_is_refused(tmp_path):
    Image.fromarray(np.full((8, 8), 200, "f4")).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match="leave the range 0 to 1"):
        open_photo(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.HEIC", "a.avif"])
def test_phones_photos_are_read_upright(tmp_path, name):
    import pillow_heif

    pillow_heif.register_heif_opener()
    upright, exif = np.tile(np.linspace(0, 255, 96).astype("u1")[:, None], (64, 1, 3)), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / name, exif=exif.tobytes(), quality=95)
    np.testing.assert_allclose(np.asarray(open_photo(tmp_path / name), float), upright, atol=8)


def test_parser_that_crashes_on_a_mat_file_leaves_the_interpreter_running(tmp_path, monkeypatch):
    scipy.io.savemat(tmp_path / "x.mat", {"features": np.eye(3), "image_ids": [1, 2, 3]})
    assert load_samples(tmp_path / "x.mat").features.shape == (3, 3)
    monkeypatch.setattr(scipy.io, "loadmat", lambda *_, **__: os.kill(os.getpid(), signal.SIGSEGV))
    with pytest.raises(ValueError, match=r"x\.mat: damaged .* crashed the parser"):
        load_samples(tmp_path / "x.mat")


@pytest.mark.slow
def test_any_damaged_byte_of_a_mat_files_tags_gives_its_array_or_a_message(tmp_path):
    scipy.io.savemat(path := tmp_path / "x.mat", {"features": np.eye(3)})
    whole, outcomes = path.read_bytes(), []
    for place in range(128, 192):
        path.write_bytes(whole[:place] + b"\xd3" + whole[place + 1 :])
        try:
            outcomes.append(load_samples(path).features.shape)
        except ValueError as error:
            outcomes.append(str(error).partition(":")[0])
    assert set(outcomes) == {(3, 3), str(path)}


def column(*cells, name="v"):
    classes = pd.Index(SCALED, name="animal")
    return {"a.csv": pd.DataFrame({name: cells, "kg": [3, 1, 2]}, classes).to_csv()}


def encoding_of(data):
    return Encoding.from_json(json.loads(data.provenance)["encoding"])


@pytest.mark.parametrize(
    ("yes", "no"),
    [("✓", "x"), ("✓", "\u00d7"), ("✔\ufe0f", ""), ("✅", "❌"), ("Y", ""), ("x", "-")],
)
def test_a_cross_beside_ticks_is_no_tick_now_or_later(load, tmp_path, yes, no):
    data = load(column(yes, no, yes, name="target"))
    assert data.attributes[:, 0].tolist() == [1, 0, 1]
    (path := tmp_path / "new.csv").write_text(f"target,kg,animal\n{no},2,okapi\n", "utf-8")
    table = AttributeFile(path).table(wanted=["target", "kg"])
    assert (table.classes, encoding_of(data).encode(table).tolist()) == (["okapi"], [[0, 0.5]])


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["1;2", "2;3", "1;3"], ["v: 1", "v: 2", "v: 3"]),
        ([["black", "white"], ["white"], ["black"]], ["v: black", "v: white"]),
        (["5 Months", "3 months", "4 MONTHS"], ["v"]),
    ],
)
def test_columns_are_read_as_they_are_meant(load, cells, names):
    assert [*load(column(*cells)).attribute_names] == [*names, "kg"]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["", "", ""], "has no value"),
        (["5 mM", "3 mm", "4 mM"], "in mM like the others"),
        ([[0.5, 1], [0.25, 1], [1, 2]], "lists of numbers"),
    ],
)
def test_columns_that_would_be_misread_are_refused(load, cells, cause):
    with pytest.raises(ValueError, match=cause):
        load(column(*cells))


def test_keys_are_no_attributes_but_a_category_is(load):
    with pytest.warns(UserWarning, match="left out column 'class_id'"):
        assert load(column(7, 3, 9, name="class_id")).attribute_names == ("kg",)
    assert len(load(column("a b", "b, c", "c", name="category")).attribute_names) == 4


def test_decimal_mark_is_shown_by_another_column_or_remembered(load, tmp_path):
    data = load({"a.tsv": "class\tv\tw\nhorse\t1,5\t0,05\npolar bear\t2,7\t0,10\n"})
    assert data.attribute_names == ("v", "w")
    data = load({"a.csv": "class;kg\nhorse;1,000\npolar bear;3,000\n"}, decimal=",")
    (path := tmp_path / "new.csv").write_text("class;kg\nokapi;2,000\n")
    assert encoding_of(data).encode(AttributeFile(path).table()).tolist() == [[0.5]]


def test_ordinary_text_table_is_no_list_of_word_vectors(load):
    table = "horse\t0.5\t0.25\npolar bear\t0.25\t0.5\n"
    assert load({"a.txt": "Table 1\nclass\ta\tb\n" + table}).attribute_names == ("a", "b")
    with pytest.raises(ValueError, match="must name the columns"):
        load({"a.txt": "species\t400\t410\n" + table})
    vectors = "polar bear\t0.25\t0.5\n\u00a0\t0.1\t0.1\nhorse\t0.5\t0.25\n"
    assert len(load({"a.tsv": vectors}).class_names) == 3


@pytest.mark.parametrize(
    ("names", "text", "said"),
    [
        (["2", "0", "1b"], "sample,caption\n2,a\n0,b\n", [["a"], ["b"], []]),
        (["v_0139.jpg", "v_0007.jpg"], "image_id,caption\n7,a\n139,b\n", [["b"], ["a"]]),
        (["3", "1"], "image_id,file_name,caption\n1,x.jpg,a\n3,y.jpg,b\n", [["b"], ["a"]]),
        (["p", "q"], ",caption,comment\nq,a,checked\np,b,checked\n", [["b"], ["a"]]),
        (["p", "q"], "file,caption\np,\"[np.str_('a'), nan]\"\nq,{'b'}\n", [["a"], ["b"]]),
        (["im_2.jpg", "im_1.jpg"], "image_id,caption\n1,a\n2,b\n", None),
        (["1.jpg", "2.jpg"], "sample,caption\n0,a\n1,b\n", None),
    ],
)
def test_captions_reach_their_own_samples_or_are_refused(tmp_path, names, text, said):
    (path := tmp_path / "c.csv").write_text(text)
    x = np.eye(len(names))
    data = pyzsl.Dataset(features=x, labels=[0] * len(x), attributes=x, sample_names=names)
    if said:
        assert pyzsl.load_captions(path, data) == said
    else:
        with pytest.raises(ValueError, match="write the samples' whole names"):
            pyzsl.load_captions(path, data)
