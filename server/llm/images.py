"""Lets a path, a file's bytes or a Pillow image stand as a part of a message."""

from __future__ import annotations

import base64
import json
import os
import threading
from io import BytesIO
from pathlib import Path

from PIL import Image

from thinkgate.server.errors import Json

# Pillow reads a file's pixels at first use, and many conversations may share one image.
_LOADING = threading.Lock()


def dumps_with_images(body: Json) -> str:
    """A string is never opened as a path. Raises OSError for an image that cannot be read."""
    return json.dumps(body, default=_image_part)


def _image_part(value: object) -> Json:
    if isinstance(value, os.PathLike):
        data = Path(value).expanduser().read_bytes()
    elif isinstance(value, bytes):
        data = value
    elif isinstance(value, Image.Image):
        data = _as_png(value)
    else:
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return {"type": "image_url", "image_url": f"data:;base64,{base64.b64encode(data).decode()}"}


def _as_png(image: Image.Image) -> bytes:
    with _LOADING:
        exif, image = image.getexif(), image.copy()
    if image.mode not in ("1", "L", "LA", "I;16", "P", "RGB"):
        image = image.convert("RGBA")
    file = BytesIO()
    image.save(file, "PNG", compress_level=1, exif=exif)
    return file.getvalue()
