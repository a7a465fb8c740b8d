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


class CalledFunction(RequestModel):
    name: str
    arguments: Any = None

    def as_call(self, call_id: str) -> Json:
        arguments = self.arguments or "{}"
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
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
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_call_id: str = ""

    def plain(self, where: str) -> Json:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ApiError(
                f"{where}.content is required.", f"{where}.content", code="missing_required_parameter"
            )
        role = "system" if self.role == "developer" else self.role
        message: Json = {"role": role, "content": text_of(self.content, f"{where}.content") or self.refusal}
        if self.name:
            message["name"] = self.name
        if role == "tool":
            message["tool_call_id"] = self.tool_call_id
        if role == "assistant" and (reasoning := self.reasoning or self.reasoning_content):
            message["reasoning"] = reasoning
        if role == "assistant" and self.tool_calls:
            message["tool_calls"] = [call.function.as_call(call.id) for call in self.tool_calls]
        return message


def text_of(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ApiError(f"{where} must be a string or a list of parts, got {content!r:.100}.", where)
    return "\n".join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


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
