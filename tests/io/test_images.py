import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from networks import create_photo
from PIL import Image

import dissonance as dn
from dissonance.io.files import replace_outputs
from dissonance.io.images import read_image_size
from dissonance.io.maps import read_mask
from dissonance.io.photos import find_labelled_images

RGB = create_photo(size=(24, 40))
GREY = RGB[..., :1].repeat(3, axis=2)


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "save", "expected", "tolerance"),
    [
        ("grey.PNG", Image.fromarray(GREY[..., 0]).save, GREY, 0),
        ("deep.png", Image.fromarray(GREY[..., 0].astype(np.uint16) * 257).save, GREY, 0),
        ("wide.tif", Image.fromarray(GREY[..., 0].astype(np.int32)).save, GREY, 0),
        (
            "clear16.png",
            lambda path: Image.new("I;16", (40, 24)).save(path, transparency=0),
            0 * RGB + 255,
            0,
        ),
        ("float.tif", Image.fromarray(GREY[..., 0] / np.float32(255)).save, GREY, 0),
        ("palette.gif", Image.fromarray(RGB).quantize(256).save, RGB, 8),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK").save, RGB, 0),
        ("cmyk.JPG", lambda path: Image.fromarray(RGB).convert("CMYK").save(path, quality=98), RGB, 3),
        ("photo.webp", lambda path: Image.fromarray(RGB).save(path, lossless=True), RGB, 0),
        ("rotated.png", save_rotated, RGB, 0),
        ("clear.png", Image.fromarray(np.dstack([RGB, 0 * RGB[..., 0]])).save, 0 * RGB + 255, 0),
        ("clear.gif", lambda path: Image.new("P", (40, 24)).save(path, transparency=0), 0 * RGB + 255, 0),
    ],
)
def test_every_image_mode_is_read_as_upright_rgb(tmp_path, name, save, expected, tolerance):
    save(tmp_path / name)
    image = dn.read_image(tmp_path / name)
    assert image.dtype == np.uint8
    assert np.abs(image.astype(int) - expected).mean() <= tolerance


@pytest.mark.parametrize("name", ["cut.jpg", "cut.png", "cut.webp"])
def test_truncated_image_is_named(tmp_path, name):
    Image.fromarray(create_photo(size=(200, 200))).save(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-600])
    with pytest.raises(dn.DissonanceError, match=f"{name}.*damaged"):
        dn.read_image(tmp_path / name)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_huge_image_is_rejected_from_its_header(tmp_path, side):
    (tmp_path / "huge.ppm").write_bytes(f"P6 {side} {side} 255\n".encode())
    with pytest.raises(dn.DissonanceError, match=r"huge\.ppm is over the limit"):
        dn.read_image(tmp_path / "huge.ppm")


def test_a_report_among_the_photos_is_not_a_class(tmp_path):
    replace_outputs(tmp_path / "grid", "report", [("index.html", ""), ("figures/map.png", b"")])
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures" / "venus.png").touch()
    assert [(photo.id, photo.label) for photo in find_labelled_images(tmp_path)] == [("venus", "figures")]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_in_an_old_encoding_gives_an_id_that_can_be_stored(tmp_path):
    (path := tmp_path / os.fsdecode(b"caf\xe9.png")).touch()
    assert [(photo.id, photo.path) for photo in find_labelled_images(tmp_path)] == [("caf\ufffd", path)]


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jpg"])
def test_exif_rotation_is_applied_once(tmp_path, name):
    mask = np.pad(np.full((8, 16), 255, np.uint8), [(0, 16), (0, 24)])
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(mask)).save(tmp_path / name, exif=exif)
    assert read_image_size(tmp_path / name) == dn.read_image(tmp_path / name).shape[:2] == mask.shape
    assert np.array_equal(read_mask(tmp_path / name), mask > 0)


def test_reading_in_threads_leaves_warnings_on(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "photo.png")
    before = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(dn.read_image, [tmp_path / "photo.png"] * 500))
    assert warnings.filters == before
