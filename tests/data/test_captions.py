import json

import numpy as np
import pytest

from pyzsl import Dataset, load_captions, load_dataset
from pyzsl._io.captions import with_caption_split

NAMES = ["photos/wren/1.jpg", "photos/tit/1.jpg", "photos/tit/é.jpg"]
EXPECTED = [["Braun, klein."], [], ["Grün; gelb", "zwei"]]
TABLE = 'sample,caption\ntit/é.jpg,Grün; gelb\nwren/1.jpg,"Braun, klein."\né.jpg,zwei\n'


def dataset(names=NAMES):
    return Dataset(features=np.eye(3), labels=[0, 1, 1], attributes=np.eye(2), sample_names=names)


def coco(ids, **more):
    pairs = zip(ids, ["Grün; gelb", "Braun, klein.", "zwei"], strict=True)
    return json.dumps({"annotations": [{"image_id": i, "caption": c} for i, c in pairs], **more})


IMAGES = [{"id": 70, "file_name": "tit/é.jpg"}, {"id": 8, "file_name": "C:\\photos\\wren\\1.jpg"}]


@pytest.mark.parametrize(
    ("name", "text", "names"),
    [
        ("c.json", coco([3, 1, 3]), NAMES),
        ("c.JSON", "\ufeff" + coco([70, 8, 70], images=IMAGES), NAMES),
        ("c.csv", TABLE, NAMES),
        ("c.csv", "Our birds\n\n" + TABLE.replace("sample,caption", "File_Name,Caption"), NAMES),
        ("c.tsv", "Sentence\tsample\nGrün; gelb\t2\nBraun, klein.\t0\nzwei\t2", None),
        ("c.csv", 'image_id;caption1;caption 2\n3;"Grün; gelb";zwei\n1;Braun, klein.\n', NAMES),
    ],
)
def test_captions_reach_their_samples(tmp_path, name, text, names):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert load_captions(tmp_path / name, dataset(names)) == EXPECTED


def test_name_that_fits_several_samples_or_none_is_reported(tmp_path):
    (tmp_path / "Captions.csv").write_text(
        TABLE + "1.jpg,which\nowl/é.jpg,other\n", encoding="utf-8"
    )
    with pytest.warns(UserWarning, match=r"no single sample is named '1\.jpg', 'owl/é\.jpg'"):
        assert load_captions(tmp_path, dataset()) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", coco([3, 1, 3])[:-9], "truncated, damaged or not JSON"),
        ("c.json", "[" * 10**5, "not JSON"),
        ("c.json", "{}", "needs COCO's list 'annotations'"),
        (
            "c.json",
            coco([0, 1, 2]),
            "image_id must be a sample's name or its number from 1 to 3, got '0'",
        ),
        ("c.json", '[{"image_id": 1, "caption": null}]', "caption of image 1 must be text"),
        ("c.csv", "a,b\n1,2", "needs the columns 'sample' and 'caption'"),
        ("c.csv", "sample,caption\nowl.jpg,an owl", "no caption for any sample .* 'owl.jpg'"),
    ],
)
def test_mistakes_are_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        load_captions(tmp_path / name, dataset())


def test_cub_has_ten_captions_a_bird_and_the_split_of_the_paper(real_data):
    folder, data = real_data / "CUB" / "captions", load_dataset(real_data / "CUB")
    assert {len(own) for own in load_captions(folder, data)} == {10}
    split = with_caption_split(folder, data)
    assert (len(split.train), len(split.test), split.seen.all()) == (4000, 5794, True)
    assert data.attribute_names[1] == "has_bill_shape::dagger"
