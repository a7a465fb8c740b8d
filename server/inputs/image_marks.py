"""Carries images through a conversation as marks in its text, so that what reshapes a history need not know of them.

A mark is a secret run of digits and the image's number. After rendering, the marks that are left say which images the
prompt shows, and in what order. So no text of a user's can stand for an image.
"""

from __future__ import annotations

import re
import secrets

from thinkgate.server.errors import Json

# Digits survive `tojson`, `string`, `trim` and changes of case.
_SECRET = str(secrets.randbits(64)).zfill(20)
_BARE, _SHOWN = "0", "1"  # Whether the template was given an image part, and so has written a placeholder.
_MARK = re.compile(rf"{_SECRET}([01])(\d{{6}})")
_BETWEEN_LINES = re.compile(rf"\n?({_SECRET}\d{{7}})\n?")


def mark(number: int) -> str:
    return f"{_SECRET}{_BARE}{number:06}"


def has_marks(message: Json) -> bool:
    return isinstance(message["content"], str) and _SECRET in message["content"]


def without_breaks(message: Json) -> Json:
    """A message's parts were joined by line breaks, and a model expects none beside an image."""
    if not has_marks(message):
        return message
    return message | {"content": _BETWEEN_LINES.sub(r"\1", message["content"])}


def as_parts(message: Json) -> Json:
    """Lets a template write a user's images in its own way. Not every template takes parts from other roles."""
    if message["role"] != "user" or not has_marks(message):
        return message
    first, *rest = message["content"].split(_SECRET + _BARE)
    parts: list[Json] = [{"type": "text", "text": first}] if first else []
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": _SECRET + _SHOWN + text}]
    return message | {"content": parts}


def resolve(rendered: str, placeholder: str) -> tuple[str, list[int]]:
    """Returns the prompt with one placeholder for each mark, and the numbers of their images."""
    numbers = [int(number) for _, number in _MARK.findall(rendered)]
    return _MARK.sub(lambda found: placeholder if found[1] == _BARE else "", rendered), numbers
