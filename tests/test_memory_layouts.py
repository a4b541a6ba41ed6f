"""How an array lies in memory changes no bit of any result."""

import warnings

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import pyzsl
from tests.explain.birds import ATTRIBUTES, NAMES
from tests.models import KINDS, TEST, TRAIN, answers, fit

X, NEW = TRAIN.x.astype(np.float32), TEST.x.astype(np.float32)


def unaligned(array):
    return np.frombuffer(bytearray(b"." + array.tobytes()), array.dtype, offset=1).reshape(
        array.shape
    )


def shifted(array):
    return np.append(array.flat[0], array)[1:].reshape(array.shape)


def matrix(array):
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        return np.matrix(array)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "negative strides": lambda a: np.flip(np.flip(a).copy()),
    "gaps": lambda a: a.repeat(2, -1)[..., ::2],
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "unaligned": unaligned,
    "shifted": shifted,
    "matrix": matrix,
    "tensor": lambda a: torch.from_numpy(np.asfortranarray(a)),
}


def saved(model, folder):
    model.save(folder)
    tensors = {name: a.tobytes() for name, a in load_file(folder / "model.safetensors").items()}
    return tensors, (folder / "config.json").read_text()


@pytest.mark.parametrize(
    "kind",
    [kind if kind == "open-set" else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS],
)
def test_training_and_answers(kind, tmp_path):
    model = fit(kind, X)
    expected = saved(model, tmp_path), answers(model, NEW), answers(model, NEW[:1])
    for name, laid in LAYOUTS.items():
        is_repeat = kind == "tf-vaegan" and name != "shifted"  # GCM-CF has the same `fit`
        other = model if is_repeat else fit(kind, laid(X), laid(TRAIN.labels), laid(ATTRIBUTES))
        found = saved(other, tmp_path), answers(model, laid(NEW)), answers(model, laid(NEW[:1]))
        assert found == expected, name
    np.save(tmp_path / "x.npy", np.asfortranarray(NEW))
    assert answers(model, np.load(tmp_path / "x.npy", mmap_mode="r")) == expected[1]
    assert answers(model, NEW[:1][::-1]) == expected[2]
    assert answers(model, np.broadcast_to(NEW[0], (5, 12))) == answers(model, NEW[[0] * 5])


@pytest.mark.slow
def test_one_new_class_and_names():
    model, expected = (
        fit("gcm-cf", labels=laid(np.array(NAMES)[TRAIN.labels]), class_names=laid(np.array(NAMES)))
        for laid in (LAYOUTS["big-endian"], np.array)
    )
    new = np.ones((1, 7), np.float32)
    assert answers(model.add_classes(new[::-1], ["new"]), NEW) == answers(
        expected.add_classes(new, ["new"]), NEW
    )


def test_images_with_their_channels_last_in_memory():
    images = np.random.default_rng(0).random((40, 3, 8, 8), np.float32)
    last = torch.from_numpy(images).contiguous(memory_format=torch.channels_last)
    one, other = (fit("open-set", x, np.arange(40) % 2) for x in (images, last))
    assert answers(one, images) == answers(other, last) == answers(other, last.numpy())


@pytest.mark.parametrize("name", ["fortran", "negative strides", "big-endian", "unaligned"])
def test_dataset(name, tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(132, 2, 2, 3), dtype=np.uint8)
    arrays = {"features": X, "labels": TRAIN.labels, "attributes": ATTRIBUTES, "pictures": pictures}
    data = pyzsl.Dataset(**{key: LAYOUTS[name](array) for key, array in arrays.items()})
    data.save(tmp_path / "data.npz")
    for own in (data, pyzsl.load_dataset(tmp_path / "data.npz")):
        for key, array in arrays.items():
            assert getattr(own, key).flags.c_contiguous
            assert getattr(own, key).tobytes() == array.tobytes()
