"""Every spelling of a missing value means what NaN means."""

import numpy as np
import pandas as pd
import pytest
from pandas._libs.parsers import STR_NA_VALUES

import pyzsl
from pyzsl._io.samples import load_samples
from pyzsl.explain._text import as_captions
from tests.data.helpers import read_labelled
from tests.explain.birds import ATTRIBUTES, NAMES
from tests.models import KINDS, TABLE, TEST, TRAIN, answers, fit, trained

SCALARS = [np.nan, np.float32("nan"), None, pd.NA, pd.NaT, np.datetime64("NaT", "s")]
WHOLE = TEST.x.round()


def with_gap(values, dtypes):
    """The values in every form that can lack the one at row 2."""
    gap = np.arange(len(values)) == 2
    for missing in SCALARS:
        own = [*values[:2], missing, *values[3:]]
        yield pd.Series(own, dtype=object)
        yield own
    for dtype in dtypes:
        yield pd.Series(values).astype(dtype).mask(gap)
    yield np.ma.array(values, mask=gap)


@pytest.fixture(scope="module")
def models():
    return {kind: trained(kind) for kind in KINDS}


def test_sample_with_a_gap_has_no_label_or_is_refused(models):
    x = np.column_stack([WHOLE[:, 0] > 0, WHOLE[:, 1:]])
    expected = np.where(np.arange(36) == 2, -1, models["gcm-cf"].predict(x))
    *columns, masked = with_gap(x[:, 0], ["Float64", "Int64", "boolean", "category"])
    masked = np.ma.column_stack([masked, x[:, 1:]])
    frames = [
        pd.concat(
            [pd.Series(c, dtype=getattr(c, "dtype", object)), pd.DataFrame(x[:, 1:])],
            axis=1,
            ignore_index=True,
        )
        for c in columns
    ]
    for given in [*frames, masked, list(masked), frames[-2].to_numpy().tolist()]:
        assert models["gcm-cf"].predict(given).tolist() == expected.tolist()
        for call in (models["open-set"].predict, models["explainer"].explain):
            with pytest.raises(
                ValueError, match="must be finite in float32, got nan at row 2, column 0"
            ):
                call(given)


def test_column_of_nothing_but_gaps_beside_one_that_is_ignored():
    frame = pd.DataFrame(TRAIN.x).add_prefix("x")
    model = fit("gcm-cf", frame)
    for missing in SCALARS:
        assert set(model.predict(frame.assign(x0=missing, note="a bird"))) == {-1}


@pytest.mark.slow
def test_nullable_types_without_gaps_are_plain_ones(models):
    for dtype in ("Float32", "Int64", "category", object):
        frame = pd.DataFrame(WHOLE).astype(dtype)
        assert answers(models["open-set"], frame) == answers(models["open-set"], WHOLE)
    names = pd.Series(NAMES, dtype="string")
    given = pd.DataFrame(TRAIN.x).convert_dtypes(), names[TRAIN.labels].astype("category")
    model = fit("gcm-cf", *given, TABLE.astype("boolean").set_axis(names))
    assert answers(model, TEST.x) == answers(
        fit("gcm-cf", TRAIN.x, np.array(NAMES)[TRAIN.labels], TABLE), TEST.x
    )


@pytest.mark.parametrize("named", [False, True])
def test_missing_label_is_refused(named):
    labels = np.array(NAMES)[TRAIN.labels] if named else TRAIN.labels
    for given in with_gap(labels, ["category", "string" if named else "Int64"]):
        for kind in ("gcm-cf", "open-set", "explainer"):
            with pytest.raises(ValueError, match="labels has no value at row 2"):
                fit(kind, labels=given, attributes=TABLE)
        with pytest.raises(ValueError, match="labels has no value at row 2"):
            pyzsl.Dataset(features=TRAIN.x, labels=given, attributes=ATTRIBUTES, class_names=NAMES)


def test_missing_class_name_is_refused(models):
    for names in with_gap(NAMES, ["string", "category"]):
        with pytest.raises(ValueError, match="names has no value at row 2"):
            fit("gcm-cf", class_names=names)
        with pytest.raises(ValueError, match="names has no value at row 2"):
            models["gcm-cf"].add_classes(ATTRIBUTES, names)
        if np.ma.isMaskedArray(names):
            continue  # pandas drops the mask
        with pytest.raises(ValueError, match="index of attributes has no value at row 2"):
            fit("gcm-cf", attributes=TABLE.set_axis(pd.Index(names)))


def test_missing_attribute_is_no_word_and_no_number():
    *words, _ = with_gap(["red", "blue"] * 6, ["string", "category"])
    for column in words:
        with pytest.raises(ValueError, match="no value for 'colour of 2'"):
            fit("gcm-cf", attributes=pd.DataFrame(ATTRIBUTES).assign(colour=column))
    *numbers, _ = with_gap(np.arange(12), ["Int64", "Float64"])
    for column in numbers:
        with pytest.raises(ValueError, match="got nan at row 2, column 7"):
            fit("gcm-cf", attributes=pd.DataFrame(ATTRIBUTES).assign(size=column))


@pytest.mark.slow
def test_string_none_in_a_frame_is_a_word():
    table = TABLE.assign(wings=["None", "long"] * 6)
    classes = fit("gcm-cf", attributes=table).state_.fitted.classes
    assert classes.attributes[:, classes.columns.index("wings: none")].tolist() == [1, 0] * 6


def test_missing_caption_is_no_caption():
    expected = [[["a"]], [["b"]], [], [["d"]]]
    for captions in with_gap([*"abcd"], ["string", "category"]):
        assert as_captions(captions, 4) == as_captions([[own] for own in captions], 4) == expected
    assert as_captions(pd.DataFrame({"one": [*"ab", None, "d"], "two": pd.NA}), 4) == expected


@pytest.mark.parametrize("spelling", sorted(STR_NA_VALUES))
def test_files_take_for_missing_what_pandas_does(spelling, tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text.replace("@", spelling))
        return tmp_path / name

    x = write("x.csv", "f,g,label\n1,2,a\n3,4,b\n5,6,a\n")
    gaps = np.isnan(load_samples(write("gap.csv", "f,g\n1,2\n3,@\n")).features)
    assert gaps.tolist() == [[False, False], [False, True]]
    with pytest.raises(ValueError, match="no value for 'colour of b'"):
        pyzsl.load_dataset(x, attributes=write("a.csv", "name,colour\na,red\nb,@\nc,blue\n"))
    with pytest.raises(ValueError, match="has no label for sample 1"):
        read_labelled(write("unlabelled.csv", "f,g,label\n1,2,a\n3,4,@\n"))
    data = pyzsl.load_dataset(x, attributes=write("a.csv", "name,horns\na,none\nb,long\n"))
    captions = pyzsl.load_captions(write("c.csv", "sample,caption\n0,A cat\n1,@\n"), data)
    assert captions == [["A cat"], [], []]


def test_class_of_the_attribute_table_may_be_called_na(tmp_path):
    (tmp_path / "features.csv").write_text("f,g,label\n1,2,EU\n3,4,NA\n")
    (tmp_path / "attributes.csv").write_text("name,size\nEU,10\nNA,25\n")
    assert pyzsl.load_dataset(tmp_path).labels.tolist() == [0, 1]
