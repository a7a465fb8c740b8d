"""Reads chat messages, as the many clients write them, into one plain shape."""

from __future__ import annotations

import json
from typing import Any, Literal

from pydantic import Field

from thinkgate.server.api.protocol import RequestModel
from thinkgate.server.errors import ApiError, Json

# The key that holds the text, for each kind of part that has any.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "refusal": "refusal",
}
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_MEDIA_PARTS = (
    "image",
    "image_url",
    "input_image",
    "input_audio",
    "audio_url",
    "video_url",
    "file",
    "input_file",
)
_MEDIA_PAYLOADS = (*_MEDIA_PARTS, "source", "data", "file_id", "file_data", "file_url")


class CalledFunction(RequestModel):
    name: str
    arguments: Any = None

    def as_call(self, call_id: str) -> Json:
        text = as_text(self.arguments or "{}")
        return {"id": call_id, "type": "function", "function": {"name": self.name, "arguments": text}}


class _Call(RequestModel):
    id: str = ""
    function: CalledFunction


class Message(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    thinking: Any = None
    tool_calls: list[_Call] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str = ""

    def plain(self, where: str) -> Json:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ApiError(
                f"{where}.content is required.", f"{where}.content", code="missing_required_parameter"
            )
        role = "system" if self.role == "developer" else self.role
        read = result_text if role == "tool" else text_of
        message: Json = {"role": role, "content": read(self.content, f"{where}.content") or self.refusal}
        if self.name:
            message["name"] = self.name
        if role == "tool":
            message["tool_call_id"] = self.tool_call_id
        if role == "assistant" and (reasoning := self._reasoning(where)):
            message["reasoning"] = reasoning
        if role == "assistant" and self.tool_calls:
            message["tool_calls"] = [call.function.as_call(call.id) for call in self.tool_calls]
        return message

    def _reasoning(self, where: str) -> str:
        if (
            given := self.reasoning
            or self.reasoning_content
            or (isinstance(self.thinking, str) and self.thinking)
        ):
            return given
        parts = enumerate(self.content if isinstance(self.content, list) else ())
        texts = (
            text_of(part.get(part["type"]) or part.get("text"), f"{where}.content[{index}]")
            for index, part in parts
            if _is_thinking(part)
        )
        return "\n".join(filter(None, texts))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def result_text(content: Any, where: str) -> str:
    """A tool's result: text, parts, or any other JSON, which is shown as it is."""
    parts = content if isinstance(content, list) else [content]
    if content is None or all(map(_is_part, parts)):
        return text_of(content and parts, where)
    return as_text(content)


def text_of(content: Any, where: str) -> str:
    """Without the parts that hold earlier reasoning."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ApiError(f"{where} must be a string or a list of parts, got {content!r:.100}.", where)
    parts = ((index, part) for index, part in enumerate(content) if not _is_thinking(part))
    return "\n".join(_part_text(part, f"{where}[{index}]") for index, part in parts)


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _THINKING_PARTS


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str)
    kind = str(value.get("type", "text" if value.keys() <= {"text", "cache_control"} else ""))
    # A listing of files has entries of the type "file" too, but none of a part's payloads.
    is_media = kind in _MEDIA_PARTS and not value.keys().isdisjoint(_MEDIA_PAYLOADS)
    return is_media or isinstance(value.get(_TEXT_KEYS.get(kind)), str)


def _part_text(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type", "text")) if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_KEYS:
        message = f"{where} has the type {kind!r:.100}, but this server takes text alone."
        raise ApiError(message, where, code="unsupported_parameter")
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise ApiError(f"{where}.{_TEXT_KEYS[kind]} must be a string, got {text!r:.100}.", where)
    return text
