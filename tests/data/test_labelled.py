import gzip
import struct

import numpy as np
import pytest

from pyzsl._io.samples import load_samples
from tests.data.helpers import read_labelled

IMAGES, LABELS = (
    np.arange(10 * 4 * 5, dtype=np.uint8).reshape(10, 4, 5),
    np.arange(10, dtype=np.uint8),
)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, stem, images=IMAGES, labels=LABELS, name="{}-{}-idx{}-ubyte"):
    for kind, array in [("images", images), ("labels", labels)]:
        content = gzip.compress(idx(array)) if name.endswith(".gz") else idx(array)
        (folder / name.format(stem, kind, array.ndim)).write_bytes(content)


@pytest.mark.parametrize("name", ["{}-{}-idx{}-ubyte", "{}-{}.IDX{}-ubyte", "{}-{}-idx{}-ubyte.gz"])
def test_idx_files_give_their_own_split(tmp_path, name):
    write_idx(tmp_path, "train", name=name)
    write_idx(tmp_path, "t10k", IMAGES[:3] + 1, LABELS[:3], name)
    (samples, _, labels, *_), (train, test) = (data := read_labelled(tmp_path)), data.sides
    np.testing.assert_array_equal(samples[train], IMAGES[:, None])
    np.testing.assert_array_equal(samples[test], IMAGES[:3, None] + 1)
    assert labels[test].tolist() == [0, 1, 2]


def test_one_file_with_its_gzipped_twin_is_split_four_to_one_and_always_alike(tmp_path):
    write_idx(tmp_path, "t10k")
    write_idx(tmp_path, "t10k", name="{}-{}-idx{}-ubyte.gz")
    data = read_labelled(tmp_path)
    assert (len(data.sides[0]), data.sides[1].tolist()) == (8, [2, 8])
    assert len(load_samples(tmp_path / "t10k-images-idx3-ubyte.gz", images=True)[0]) == 10


@pytest.mark.parametrize(
    ("names", "before"), [(["data_batch_1", "test_batch"], b""), (["train", "test"], b"\x13")]
)
def test_cifar_records_are_a_label_and_three_planes(tmp_path, names, before):
    images = np.random.default_rng(0).integers(256, size=(5, 3, 32, 32), dtype=np.uint8)
    for name, rows in zip(names, ([0, 1, 2], [3, 4]), strict=True):
        records = (before + bytes([row + 1]) + images[row].tobytes() for row in rows)
        (tmp_path / f"{name}.bin").write_bytes(b"".join(records))
    (samples, _, labels, *_), (train, test) = (data := read_labelled(tmp_path)), data.sides
    np.testing.assert_array_equal(samples[[*train, *test]], images)
    assert labels[test].tolist() == [4, 5]


def test_datasets_in_one_folder_are_never_merged(tmp_path):
    for stem, count in [("digits-train", 6), ("digits-test", 2), ("letters-train", 9)]:
        write_idx(tmp_path, stem, IMAGES[:count], LABELS[:count])
    with pytest.raises(ValueError, match="holds several datasets"):
        read_labelled(tmp_path)
    data = read_labelled(tmp_path / "digits-test-images-idx3-ubyte")
    assert (len(data.sides[0]), len(data.sides[1])) == (6, 2)


def test_an_npz_needs_no_attributes_and_may_hold_images(tmp_path):
    np.savez(
        tmp_path / "a.npz", Features=IMAGES, labels=LABELS % 2, class_names=["x", "y"], test=[1]
    )
    data = read_labelled(tmp_path)
    assert (data.features.shape, data.labels[data.test].tolist()) == ((10, 1, 4, 5), ["y"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a-images-idx3-ubyte", idx(IMAGES)[:-1], "truncated"),
        ("a-images-idx3-ubyte", idx(IMAGES)[:6], "truncated"),
        ("a-images-idx3-ubyte", b"GIF89a", "does not start as an IDX file"),
        ("a-images-idx3-ubyte", struct.pack(">HBB3I", 0, 8, 3, *[10**6] * 3), "over the limit"),
        ("a-labels-idx1-ubyte", idx(LABELS[1:]), "has 10 images"),
        ("b-images-idx3-ubyte", idx(IMAGES), "has no labels"),
        ("test_batch.bin", bytes(5000), "ends within a record"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    write_idx(tmp_path, "a")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read_labelled(tmp_path / name.replace("labels-idx1", "images-idx3"))
