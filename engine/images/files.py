"""Reads an image file as a viewer shows it: upright, in RGB, and on white where it is transparent."""

from __future__ import annotations

from io import BytesIO

from PIL import ExifTags, Image

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")

_Turn = Image.Transpose
_TURNS = {
    2: _Turn.FLIP_LEFT_RIGHT,
    3: _Turn.ROTATE_180,
    4: _Turn.FLIP_TOP_BOTTOM,
    5: _Turn.TRANSPOSE,
    6: _Turn.ROTATE_270,
    7: _Turn.TRANSVERSE,
    8: _Turn.ROTATE_90,
}
_SIDEWAYS = (_Turn.TRANSPOSE, _Turn.ROTATE_270, _Turn.TRANSVERSE, _Turn.ROTATE_90)


def read_size(data: bytes) -> tuple[int, int]:
    """Returns the width and height that `decode` would give, from the header alone."""
    image, turn = _open(data)
    return (image.height, image.width) if turn in _SIDEWAYS else image.size


def check_pixels(data: bytes) -> None:
    """Raises whatever `decode` would. A JPEG is read at an eighth of its size, which is much faster."""
    image, _ = _open(data)
    image.draft(None, (1, 1))
    image.load()


def decode(data: bytes) -> Image.Image:
    """An animation gives its first frame."""
    image, turn = _open(data)
    if image.mode.startswith("I"):  # Converting would turn all but the darkest of 16-bit greys white.
        image = image.point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _open(data: bytes) -> tuple[Image.Image, Image.Transpose | None]:
    image = Image.open(BytesIO(data), formats=FORMATS)
    try:
        # A PNG's own `getexif`, which `ImageOps.exif_transpose` calls, decodes the pixels first.
        return image, _TURNS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:
        return image, None  # Viewers show a photo whose EXIF block is damaged.
