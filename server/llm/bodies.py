"""Writes requests as JSON. A path, a file's bytes or a Pillow image may stand as a part of a message."""

from __future__ import annotations

import asyncio
import base64
import errno
import json
import mimetypes
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from io import BytesIO
from pathlib import Path

from PIL import Image

from thinkgate.server.errors import Json
from thinkgate.server.llm.reply import Error

_MAX_OPEN_BYTES = 256 << 20


class Bodies:
    """Reads images on a thread, and only while the open requests leave room, so a folder of any size can be passed."""

    def __init__(self) -> None:
        self._open_bytes = 0
        self._freed = asyncio.Event()
        # One at a time, also because many conversations may share a Pillow image that has yet to load.
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def written(self, body: Json) -> AsyncIterator[bytes]:
        try:
            text = await self._write(body)
        except OSError as error:
            raise Error(f"An image cannot be read: {error}.", "invalid_image") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise Error(f"The request cannot be written as JSON: {error}.", "invalid_json") from None
        self._open_bytes += len(text)
        try:
            yield text
        finally:
            self._open_bytes -= len(text)
            self._freed.set()

    async def _write(self, body: Json) -> bytes:
        with suppress(TypeError):
            return json.dumps(body).encode()
        async with self._turn:
            while self._open_bytes > _MAX_OPEN_BYTES:
                self._freed.clear()
                await self._freed.wait()
            return (await asyncio.to_thread(json.dumps, body, default=image_part)).encode()


def image_part(value: object) -> Json:
    """A string is never opened as a path. Raises OSError for an image that cannot be read."""
    if isinstance(value, os.PathLike):
        data = _read_image_file(Path(value))
    elif isinstance(value, bytes):
        data = value
    elif isinstance(value, Image.Image):
        data = _as_png(value)
    else:
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return {"type": "image_url", "image_url": f"data:;base64,{base64.b64encode(data).decode()}"}


def _read_image_file(path: Path) -> bytes:
    """The server's error for a document would name neither the file nor the way to send it."""
    data = path.expanduser().read_bytes()
    if data.startswith(b"%PDF"):
        raise OSError(errno.EINVAL, "This is a PDF; send its text, or its pages as images", str(path))
    # An image under a wrong name is still read, since every image format has a zero byte in its header.
    if (mimetypes.guess_type(path)[0] or "").startswith("text/") and b"\0" not in data:
        raise OSError(errno.EINVAL, "This is a text file; send its text as a string", str(path))
    return data


def _as_png(image: Image.Image) -> bytes:
    exif = image.getexif()
    if image.mode not in ("1", "L", "LA", "I;16", "P", "RGB"):
        image = image.convert("RGBA")
    file = BytesIO()
    image.save(file, "PNG", compress_level=1, exif=exif)
    return file.getvalue()
