"""Carries images through a conversation as marks in its text, so that what reshapes a history need not know of them.

A mark is a run of digits that is drawn after the request has arrived, and the image's number. After rendering, the
marks that are left say which images the prompt shows, and in what order. So no text of a user's can stand for an image.
"""

from __future__ import annotations

import re
import secrets

from thinkgate.server.errors import Json
from thinkgate.server.inputs.images import ImageInput

_BARE, _SHOWN = "0", "1"  # Whether the template was given an image part, and so has written a placeholder.


class MarkedImages:
    """The images of one request."""

    def __init__(self) -> None:
        self._images: list[ImageInput] = []
        # Digits survive `tojson`, `string`, `trim` and changes of case.
        self._secret = str(secrets.randbits(64)).zfill(20)

    def add(self, image: ImageInput) -> str:
        """Returns its mark."""
        self._images.append(image)
        return f"{self._secret}{_BARE}{len(self._images) - 1:06}"

    def without_breaks(self, message: Json) -> Json:
        """A message's parts were joined by line breaks, and a model expects none beside an image."""
        if not self._is_in(message):
            return message
        return message | {"content": re.sub(rf"\n?({self._secret}\d{{7}})\n?", r"\1", message["content"])}

    def as_parts(self, message: Json) -> Json:
        """Lets a template write a user's images in its own way. Not every template takes parts from other roles."""
        if message["role"] != "user" or not self._is_in(message):
            return message
        first, *rest = message["content"].split(self._secret + _BARE)
        parts: list[Json] = [{"type": "text", "text": first}] if first else []
        for text in rest:
            parts += [{"type": "image"}, {"type": "text", "text": self._secret + _SHOWN + text}]
        return message | {"content": parts}

    def resolve(self, rendered: str, placeholder: str) -> tuple[str, tuple[ImageInput, ...]]:
        """Returns the prompt with one placeholder for each mark, and their images."""
        mark = re.compile(rf"{self._secret}([01])(\d{{6}})")
        images = tuple(self._images[int(number)] for _, number in mark.findall(rendered))
        return mark.sub(lambda found: placeholder if found[1] == _BARE else "", rendered), images

    def _is_in(self, message: Json) -> bool:
        return isinstance(message["content"], str) and self._secret in message["content"]
