"""Reads Anthropic's system prompt, messages and content blocks as chat messages."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal

from thinkgate.server.api.anthropic.signature import omitted_thinking
from thinkgate.server.api.chat_messages import CalledFunction, as_text, result_text, text_of
from thinkgate.server.api.protocol import RequestModel
from thinkgate.server.api.tools import is_hosted
from thinkgate.server.errors import ApiError, Json

# Claude Code starts its system prompt with this line. It differs in every request, so nothing after it is cached.
_BILLING_LINE = re.compile(r"^[ \t]*x-anthropic-billing-header:.*\n*", re.MULTILINE | re.IGNORECASE)
_SEARCHED = 1 << 18  # Characters of a block: a regex holds the GIL for as long as it runs.

Blocks = list[tuple[Json, str]]
"""Each with its path in the request."""


class AnthropicMessage(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Any


class _Thinking(RequestModel):
    thinking: str = ""
    signature: str = ""


class _ToolUse(RequestModel):
    id: str = ""
    name: str
    input: Any = None


class _ToolResult(RequestModel):
    tool_use_id: str = ""
    content: Any = None
    is_error: bool = False


def read_system(system: Any, where: str) -> list[Json]:
    texts = (_text(*block) for block in _blocks(system, where))
    text = "\n".join(
        filter(None, (_BILLING_LINE.sub("", each[:_SEARCHED]) + each[_SEARCHED:] for each in texts))
    )
    return [{"role": "system", "content": text}] if text else []


def read_messages(messages: list[AnthropicMessage]) -> list[Json]:
    """As at Anthropic, messages in a row from one side are one turn."""
    turns: list[Json] = []
    blocks: Blocks = []
    for index, message in enumerate(messages):
        where = f"messages[{index}].content"
        if message.role == "system":
            turns += read_system(message.content, where)
            continue
        blocks += _blocks(message.content, where)
        if index + 1 == len(messages) or messages[index + 1].role != message.role:
            turns += _user_turns(blocks) if message.role == "user" else [_assistant_turn(blocks)]
            blocks = []
    return turns


def _blocks(content: Any, where: str) -> Blocks:
    if isinstance(content, str):
        return [({"type": "text", "text": content}, where)]
    if not (isinstance(content, list) and all(isinstance(block, dict) for block in content)):
        raise ApiError(f"{where} must be a string or a list of blocks, got {content!r:.100}.", where)
    kept = ((index, block) for index, block in enumerate(content) if not is_hosted(block.get("type")))
    return [(block, f"{where}[{index}]") for index, block in kept]


def _user_turns(blocks: Blocks) -> Iterator[Json]:
    """Results come first, since templates want them right after their calls."""
    others = [(block, where) for block, where in blocks if block.get("type") != "tool_result"]
    for block, where in blocks:
        if block.get("type") == "tool_result":
            result = _ToolResult.read(block, where)
            text = ("Error: " if result.is_error else "") + _result_text(result.content, f"{where}.content")
            yield {"role": "tool", "content": text, "tool_call_id": result.tool_use_id}
    if others or not blocks:
        yield {"role": "user", "content": "\n".join(_text(*block) for block in others)}


def _assistant_turn(blocks: Blocks) -> Json:
    texts, thoughts, calls = [], [], []
    for block, where in blocks:
        if block.get("type") == "thinking":
            thinking = _Thinking.read(block, where)
            thoughts.append(thinking.thinking or omitted_thinking(thinking.signature))
        elif block.get("type") == "tool_use":
            use = _ToolUse.read(block, where)
            calls.append(CalledFunction(name=use.name, arguments=use.input).as_call(use.id))
        elif block.get("type") != "redacted_thinking":
            texts.append(_text(block, where))
    optional = {"reasoning": "\n".join(filter(None, thoughts)), "tool_calls": calls}
    return {"role": "assistant", "content": "\n".join(texts)} | {k: v for k, v in optional.items() if v}


def _result_text(content: Any, where: str) -> str:
    are_blocks = isinstance(content, list) and all(
        isinstance(each, dict) and "type" in each for each in content
    )
    return (
        "\n".join(_text(*block) for block in _blocks(content, where))
        if are_blocks
        else result_text(content, where)
    )


def _text(block: Json, where: str) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name
        case {"type": "search_result", "content": content}:
            labels = ("title", "source")
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        }:
            labels = ("title", "context")
        case {"type": "text"}:
            raise ApiError(f"{where}.text must be a string, got {block.get('text')!r:.100}.", f"{where}.text")
        case _:
            message = f"{where} has the type {block.get('type')!r:.100}, but this server takes text alone."
            raise ApiError(message, where, code="unsupported_parameter")
    return "\n".join([*(as_text(block[key]) for key in labels if block.get(key)), text_of(content, where)])
