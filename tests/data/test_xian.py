import struct

import numpy as np
import pytest
import scipy.sparse

from pyzsl.data import load_dataset
from tests.data.helpers import (
    ATTRIBUTES,
    CLASS_NAMES,
    FEATURES,
    FEATURES_FILE,
    LABELS,
    SPLITS_FILE,
    TRAIN,
    assert_example,
    refused,
    write_folder,
    write_mat,
)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"features": FEATURES},
        {"att": ATTRIBUTES},
        {"labels": LABELS + 1.0, "trainval_loc": [1.0, 3.0, 7.0]},
        {"trainval_loc": np.isin(range(7), TRAIN)},
        {"allclasses_names": list(CLASS_NAMES)},
        {"train_loc": [1, 2, 5, 99], "val_loc": [0], "original_att": np.nan},
        {"trainval_loc": None, "train_loc": [1, 2, 7], "val_loc": [3, 4]},
    ],
    ids=lambda changes: "+".join(changes),
)
def test_ways_of_storing_give_the_same_dataset(tmp_path, changes):
    assert_example(load_dataset(write_folder(tmp_path, **changes)))


@pytest.mark.parametrize("att", [ATTRIBUTES, ATTRIBUTES.T])
def test_names_are_optional(tmp_path, att):
    write_folder(tmp_path, att=att, allclasses_names=None, image_files=None)
    assert_example(load_dataset(tmp_path), class_names=None, sample_names=None)


def test_square_matrices_hold_one_column_for_each_sample_and_class(tmp_path):
    features, att = np.arange(49).reshape(7, 7), np.arange(9).reshape(3, 3)
    data = load_dataset(write_folder(tmp_path, features=features, att=att))
    assert_example(data, features=features.T, attributes=att.T)


def test_seen_test_samples_are_optional(tmp_path):
    assert_example(load_dataset(write_folder(tmp_path, test_seen_loc=None)), test=[4, 5])


def test_narrow_integers_reach_their_largest_value(tmp_path):
    write_folder(
        tmp_path,
        features=np.ones((2, 300)),
        labels=np.where(np.arange(300) == 254, 255, 1).astype(np.uint8),
        att=np.ones((4, 255)),
        test_unseen_loc=np.uint8([255]),
        image_files=None,
        allclasses_names=None,
    )
    data = load_dataset(tmp_path)
    assert data.test.tolist() == [1, 3, 254]
    assert data.test_labels.tolist() == [0, 0, 254]


def test_letter_case_and_hidden_files_do_not_matter(tmp_path):
    for name, variables in [("RES.MAT", FEATURES_FILE), ("Att_Splits.Mat", SPLITS_FILE)]:
        upper = {key.upper(): value for key, value in variables.items()}
        write_mat(tmp_path / name, upper, do_compression=True)
    (tmp_path / "._RES.MAT").write_bytes(b"\0\5\x16\7")
    assert_example(load_dataset(tmp_path))


def test_splits_is_a_name_in_the_folder_or_a_path(tmp_path, monkeypatch):
    folder = tmp_path / "data"
    folder.mkdir()
    write_folder(folder)
    write_mat(folder / "other.mat", SPLITS_FILE | {"att": 2 * ATTRIBUTES.T})
    outside = write_mat(tmp_path / "other.mat", SPLITS_FILE | {"att": 3 * ATTRIBUTES.T})
    monkeypatch.chdir(tmp_path)
    for splits, factor in [("other.mat", 2), ("other", 2), ("./other.mat", 3), (outside, 3)]:
        assert_example(load_dataset(folder, splits=splits), attributes=factor * ATTRIBUTES)
    with refused("absent.mat", "no such splits file.* other.mat"):
        load_dataset(folder, splits="absent.mat")


def test_several_features_files_need_a_choice(tmp_path):
    other = write_mat(tmp_path / "vit.mat", FEATURES_FILE | {"features": -FEATURES.T})
    with refused(tmp_path.name, r"\(res101.mat, vit.mat\); pass the file"):
        load_dataset(write_folder(tmp_path))
    assert_example(load_dataset(other), features=-FEATURES)


def test_folder_without_features_is_refused(tmp_path):
    with refused(tmp_path.name, "no .mat file holds 'features'"):
        load_dataset(write_folder(tmp_path, features=None))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"labels": None}, "has no 'labels'"),
        ({"labels": LABELS.astype(np.uint8)}, "labels .* from 1 .* got 0"),
        ({"features": FEATURES[1:]}, r"7 labels, got shape \(6, 2\)"),
        ({"features": np.where(FEATURES.T == 3, np.nan, 0)}, "nan at row 0, column 6"),
        ({"features": scipy.sparse.csc_matrix(FEATURES)}, "sparse"),
        ({"image_files": ["a.jpg"]}, "image_files .* 7 samples, got 1"),
        ({"image_files": np.arange(7).astype(object)}, "one string"),
    ],
)
def test_mistake_in_the_features_file_is_named(tmp_path, changes, cause):
    with refused("res101.mat", cause):
        load_dataset(write_folder(tmp_path, **changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"att": None}, "has no 'att'"),
        ({"att": np.ones((2, 2))}, "2 classes, but the labels in res101.mat run up to 3"),
        ({"att": ATTRIBUTES.T * np.nan}, "att must be finite"),
        ({"allclasses_names": ["a", "a", "b"]}, "allclasses_names must be distinct"),
        ({"trainval_loc": None}, "neither 'trainval_loc' nor 'train_loc'"),
        ({"trainval_loc": np.uint16([0, 2])}, "trainval_loc .* from 1 to 7 .* got 0"),
        ({"trainval_loc": [1, 4]}, "trainval_loc .*the first is 4.* leak"),
        ({"test_unseen_loc": [8]}, "test_unseen_loc .* got 8"),
        ({"test_seen_loc": [2, 5]}, "got 5 more than once"),
        ({"trainval_loc": [1, 5], "test_unseen_loc": [6]}, "no training samples.* class 3"),
        ({"test_seen_loc": None, "testseen_loc": [2]}, "'testseen_loc' but no 'test_seen_loc'"),
        ({"ATT": 1}, "both 'att' and 'ATT'"),
    ],
)
def test_mistake_in_the_splits_file_is_named(tmp_path, changes, cause):
    with refused("att_splits.mat", cause):
        load_dataset(write_folder(tmp_path, **changes))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>\n" * 20, "not a MATLAB"),
        (b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(512), "truncated, damaged"),
        (b"\x89HDF\r\n\x1a\n" + bytes(512), "truncated, damaged"),
    ],
    ids=["empty", "html", "v7.3", "hdf5"],
)
def test_other_kinds_of_file_are_refused(tmp_path, content, cause):
    (write_folder(tmp_path) / "res101.mat").write_bytes(content)
    with refused("res101.mat", cause):
        load_dataset(tmp_path)


def test_matlab_objects_are_refused_with_a_remedy(tmp_path):
    # A matrix element whose flags give class 17, an object, and then three empty names.
    element = struct.pack("12I", 14, 40, 6, 8, 17, 0, 1, 0, 1, 0, 1, 0)
    path = write_folder(tmp_path) / "att_splits.mat"
    path.write_bytes(path.read_bytes() + element)
    with refused("att_splits.mat", "string array.*cellstr"):
        load_dataset(tmp_path)


def test_cut_in_an_unused_variable_does_not_hide_later_ones(tmp_path):
    variables = SPLITS_FILE | {"unused": np.ones(100)}
    variables["test_seen_loc"] = variables.pop("test_seen_loc")
    path = write_mat(write_folder(tmp_path) / "att_splits.mat", variables)
    path.write_bytes(path.read_bytes()[:-400])
    with refused("att_splits.mat", "truncated"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(("side", "cause"), [(2**20, "over the limit"), (2**16, "too short")])
def test_huge_declared_shape_is_refused(tmp_path, side, cause):
    path = write_folder(tmp_path) / "res101.mat"
    content = path.read_bytes()
    path.write_bytes(content.replace(struct.pack("ii", 2, 7), struct.pack("ii", side, side), 1))
    with refused("res101.mat", cause):
        load_dataset(tmp_path)


@pytest.mark.parametrize(("splits", "width"), [(None, 312), ("sent_splits.mat", 1024)])
def test_cub_has_the_proposed_split(real_data, splits, width):
    data = load_dataset(real_data / "CUB", splits=splits)
    assert data.features.shape == (11788, 2048)
    assert data.attributes.shape == (200, width)
    assert (data.seen.sum(), len(data.train)) == (150, 7057)
    assert np.bincount(data.seen[data.test_labels]).tolist() == [2967, 1764]
    folders = [name.split("/")[0] for name in data.sample_names]
    assert folders == [data.class_names[label] for label in data.labels]
