"""Photos as a model's input, and a model that leaves this machine."""

import io
import shutil
from copy import copy

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import pyzsl
from pyzsl._io import photo_reader
from tests.photos import UNSEEN, save_backbone, save_photos

pytestmark = pytest.mark.slow
QUICK = {"epochs": 1, "settings": {"recipe": "gentle"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    save_photos(folder / "photos"), save_backbone(folder / "backbone")
    return folder


def extract(folder, images="photos", **options):
    options = {"backbone": folder / "backbone"} | options
    return pyzsl.extract(folder / images, folder / "photos" / "attributes.csv", **options)


@pytest.fixture(scope="module")
def data(folder):
    return extract(folder)


@pytest.fixture(scope="module")
def model(data):
    return pyzsl.GCMCF(**QUICK).fit(data)


@pytest.fixture(scope="module")
def paths(folder):
    return pyzsl.list_photos(folder / "photos" / "test")


def test_every_form_of_photos_gives_the_answers_of_their_features(model, data, folder, paths):
    assert [*map(str, paths)] == [data.sample_names[row] for row in data.test]
    expected = model.predict_proba(data.test_features)
    images = [Image.open(path).convert("RGB") for path in paths]
    files = [io.BytesIO(path.read_bytes()) for path in paths]
    column = pd.Series([*map(str, paths)], range(100, 100 + len(paths)))
    for given in folder / "photos" / "test", paths, iter(paths), images, files, column:
        np.testing.assert_allclose(model.predict_proba(given), expected, atol=1e-3)
    for one in paths[5], str(paths[5]), images[5], paths[5].read_bytes():
        assert model.predict(one).tolist() == [paths[5].parent.name]
    assert model.predict([]).shape == (0,)


def test_every_call_takes_photos(model, data, paths):
    x, some = data.test_features[:6], paths[:6]
    names = [path.parent.name for path in some]
    calls = [
        lambda own: model.predict_top(own, 2),
        lambda own: model.predict_unseen(own),
        lambda own: model.gate(own).seen_classes,
        lambda own: model.unknown_score(own).round(1),
        lambda own: model.counterfactuals(own, UNSEEN).shape,
        lambda own: [one.attributes for one in model.contrast(own)],
        lambda own: model.agreement(own, shortlist=3),
        lambda own: [*copy(model).tune(own).tuning_],
        lambda own: model.score(own, names),
    ]
    for call in calls:
        np.testing.assert_equal(call(some), call(x))


def test_a_broken_photo_spoils_only_its_own_answer(model, paths, tmp_path):
    (broken := tmp_path / "broken.jpg").write_text("no photo")
    with pytest.warns(UserWarning, match=r"broken\.jpg"):
        assert model.predict([broken, paths[0]]).tolist() == [None, paths[0].parent.name]
    for call in model.predict, lambda one: copy(model).add_samples([one, paths[0]], UNSEEN[0]):
        with pytest.raises(ValueError, match=r"broken\.jpg: is damaged"):
            call(broken)
    with pytest.raises(FileNotFoundError, match="absent"):
        model.predict(tmp_path / "absent.jpg")
    with pytest.warns(UserWarning, match="no such file"):
        assert model.predict([paths[0], tmp_path / "absent.jpg"])[1] is None
    for empty in "", None:
        with pytest.raises(ValueError, match="number 0 is"):
            model.predict([empty, paths[0]])
    with pytest.raises(ValueError, match="fromarray"):
        model.predict(np.zeros((8, 8, 3), np.uint8))


def test_a_dataset_of_another_backbone_is_refused(model, folder, tmp_path):
    save_backbone(tmp_path, seed=1)
    other = extract(folder, backbone=tmp_path)
    for call in pyzsl.GCMCF.add_samples, pyzsl.GCMCF.calibrate, pyzsl.evaluate:
        with pytest.raises(ValueError, match="gave other features"):
            call(copy(model), other)


def test_the_callers_modes_and_random_numbers_are_left_alone(model, data, folder, paths, tmp_path):
    model.save(tmp_path)
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        found, again = pyzsl.load(tmp_path).predict_proba(paths), extract(folder)
    np.testing.assert_array_equal(found, model.predict_proba(paths))
    np.testing.assert_array_equal(again.features, data.features)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_model_of_the_command_line_knows_its_backbone_and_names(
    run, model, data, paths, tmp_path
):
    data.save(tmp_path / "data.npz")
    run(
        "train", tmp_path / "data.npz", "--epochs=1", "--set=recipe=gentle", "--out", tmp_path / "m"
    )
    other = pyzsl.load(tmp_path / "m")
    assert (other.backbone_, [*other.class_names_]) == (model.backbone_, [*data.class_names])
    np.testing.assert_array_equal(other.names_of(other.predict(paths)), model.predict(paths))


def test_other_kinds_of_model_take_photos(data, folder, paths):
    known = pyzsl.OpenSetRecognizer(epochs=1, false_rejection=0.2)
    known.fit(data.train_features, data.train_labels, dataset=data)
    np.testing.assert_array_equal(known.predict(paths), known.predict(data.test_features))
    pixels = extract(folder, backbone=None, pixels=8)
    settings = {"calibrated": False, "feature_width": 4}
    learned = pyzsl.GCMCF(epochs=1, settings=settings).fit(pixels)
    np.testing.assert_array_equal(learned.predict(paths), learned.predict(pixels.test_features))
    assert learned.counterfactuals(paths[:2], UNSEEN).shape == (2, 2, 3, 8, 8)
    assert learned.add_samples(paths[0], UNSEEN[0]).seen_.sum() == data.seen.sum() + 1


def test_features_and_photos_are_not_mixed_up(data, paths):
    with pytest.raises(ValueError, match=r"pyzsl\.extract"):
        pyzsl.GCMCF().fit(paths, data.test_labels, data.attributes)
    plain = pyzsl.GCMCF(**QUICK).fit(data.train_features, data.train_labels, data.attributes)
    with pytest.raises(ValueError, match="no backbone"):
        plain.predict(paths[0])


def test_photos_that_were_added_or_calibrated_on_are_known_again(
    model, data, folder, paths, tmp_path
):
    shutil.copytree(folder / "photos" / "test" / UNSEEN[0], tmp_path / UNSEEN[0].upper())
    taught = copy(model).add_samples(tmp_path)
    others = [path for path in paths[::3] if path.parent.name != UNSEEN[0]]
    taught.calibrate(others, [path.parent.name for path in others])
    for test in data, folder / "photos":
        with pytest.warns(UserWarning, match="left out"):
            assert pyzsl.evaluate(taught, test, baselines=False)["left_out"] == 3 + len(others)


def test_the_cache_survives_copying_and_renaming(folder, data, tmp_path, monkeypatch):
    extract(folder, cache=tmp_path / "cache")
    shutil.copytree(folder / "photos", tmp_path / "copy", copy_function=shutil.copyfile)
    for path in pyzsl.list_photos(tmp_path / "copy"):
        path.rename(path.with_stem(f"renamed {path.stem}"))
    shutil.copyfile(*pyzsl.list_photos(tmp_path / "copy" / "train")[1::-1])
    monkeypatch.setattr(photo_reader, "open_photo", None)
    again = extract(folder, tmp_path / "copy", cache=tmp_path / "cache")
    np.testing.assert_array_equal(again.features, data.features[[1, *range(1, len(data.labels))]])


def test_an_export_outlives_its_backbone_a_move_and_an_update(run, folder, paths, tmp_path):
    own = extract(folder, backbone=shutil.copytree(folder / "backbone", tmp_path / "backbone"))
    (model := pyzsl.GCMCF(**QUICK).fit(own)).save(tmp_path / "m")
    expected = model.predict_proba(paths)
    assert run("export", tmp_path / "m", "--out", tmp_path / "shipped")[0] == 0
    shutil.rmtree(tmp_path / "backbone")
    moved = (tmp_path / "shipped").rename(tmp_path / "moved")
    np.testing.assert_array_equal(pyzsl.load(moved).predict_proba(paths), expected)
    borrowed = shutil.copytree(folder / "backbone", tmp_path / "borrowed")
    assert run("update", moved, "--remove", UNSEEN[0], "--backbone", borrowed)[0] == 0
    shutil.rmtree(borrowed)
    assert run("update", moved, "--margin=0", "--out", tmp_path / "newer")[0] == 0
    shutil.rmtree(moved)
    assert UNSEEN[0] not in pyzsl.load(tmp_path / "newer").predict(paths)
    with pytest.raises(ValueError, match="backbone"):
        pyzsl.load(tmp_path / "m").predict(paths)
    found = pyzsl.load(tmp_path / "m", backbone=folder / "backbone").predict_proba(paths)
    np.testing.assert_array_equal(found, expected)


def test_a_model_keeps_to_its_revision_when_the_hub_moves_on(folder, paths, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--own--net"
    (repository / "refs").mkdir(parents=True)

    def publish(seed):
        save_backbone(repository / "snapshots" / (str(seed) * 40), seed)
        (repository / "refs" / "main").write_text(str(seed) * 40)

    publish(1)
    (model := pyzsl.GCMCF(**QUICK).fit(data := extract(folder, backbone="own/net"))).save(
        tmp_path / "m"
    )
    publish(2)
    assert model.backbone_ == {"name": "own/net", "revision": "1" * 40}
    found = pyzsl.load(tmp_path / "m").predict_proba(paths)
    np.testing.assert_allclose(found, model.predict_proba(data.test_features), atol=1e-3)
    assert not np.allclose(extract(folder, backbone="own/net").features, data.features)
