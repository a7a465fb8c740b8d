"""Finds the images in a request of any of the three protocols, and leaves a text part with a mark for each.

It runs before the request is validated. So it passes over whatever is not an image, and the routes see only text.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.image_marks import MarkedImages
from thinkgate.server.inputs.image_sources import ImageError
from thinkgate.server.inputs.images import ImageReader
from thinkgate.server.inputs.served_model import ServedModel

_KINDS = ("image", "image_url", "input_image")
_PAYLOADS = ("image_url", "image", "source", "data", "file_id")
_RESULT_ITEMS = ("function_call_output", "custom_tool_call_output")
_MAX_DEPTH = 3  # A message holds a tool's result, which holds a document.


@dataclass(frozen=True)
class _Found:
    part: Json
    where: str
    role: Any
    from_tool: bool


def take_images(model: ServedModel, data: Json, param: str) -> MarkedImages | None:
    """Replaces the images in `data[param]`, in place, and returns them."""
    if not (model.images or model.image_obstacle) or not isinstance(data.get(param), list):
        return None
    found = list(_in_messages(data[param], param))
    if not model.images:
        if where := next((each.where for each in found if not each.from_tool), None):
            message = f"{where} is an image, but this server takes no images, because {model.image_obstacle}."
            raise ApiError(message, where, code="unsupported_parameter")
        return None
    if not found:
        return None
    if len(found) > (most := model.settings.images.max_count):
        message = f"{param} has {len(found)} images, and the most is {most} (--limit-mm-per-prompt)."
        raise ApiError(message, param, code="too_many_images")
    images = MarkedImages()
    reader = ImageReader(model.images, model.settings, str(data.get("cache_salt") or ""))
    for each in found:
        text = _read(each, reader, images)
        each.part.clear()
        each.part.update(type="text", text=text)
    return images


def _read(found: _Found, reader: ImageReader, images: MarkedImages) -> str:
    try:
        if found.role not in ("user", "tool"):
            raise ImageError(f"is in a message with the role {found.role!r:.40}; put it in the user's")
        return images.add(reader.read(*_url_and_detail(found.part)))
    except ImageError as error:
        if found.from_tool:  # A refusal would block every later turn of the agent.
            return f"[An image was left out here, because it {error}.]"
        message = f"The image at {found.where} {error}."
        raise ApiError(message, found.where, code="invalid_image") from None


def _url_and_detail(part: Json) -> tuple[str, bool]:
    match part:
        case {"image_url": {"url": str(url)} as inner}:
            return url, inner.get("detail", part.get("detail")) == "low"
        case {"image_url": str(url)} | {"image": str(url)} | {"source": {"url": str(url)}}:
            return url, part.get("detail") == "low"
        case {"source": {"data": str(payload)}} | {"data": str(payload)}:  # Anthropic's form, and MCP's.
            return f"data:;base64,{payload}", False
        case {"file_id": str()} | {"source": {"type": "file"}}:
            raise ImageError("names a stored file, and this server stores nothing; send the image itself")
    raise ImageError("has no URL and no data")


def _in_messages(messages: list[Any], param: str) -> Iterator[_Found]:
    """Agents send a tool's image in the user's message after the result, or beside it, where results are text."""
    after_result = False
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            continue
        key, role = (
            ("output", "tool") if message.get("type") in _RESULT_ITEMS else ("content", message.get("role"))
        )
        content = message.get(key)
        if isinstance(content, list) or (role == "tool" and isinstance(content, dict)):
            has_result = any(isinstance(part, dict) and part.get("type") == "tool_result" for part in content)
            from_tool = role == "tool" or (role == "user" and (after_result or has_result))
            for part, where in _in_content(content, f"{param}[{index}].{key}", _MAX_DEPTH):
                # A tool may list files as {"type": "image", "name": ...}, and that is its text.
                if not from_tool or not part.keys().isdisjoint(_PAYLOADS):
                    yield _Found(part, where, role, from_tool)
        after_result = role == "tool"


def _in_content(content: Any, where: str, depth: int) -> Iterator[tuple[Json, str]]:
    for index, part in enumerate(content if isinstance(content, list) else [content]):
        if not isinstance(part, dict) or not depth:
            continue
        path = f"{where}[{index}]" if isinstance(content, list) else where
        match part:
            case {"type": kind} if kind in _KINDS:
                yield part, path
            case {"type": "tool_result", "content": inner}:
                yield from _in_content(inner, f"{path}.content", depth - 1)
            case {"type": "document", "source": {"type": "content", "content": inner}}:
                yield from _in_content(inner, f"{path}.source.content", depth - 1)
