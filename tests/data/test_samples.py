import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pyzsl._io.samples import Known, load_samples
from tests.data.helpers import (
    FEATURES,
    FEATURES_FILE,
    FIELDS,
    REQUIRED,
    SAMPLE_NAMES,
    refused,
    write_mat,
)


def assert_samples(samples, features, names):
    assert_array_equal(np.float32(samples[0]), np.float32(features), strict=True)
    assert list(map(str, samples[1])) == list(names)


def test_npy_rows_are_numbered_and_may_hold_nan(tmp_path):
    np.save(tmp_path / "x.npy", [[1, 2], [np.nan, 4]])
    assert_samples(load_samples(tmp_path / "x.npy"), [[1, 2], [np.nan, 4]], "01")


def test_vector_is_one_sample(tmp_path):
    np.save(tmp_path / "x.npy", [1, 2, 3])
    assert_samples(load_samples(tmp_path / "x.npy"), [[1, 2, 3]], "0")


@pytest.mark.parametrize(
    ("arrays", "names"),
    [(FIELDS, SAMPLE_NAMES), (REQUIRED | {"class_names": ["a", "b", "c"]}, "0123456")],
)
def test_npz_gives_all_its_samples(tmp_path, arrays, names):
    np.savez(tmp_path / "x.npz", **arrays)
    assert_samples(load_samples(tmp_path), FEATURES, names)


@pytest.mark.parametrize("changes", [{}, {"features": FEATURES, "labels": None}])
def test_mat_folder_needs_no_splits(tmp_path, changes):
    write_mat(tmp_path / "res101.mat", FEATURES_FILE | changes)
    assert_samples(load_samples(tmp_path), FEATURES, SAMPLE_NAMES)


@pytest.mark.parametrize(("stored", "width"), [(FEATURES.T, None), (FEATURES.T, 2), (FEATURES, 2)])
def test_bare_mat_holds_columns_unless_the_width_rules_it_out(tmp_path, stored, width):
    path = write_mat(tmp_path / "x.mat", {"features": stored})
    assert_samples(load_samples(path, Known((width,) if width else None)), FEATURES, "0123456")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((2, 3, 4)), r"shape \(2, 3, 4\)"),
        (np.zeros((0, 3)), "non-empty"),
        ([[1, np.inf]], "inf at row 0, column 1"),
        (["a.jpg"], "real numbers"),
        ({"features": 1}, "pickled"),
    ],
)
def test_wrong_array_is_refused(tmp_path, array, cause):
    np.save(tmp_path / "x.npy", array)
    with refused("x.npy", cause):
        load_samples(tmp_path / "x.npy")


def test_truncated_and_unknown_files_are_refused(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, FEATURES)
    path.write_bytes(path.read_bytes()[:-1])
    with refused("x.npy", "truncated"):
        load_samples(path)
    with refused("x.pt", "must be a .npy, .npz or .mat"):
        load_samples(path.rename(tmp_path / "x.pt"))


def test_npy_larger_than_memory_stays_on_disk(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2**26, 2**9))[-1] = 7  # sparse
    features, names, *_ = load_samples(tmp_path / "x.npy")
    assert (len(names), features[-1, -1]) == (2**26, 7)
    (tmp_path / "x.npy").unlink()
