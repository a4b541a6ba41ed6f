"""A dataset small enough to check by eye: 7 samples, 2 features, 3 classes, 4 attributes."""

from contextlib import contextmanager

import numpy as np
import pytest
import scipy.io

from pyzsl._io.samples import load_samples

FEATURES = np.arange(14).reshape(7, 2) / 4
LABELS = np.array([0, 0, 1, 1, 2, 2, 0])
ATTRIBUTES = np.arange(12).reshape(3, 4) / 8
TRAIN, TEST = [0, 2, 6], [1, 3, 4, 5]
CLASS_NAMES = ("cat", "zebra", "émeu")
SAMPLE_NAMES = tuple(f"photo {letter}.jpg" for letter in "abcdefg")
REQUIRED = {"features": FEATURES, "labels": LABELS, "attributes": ATTRIBUTES}
FIELDS = REQUIRED | {
    "train": TRAIN,
    "test": TEST,
    "class_names": CLASS_NAMES,
    "sample_names": SAMPLE_NAMES,
}

FEATURES_FILE = {
    "features": FEATURES.T,
    "labels": LABELS[:, None] + 1,
    "image_files": np.array(SAMPLE_NAMES, object)[:, None],
}
SPLITS_FILE = {
    "att": ATTRIBUTES.T,
    "allclasses_names": np.array(CLASS_NAMES, object)[:, None],
    "trainval_loc": [[1], [3], [7]],
    "test_unseen_loc": [[5], [6]],
    "test_seen_loc": [[2], [4]],
}


def write_mat(path, variables, **options):
    kept = {name: value for name, value in variables.items() if value is not None}
    scipy.io.savemat(path, kept, **options)
    return path


def write_folder(folder, **changes):
    """The example in the layout of Xian et al. A change to None leaves a variable out."""
    features = {name: changes.pop(name, value) for name, value in FEATURES_FILE.items()}
    write_mat(folder / "res101.mat", features)
    write_mat(folder / "att_splits.mat", SPLITS_FILE | changes)
    return folder


def assert_example(data, **changes):
    for name, expected in (FIELDS | changes).items():
        np.testing.assert_array_equal(getattr(data, name), expected, err_msg=name)


@contextmanager
def refused(file, cause):
    """Expect one line that names `file` and matches `cause`."""
    with pytest.raises((ValueError, OSError)) as caught:
        yield
    message = str(caught.value)
    assert "\n" not in message
    assert message.partition(": ")[0].endswith(file)
    caught.match(f": .*{cause}")


def read_labelled(path):
    found = load_samples(path, labelled=True, images=True)
    return found._replace(labels=found.labelled)
