import numpy as np
import pytest
from PIL import Image

from pyzsl._io.photos import open_photo, photos_by_class

GREY = np.tile(np.linspace(0, 255, 24), (16, 1)).astype(np.uint8)


def assert_shows(path, expected):
    pixels = np.asarray(open_photo(path), float)
    np.testing.assert_allclose(pixels, np.dstack([expected] * 3), atol=4)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.jpg"),
        ("CMYK", "a.JPEG"),
        ("RGBA", "a.png"),
        ("LA", "a.png"),
        ("P", "a.gif"),
        ("RGB", "a.bmp"),
    ],
)
def test_any_mode_shows_the_same_picture(tmp_path, mode, name):
    Image.fromarray(GREY).convert(mode).save(tmp_path / name)
    assert_shows(tmp_path / name, GREY)


def test_deep_grey_is_not_clipped(tmp_path):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert_shows(tmp_path / "a.png", GREY)


def test_what_is_transparent_is_white(tmp_path):
    Image.fromarray(np.dstack([0 * GREY] * 3 + [GREY])).save(tmp_path / "a.png")
    assert_shows(tmp_path / "a.png", 255 - GREY)


def test_exif_rotation_is_honoured(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.jpg", exif=exif, quality=98)
    assert_shows(tmp_path / "a.jpg", GREY)


def test_thin_strip_keeps_its_middle(tmp_path):
    Image.new("L", (20_000, 2)).save(tmp_path / "a.png")
    assert open_photo(tmp_path / "a.png").size == (8, 2)


def test_photo_that_declares_too_many_pixels_is_refused(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 100000 100000 255 ")
    with pytest.raises(ValueError, match=r"a\.ppm: cannot be read .*exceeds limit"):
        open_photo(tmp_path / "a.ppm")


def test_search_is_recursive_and_passes_over_litter(tmp_path):
    wanted = ["owl/2023/b.JPG", "owl/a.png"]
    litter = ["owl/._a.png", "owl/.old/c.png", "owl/notes.txt", "__MACOSX/owl/a.png", ".git/a.png"]
    for name in [*wanted, *litter, "stray.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "owl" / "again").symlink_to(tmp_path / "owl")
    with pytest.warns(UserWarning, match=r"skipped 'stray\.png', in no class's folder"):
        assert photos_by_class(tmp_path) == {"owl": [tmp_path / name for name in wanted]}
