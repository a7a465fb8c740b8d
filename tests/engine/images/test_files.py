"""Photos as cameras, phones and scanners save them."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.support.vision import file_of, picture
from thinkgate.engine.images.files import check_pixels, decode, read_size

RED = Image.new("RGB", (16, 8), (200, 30, 30))


def colour(data):
    image = decode(data)
    assert (image.mode, image.size) == ("RGB", read_size(data))
    check_pixels(data)
    return pytest.approx(image.getpixel((0, 0)), abs=4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_turned_upright(kind, tmp_path):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        picture(12, 7).save(tmp_path / "photo", kind, exif=exif)
        with Image.open(tmp_path / "photo") as stored:
            upright, data = ImageOps.exif_transpose(stored), (tmp_path / "photo").read_bytes()
        assert read_size(data) == upright.size
        assert np.array_equal(decode(data), upright)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_every_kind_of_file_keeps_its_colour():
    blue = Image.new("RGB", RED.size, "blue")
    for data in (
        file_of(RED.convert("CMYK"), "JPEG"),
        file_of(RED, "JPEG", progressive=True),
        file_of(RED, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        file_of(RED, "MPO", save_all=True, append_images=[blue]),
        file_of(RED, "WEBP"),
        file_of(RED, "BMP"),
        *(file_of(RED, kind, save_all=True, append_images=[blue]) for kind in ("GIF", "WEBP", "PNG")),
    ):
        assert colour(data) == (200, 30, 30)
    assert colour(file_of(Image.new("I;16", (4, 4), 100 * 257))) == (100, 100, 100)
    assert colour(file_of(Image.new("1", (4, 4), 1))) == (255, 255, 255)


def test_what_is_transparent_is_white():
    for data in (
        file_of(Image.new("RGBA", (4, 4), (0, 0, 0, 0))),
        file_of(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "WEBP"),
        file_of(Image.new("LA", (4, 4), (0, 0))),
        file_of(Image.new("P", (4, 4), 0), "GIF", transparency=0),
        file_of(RED, transparency=(200, 30, 30)),
    ):
        assert colour(data) == (255, 255, 255)
    assert colour(file_of(Image.new("RGBA", (4, 4), (0, 0, 0, 128)))) == (127, 127, 127)
