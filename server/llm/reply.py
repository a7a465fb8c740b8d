"""What the Python API returns and raises. A reply is read from the chat route's own response."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

T_co = TypeVar("T_co", covariant=True)


class Error(Exception):
    """A model that cannot be loaded, or a request that failed. `code` is one of the HTTP API's, or in python.md."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    """Valid against the tool's schema. A custom tool's text is under "input"."""


@dataclass(frozen=True)
class Reply(Generic[T_co]):
    content: str = ""
    reasoning: str = ""
    parsed: T_co | None = None
    """The answer as the schema's type. None with no schema, beside tool calls, and if there is an `error`."""
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: Literal["stop", "tool_calls", "length"] | None = None
    """None if the request failed before it finished."""
    overruled: tuple[str, ...] = ()
    """JSON Pointers to the values that the schema forced against the model's wish. These are likely wrong."""
    error: Error | None = None
    message: dict[str, Any] = field(default_factory=dict, repr=False)
    """The assistant's turn, to append to the conversation."""
    raw: dict[str, Any] = field(default_factory=dict, repr=False)
    """What `/v1/chat/completions` would have returned, with its usage and any logprobs."""


@dataclass(frozen=True)
class Chunk(Generic[T_co]):
    """The next piece of a streamed reply."""

    reasoning: str = ""
    content: str = ""
    reply: Reply[T_co] | None = None
    """The whole reply, in the last chunk alone."""


def read_reply(completion: dict[str, Any]) -> Reply[Any]:
    (choice,) = completion["choices"]
    message = choice["message"]
    return Reply(
        content=message["content"] or "",
        reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
        tool_calls=tuple(map(_read_call, message.get("tool_calls", ()))),
        finish_reason=choice["finish_reason"],
        overruled=tuple(value["path"] for value in choice["overruled"]),
        message=message,
        raw=completion,
    )


def _read_call(call: dict[str, Any]) -> ToolCall:
    fields = call[call["type"]]
    arguments = {"input": fields["input"]} if call["type"] == "custom" else json.loads(fields["arguments"])
    return ToolCall(call["id"], fields["name"], arguments)
