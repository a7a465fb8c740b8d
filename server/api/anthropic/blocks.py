"""Reads Anthropic's system prompt, messages and content blocks as chat messages."""

from __future__ import annotations

import re
from typing import Any, Literal

from thinkgate.server.api.anthropic.tools import ToolSet
from thinkgate.server.api.chat_messages import CalledFunction, as_text, not_text, result_text, text_of
from thinkgate.server.api.protocol import RequestModel
from thinkgate.server.api.sealed_reasoning import unseal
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
    status: str = ""


def read_system(system: Any, where: str, tools: ToolSet) -> list[Json]:
    texts = (
        tools.change(block, path)
        if block.get("type") in ("tool_addition", "tool_removal")
        else _text(block, path)
        for block, path in _blocks(system, where)
    )
    text = "\n".join(
        filter(None, (_BILLING_LINE.sub("", each[:_SEARCHED]) + each[_SEARCHED:] for each in texts))
    )
    return [{"role": "system", "content": text}] if text else []


def read_messages(messages: list[AnthropicMessage], tools: ToolSet) -> list[Json]:
    """As at Anthropic, messages in a row from one side are one turn."""
    turns: list[Json] = []
    blocks: Blocks = []
    has_thought = False  # Since the user's last turn.
    for index, message in enumerate(messages):
        where = f"messages[{index}].content"
        if message.role == "system":
            turns += read_system(message.content, where, tools)
            continue
        blocks += _blocks(message.content, where)
        if index + 1 < len(messages) and messages[index + 1].role == message.role:
            continue
        if message.role == "user":
            turns += _user_turns(blocks, tools, has_thought)
            has_thought &= turns[-1]["role"] != "user"
        else:
            turns.append(_assistant_turn(blocks, tools))
            has_thought |= "reasoning" in turns[-1]
        blocks = []
    return turns


def _blocks(content: Any, where: str) -> Blocks:
    if isinstance(content, str):
        return [({"type": "text", "text": content}, where)]
    if not (isinstance(content, list) and all(isinstance(block, dict) for block in content)):
        raise ApiError(f"{where} must be a string or a list of blocks, got {content!r:.100}.", where)
    kept = ((index, block) for index, block in enumerate(content) if not is_hosted(block.get("type")))
    return [(block, f"{where}[{index}]") for index, block in kept]


def _user_turns(blocks: Blocks, tools: ToolSet, has_thought: bool) -> list[Json]:
    """Results come first, since templates want them right after their calls.

    Templates drop all thinking before a user's turn. So in a loop of calls that `has_thought`, a note beside
    the results joins the last of them, and the thinking and the cached prefix survive.
    """
    results = [_result(block, where, tools) for block, where in blocks if block.get("type") == "tool_result"]
    texts = [
        _text(block, where, bool(results)) for block, where in blocks if block.get("type") != "tool_result"
    ]
    if results and not texts:
        return results
    if results and has_thought:
        results[-1]["content"] += "\n\n" + "\n".join(texts)
        return results
    return [*results, {"role": "user", "content": "\n".join(texts)}]


def _assistant_turn(blocks: Blocks, tools: ToolSet) -> Json:
    texts, thoughts, calls = [], [], []
    for block, where in blocks:
        if block.get("type") == "thinking":
            thinking = _Thinking.read(block, where)
            thoughts.append(thinking.thinking or unseal(thinking.signature))
        elif block.get("type") == "tool_use":
            use = _ToolUse.read(block, where)
            tools.require(use.name)
            calls.append(CalledFunction(name=use.name, arguments=use.input).as_call(use.id))
        elif block.get("type") != "redacted_thinking":
            texts.append(_text(block, where))
    optional = {"reasoning": "\n".join(filter(None, thoughts)), "tool_calls": calls}
    return {"role": "assistant", "content": "\n".join(texts)} | {k: v for k, v in optional.items() if v}


def _result(block: Json, where: str, tools: ToolSet) -> Json:
    result, where = _ToolResult.read(block, where), f"{where}.content"
    content = result.content
    if isinstance(content, list) and all(isinstance(each, dict) and "type" in each for each in content):
        text = "\n".join(
            tools.load(str(each.get("tool_name")))
            if each["type"] == "tool_reference"
            else _text(each, path, True)
            for each, path in _blocks(content, where)
        )
    else:
        text = result_text(content, where)
    failed = result.is_error or result.status == "failed"
    return {
        "role": "tool",
        "content": f"Error: {text}" if failed else text,
        "tool_call_id": result.tool_use_id,
    }


def _text(block: Json, where: str, from_tool: bool = False) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "search_result", "content": content}:
            labels = ("title", "source")
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        }:
            labels = ("title", "context")
        case {"type": "text"}:
            raise ApiError(f"{where}.text must be a string, got {block.get('text')!r:.100}.", f"{where}.text")
        case {"type": "document"} if from_tool:
            return not_text("file", where, from_tool)
        case _ if from_tool:
            return result_text(block, where)
        case _:
            return not_text(block.get("type"), where, from_tool)
    headings = [as_text(block[key]) for key in labels if block.get(key)]
    return "\n".join([*headings, text_of(content, where, from_tool)])
