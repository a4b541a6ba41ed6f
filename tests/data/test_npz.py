import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

from pyzsl.data import Dataset, load_dataset
from tests.data.helpers import (
    CLASS_NAMES,
    FIELDS,
    LABELS,
    REQUIRED,
    TEST,
    TRAIN,
    assert_example,
    refused,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.npz"


def test_version_1_file_opens_whole():
    assert_example(load_dataset(Path(__file__).parents[1] / "fixtures" / "dataset-v1.npz"))


def test_saved_dataset_loads_from_its_file_or_folder(path):
    Dataset(**FIELDS).save(path)
    assert_example(load_dataset(str(path)))
    assert_example(load_dataset(path.parent))
    with np.load(path) as stored:
        assert stored["format_version"] == 1


def test_three_arrays_are_enough(path):
    np.savez(path, **REQUIRED)
    load_dataset(path).save(path)
    data = load_dataset(path)
    assert_example(data, train=range(7), test=[], class_names=None, sample_names=None)


@pytest.mark.parametrize(
    "arrays",
    [
        FIELDS | {"train": np.isin(range(7), TRAIN), "test": np.isin(range(7), TEST)},
        FIELDS | {"labels": np.array(CLASS_NAMES)[LABELS]},
        FIELDS | {"labels": LABELS[:, None].astype(">f4")},
        FIELDS | {"class_names": [name.encode() for name in CLASS_NAMES]},
        {name.title(): value for name, value in FIELDS.items()},
    ],
    ids=["masks", "named labels", "column", "bytes", "letter case"],
)
def test_hand_made_files_give_the_same_dataset(path, arrays):
    np.savez_compressed(path, **arrays)
    assert_example(load_dataset(path))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"X": 1, "y": 2}, "has no 'features'; it holds X, y"),
        (REQUIRED | {"tests": TEST}, "'tests' but no 'test'"),
        (REQUIRED | {"held_out": TEST}, "unknown key 'held_out'"),
        (REQUIRED | {"labels": np.array(CLASS_NAMES)[LABELS]}, "class_names must name"),
        (REQUIRED | {"class_names": np.array(CLASS_NAMES, object)}, "class_names holds pickled"),
        (FIELDS | {"test": TRAIN}, "leak"),
        ({"format_version": 2, "shards": 1}, "format_version 2 is newer.*upgrade"),
        (REQUIRED | {"format_version": "one"}, "format_version must be"),
    ],
)
def test_mistake_in_the_arrays_is_named(path, arrays, cause):
    np.savez(path, **arrays)
    with refused("data.npz", cause):
        load_dataset(path)


def test_damaged_file_is_refused(path):
    np.savez(path, **FIELDS)
    whole = path.read_bytes()
    flipped = whole.replace(np.float64(3.25).tobytes(), np.float64(3.5).tobytes())
    for content in [whole[:1], whole[:500], whole[:-1], flipped, pickle.dumps(FIELDS)]:
        path.write_bytes(content)
        with refused("data.npz", "truncated, damaged or not a NumPy"):
            load_dataset(path)


@pytest.mark.parametrize(("side", "cause"), [(2**20, "over the limit"), (2**16, "too short")])
def test_huge_declared_shape_is_refused(path, side, cause):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": (side, side)}
    np.lib.format.write_array_header_1_0(header, fields)
    np.savez(path, **REQUIRED)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("test.npy", header.getvalue())
    with refused("data.npz", cause):
        load_dataset(path)


def test_path_must_lead_to_one_dataset(tmp_path):
    with refused("absent", "no such file"):
        load_dataset(tmp_path / "absent")
    with refused(tmp_path.name, "no .mat or .npz"):
        load_dataset(tmp_path)
    for name in ["a.npz", "b.npz", "c.csv"]:
        (tmp_path / name).touch()
    with refused(tmp_path.name, r"\(a.npz, b.npz\)"):
        load_dataset(tmp_path)
    with refused("c.csv", "needs a table of the classes"):
        load_dataset(tmp_path / "c.csv")


def test_save_refuses_a_name_that_would_not_load(tmp_path):
    with refused("data.mat", "must end in .npz"):
        Dataset(**FIELDS).save(tmp_path / "data.mat")
