"""Checks a request's images, and gives each its tokens in the prompt. The engine gets the files as they came.

Bytes, pixels and count are checked before anything is decoded.
"""

from __future__ import annotations

import hashlib
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import UnidentifiedImageError
from PIL.Image import DecompressionBombError

from thinkgate.engine.config import first_line
from thinkgate.engine.images.files import check_pixels, read_size
from thinkgate.engine.images.layouts import Grid, ImageLayout
from thinkgate.engine.protocol import PromptImage
from thinkgate.reasoning.vocabulary import Vocabulary
from thinkgate.server.errors import ApiError
from thinkgate.server.inputs.control_tokens import encode_text
from thinkgate.server.inputs.image_sources import ImageError, ImageSources
from thinkgate.server.settings import Settings

_LARGEST_IMAGES = 8  # A request may have the pixels of so many.
_REMEMBERED = 1024  # Images that decoded, so that a conversation's earlier ones are not decoded at each turn.

_this_thread = threading.local()


class HasImages(Exception):
    """The request must be prepared on another thread, where fetching and decoding hold up no text."""


def keep_thread_for_text() -> None:
    _this_thread.is_for_text = True


@dataclass(frozen=True, eq=False)
class ImageInput:
    data: bytes = field(repr=False)
    digest: bytes
    low_detail: bool
    grid: Grid
    token_ids: list[int] = field(repr=False)
    """What replaces its placeholder's image token."""


class ImageTokenizer:
    """What all requests share. Safe to use from any thread."""

    def __init__(self, layout: ImageLayout, vocabulary: Vocabulary) -> None:
        self.layout = layout
        self._tokenizer = vocabulary.tokenizer
        token_id = self._tokenizer.token_to_id(layout.token)
        self._token_id = -1 if token_id is None else token_id  # `expand` then finds none, and says so.
        self._decoded: deque[bytes] = deque(maxlen=_REMEMBERED)

    def read(self, data: bytes, size: tuple[int, int], low_detail: bool, salt: str) -> ImageInput:
        layout = self.layout.low_detail() if low_detail else self.layout
        try:
            grid = layout.grid(*size)
        except ValueError as error:
            raise ImageError(f"is {size[0]} by {size[1]} pixels, and {error}") from None
        hasher = hashlib.sha256(ascii((salt, low_detail)).encode())
        hasher.update(data)
        if (digest := hasher.digest()) not in self._decoded:
            try:
                check_pixels(data)
            except Exception as error:
                raise _damaged(error) from None
            self._decoded.append(digest)
        token_ids = encode_text(self._tokenizer, layout.expansion(grid))
        return ImageInput(data, digest, low_detail, grid, token_ids)

    def expand(self, token_ids: list[int], images: Sequence[ImageInput], param: str) -> list[int]:
        if (count := token_ids.count(self._token_id)) != len(images):
            message = (
                f"The prompt has {count} {self.layout.token} tokens for {len(images)} images; the chat template "
                "must write one for each image, and no message may hold one."
            )
            raise ApiError(message, param, code="template_error")
        expanded, start = [], 0
        for image in images:
            place = token_ids.index(self._token_id, start)
            expanded += token_ids[start:place] + image.token_ids
            start = place + 1
        return expanded + token_ids[start:]

    def locate(self, expanded: list[int], images: Sequence[ImageInput]) -> tuple[PromptImage, ...]:
        counts = [image.token_ids.count(self._token_id) for image in images]
        runs = np.split((np.array(expanded) == self._token_id).nonzero()[0], np.cumsum(counts)[:-1])
        return tuple(
            PromptImage(
                data=image.data,
                digest=image.digest,
                low_detail=image.low_detail,
                grid=image.grid,
                num_embeddings=len(places),
                start=int(places[0]),
                end=int(places[-1]) + 1,
            )
            for image, places in zip(images, runs, strict=True)
        )


class ImageReader:
    """Reads the images of one request, within its limits."""

    def __init__(self, tokenizer: ImageTokenizer, settings: Settings, salt: str) -> None:
        if getattr(_this_thread, "is_for_text", False):
            raise HasImages
        self._tokenizer, self._salt, self._max_pixels = tokenizer, salt, settings.images.max_pixels
        self._sources = ImageSources(settings.images, settings.limits.max_body_bytes)
        self._pixels = 0

    def read(self, url: str, low_detail: bool) -> ImageInput:
        """Raises ImageError."""
        data = self._sources.read(url)
        return self._tokenizer.read(data, self._allowed_size(data), low_detail, self._salt)

    def _allowed_size(self, data: bytes) -> tuple[int, int]:
        limit = f"the most is {self._max_pixels:,} (--max-image-pixels); scale it down"
        try:
            width, height = read_size(data)
        except UnidentifiedImageError:
            raise ImageError("is not a JPEG, PNG, WebP, GIF or BMP file; convert it to one") from None
        except DecompressionBombError:
            raise ImageError(f"has too many pixels, and {limit}") from None
        except Exception as error:
            raise _damaged(error) from None
        if width * height > self._max_pixels:
            raise ImageError(f"has {width} by {height} pixels, and {limit}")
        self._pixels += width * height
        if self._pixels > (most := _LARGEST_IMAGES * self._max_pixels):
            raise ImageError(
                f"takes the request past {most:,} pixels ({_LARGEST_IMAGES} times --max-image-pixels)"
            )
        return width, height


def _damaged(cause: Exception) -> ImageError:
    """Pillow's decoders raise errors of many types."""
    return ImageError(f"is damaged or cut short ({first_line(cause)})")
