import dataclasses
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from pyzsl.data import Dataset
from tests.data.helpers import (
    CLASS_NAMES,
    FEATURES,
    FIELDS,
    LABELS,
    REQUIRED,
    TEST,
    TRAIN,
    assert_example,
)


def test_fields_are_converted():
    data = Dataset(**FIELDS | {"features": np.asfortranarray(FEATURES), "labels": LABELS * 1.0})
    assert_example(data)
    assert data.features.flags.c_contiguous
    assert data.features.dtype == data.attributes.dtype == np.float32
    assert data.labels.dtype == data.train.dtype == data.test.dtype == np.int64
    assert data.class_names == CLASS_NAMES


def test_pandas_objects_are_converted():
    changes = {
        "features": pd.DataFrame(FEATURES),
        "labels": pd.Series(CLASS_NAMES)[LABELS],
        "class_names": pd.Index(CLASS_NAMES),
    }
    assert_example(Dataset(**FIELDS | changes))


def test_properties_follow_the_split():
    data = Dataset(**FIELDS)
    assert data.train_features.tolist() == [[0, 0.25], [1, 1.25], [3, 3.25]]
    assert data.test_features[:, 0].tolist() == [0.5, 1.5, 2, 2.5]
    assert data.train_labels.tolist() == [0, 1, 0]
    assert data.test_labels.tolist() == [0, 1, 2, 2]
    assert data.seen.tolist() == [True, True, False]
    assert "2 seen and 1 unseen" in repr(data)


def test_train_defaults_to_the_rows_not_in_test():
    assert Dataset(**REQUIRED, test=TEST).train.tolist() == TRAIN
    assert Dataset(**REQUIRED).train.tolist() == list(range(7))
    assert Dataset(**REQUIRED).test_features.shape == (0, 2)


def test_changes_go_through_validation():
    data = Dataset(**FIELDS)
    with pytest.raises(dataclasses.FrozenInstanceError):
        data.test = TRAIN
    with pytest.raises(ValueError, match="leak"):
        dataclasses.replace(data, test=TRAIN)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("features", np.zeros(7), r"matrix, got shape \(7,\)"),
        ("features", np.zeros((7, 0)), "non-empty"),
        ("features", [[1, 2], [3]], "rectangular"),
        ("features", FEATURES * 1j, "real numbers, got dtype complex"),
        ("features", np.where(FEATURES == 1.25, np.nan, 0), "nan at row 2, column 1"),
        ("attributes", np.full((3, 4), 1e300), r"finite in float32, got 1e\+300"),
        ("labels", LABELS[1:], "7 rows of features, got 6"),
        ("labels", LABELS + 1, "from 0 to 2 .* got 3"),
        ("labels", LABELS - 1, "got -1"),
        ("labels", LABELS + 0.5, "got 0.5"),
        ("labels", np.eye(3)[LABELS], r"vector, got shape \(7, 3\)"),
        ("labels", ["cat"] * 6 + ["Cat"], "among class_names, got 'Cat'"),
        ("train", [0, 1], "leak"),
        ("train", [], "at least one"),
        ("train", [1, 0, 1, 0, 0, 0, 1], "each sample once"),
        ("test", [7], "from 0 to 6 .* got 7"),
        ("test", [np.nan], "got nan"),
        ("test", [True, False], "7 samples, got 2"),
        ("class_names", ["a", "b", "a"], "distinct, got 'a' 2 times"),
        ("class_names", "abc", "3 rows of attributes, got 1"),
        ("class_names", [1, 2, 3], "strings"),
        ("sample_names", ["a"], "7 samples, got 1"),
    ],
)
def test_error_names_the_field_and_what_came(field, value, cause):
    with pytest.raises(ValueError, match=f"^{field} .*{cause}"):
        Dataset(**FIELDS | {field: value})


def test_import_loads_no_torch():
    code = "import sys, pyzsl._io.samples, pyzsl._io.glyphs; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
