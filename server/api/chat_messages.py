"""Reads chat messages, as the many clients write them, into one plain shape."""

from __future__ import annotations

import json
from typing import Any, Literal

from pydantic import Field, model_validator

from thinkgate.grammar.constraints import CUSTOM_ARGUMENT
from thinkgate.server.api.protocol import RequestModel
from thinkgate.server.api.sealed_reasoning import unseal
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
# What each kind of part that is not text is called in the line that takes its place.
_MEDIA_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "An image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "A recording"),
    **dict.fromkeys(("video", "video_url"), "A video"),
    **dict.fromkeys(("file", "input_file"), "A file"),
}
_MEDIA_PAYLOADS = (*_MEDIA_PARTS, "source", "data", "file_id", "file_data", "file_url")


class CalledFunction(RequestModel):
    name: str
    arguments: Any = None

    def as_call(self, call_id: str) -> Json:
        text = as_text(self.arguments or "{}")
        return {"id": call_id, "type": "function", "function": {"name": self.name, "arguments": text}}


class _CalledCustom(RequestModel):
    name: str
    input: str = ""


class _Call(RequestModel):
    id: str = ""
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _custom_is_a_function(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and data.get("custom")):
            return data
        custom = _CalledCustom.model_validate(data["custom"])
        return data | {"function": {"name": custom.name, "arguments": {CUSTOM_ARGUMENT: custom.input}}}


class Message(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    thinking: Any = None
    thinking_blocks: Any = None
    """LiteLLM's list of Anthropic's blocks."""
    reasoning_details: Any = None
    """OpenRouter's."""
    tool_calls: list[_Call] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str = ""

    def plain(self, where: str, after_result: bool = False) -> Json:
        """Agents send a tool's image in a user's message `after_result`, since chat's results are text."""
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ApiError(
                f"{where}.content is required.", f"{where}.content", code="missing_required_parameter"
            )
        role, param = "system" if self.role == "developer" else self.role, f"{where}.content"
        text = (
            result_text(self.content, param) if role == "tool" else text_of(self.content, param, after_result)
        )
        message: Json = {"role": role, "content": text or self.refusal}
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
        """Gateways send one thought in several fields, so the first that has it counts."""
        return (
            self.reasoning
            or self.reasoning_content
            or (self.thinking if isinstance(self.thinking, str) else "")
            or _thinking_parts(self.content, f"{where}.content")
            or _thinking_parts(self.thinking_blocks, f"{where}.thinking_blocks")
            or _detailed_reasoning(self.reasoning_details)
        )


def read_chat_messages(messages: list[Message]) -> list[Json]:
    return [
        message.plain(f"messages[{index}]", after_result=index > 0 and messages[index - 1].role == "tool")
        for index, message in enumerate(messages)
    ]


def _thinking_parts(parts: Any, where: str) -> str:
    texts = (
        text_of(part.get(part["type"]) or part.get("text"), f"{where}[{index}]")
        or unseal(part.get("signature"))
        for index, part in enumerate(parts if isinstance(parts, list) else ())
        if _is_thinking(part)
    )
    return "\n".join(filter(None, texts))


def _detailed_reasoning(details: Any) -> str:
    """The text if there is any, or else what is sealed, or else the summary. A stream leaves each in pieces."""
    entries = [entry for entry in details if isinstance(entry, dict)] if isinstance(details, list) else []

    def joined(key: str) -> str:
        return "".join(entry[key] for entry in entries if isinstance(entry.get(key), str))

    sealed = (unseal(entry.get("data") or entry.get("signature")) for entry in entries)
    return joined("text") or "\n".join(filter(None, sealed)) or joined("summary")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def result_text(content: Any, where: str) -> str:
    """A tool's result: text, parts, or any other JSON, which is shown as it is."""
    parts = content if isinstance(content, list) else [content]
    if content is None or all(map(_is_part, parts)):
        return text_of(content and parts, where, from_tool=True)
    if any(map(_is_media, parts)):
        return "\n".join(_part_text(part, where, True) if _is_part(part) else as_text(part) for part in parts)
    return as_text(content)


def text_of(content: Any, where: str, from_tool: bool = False) -> str:
    """Without the parts that hold earlier reasoning."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ApiError(f"{where} must be a string or a list of parts, got {content!r:.100}.", where)
    parts = ((index, part) for index, part in enumerate(content) if not _is_thinking(part))
    return "\n".join(_part_text(part, f"{where}[{index}]", from_tool) for index, part in parts)


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _THINKING_PARTS


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str)
    kind = str(value.get("type", "text" if value.keys() <= {"text", "cache_control"} else ""))
    return _is_media(value) or isinstance(value.get(_TEXT_KEYS.get(kind)), str)


def _is_media(value: Any) -> bool:
    """A listing of files has entries of the type "file" too, but none of a part's payloads."""
    kind = str(value.get("type")) if isinstance(value, dict) else ""
    return kind in _MEDIA_PARTS and not value.keys().isdisjoint(_MEDIA_PAYLOADS)


def not_text(kind: Any, where: str, from_tool: bool) -> str:
    """A line in place of media that a tool returned. A refusal would block every later turn of the agent."""
    name = _MEDIA_PARTS.get(str(kind))
    # A model that sees has had its images taken out of the request by now.
    reason = "this model reads text alone" if name == _MEDIA_PARTS["image"] else "this server cannot read it"
    if from_tool and name:
        return f"[{name} was left out here, because {reason}.]"
    message = f"{where} has the type {kind!r:.100}, but {reason}."
    raise ApiError(message, where, code="unsupported_parameter")


def _part_text(part: Any, where: str, from_tool: bool) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type", "text")) if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_KEYS:
        return not_text(kind, where, from_tool)
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise ApiError(f"{where}.{_TEXT_KEYS[kind]} must be a string, got {text!r:.100}.", where)
    return text
