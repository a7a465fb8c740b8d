"""Reads the input items of Responses as chat messages."""

from __future__ import annotations

from typing import Any

from thinkgate.grammar.constraints import CUSTOM_ARGUMENT
from thinkgate.server.api.chat_messages import CalledFunction, Message, result_text, text_of
from thinkgate.server.api.protocol import RequestModel
from thinkgate.server.api.responses.tools import TOOL_ITEMS, ToolSet, is_client_search
from thinkgate.server.api.sealed_reasoning import unseal
from thinkgate.server.api.tools import TOOL_SEARCH, is_hosted, namespace_prefix
from thinkgate.server.errors import ApiError, Json

STATELESS = "this server stores nothing, so send the whole conversation as input"


class _Call(CalledFunction):
    call_id: str = ""
    namespace: str = ""
    input: str = ""
    """A custom tool's text."""


class _CallOutput(RequestModel):
    call_id: str = ""
    output: Any = None


def read_items(given: Any, tools: ToolSet) -> list[Json]:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        raise ApiError(f"input must be a string or a list of items, got {given!r:.100}.", "input")
    messages: list[Json] = []
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise ApiError(f"input[{index}] must be an object, got {item!r:.100}.", f"input[{index}]")
        after_result = bool(messages) and messages[-1]["role"] == "tool"
        if message := _message(item, f"input[{index}]", tools, after_result):
            _append(messages, message)
    if not messages:
        raise ApiError("input holds no message.", "input")
    return messages


def _message(item: Json, where: str, tools: ToolSet, after_result: bool) -> Json | None:
    kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    if kind == "message":
        return Message.read(item, where).plain(where, after_result)
    if kind == "reasoning":
        text = (
            text_of(item.get("content"), f"{where}.content")
            or unseal(item.get("encrypted_content"))
            or text_of(item.get("summary"), f"{where}.summary")
        )
        return {"role": "assistant", "content": "", "reasoning": text} if text else None
    if kind == "tool_search_call" and is_client_search(item):
        kind, item = "function_call", item | {"name": TOOL_SEARCH}
    if where in tools.search_results:
        kind, item = "function_call_output", item | {"output": tools.search_results[where]}
    if kind in ("function_call", "custom_tool_call"):
        call = _Call.read(item, where)
        call.name = namespace_prefix(call.namespace) + call.name
        call.arguments = call.arguments if kind == "function_call" else {CUSTOM_ARGUMENT: call.input}
        return {"role": "assistant", "content": "", "tool_calls": [call.as_call(call.call_id)]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        result = _CallOutput.read(item, where)
        text = result_text(result.output, f"{where}.output")
        return {"role": "tool", "content": text, "tool_call_id": result.call_id}
    if kind in TOOL_ITEMS or is_hosted(kind):
        return None
    if kind != "item_reference":
        raise ApiError(f"{where} has the type {kind!r:.100}, which is not supported.", f"{where}.type")
    # Earlier reasoning can be done without. Anything else would be history lost in silence.
    if str(item.get("id")).startswith("rs_"):
        return None
    message = f"{where} refers to a stored item, but {STATELESS} (in Vercel's AI SDK: store: false)."
    raise ApiError(message, where, code="unsupported_parameter")


def _append(messages: list[Json], message: Json) -> None:
    """One turn's reasoning, text and calls arrive as separate items, in that order."""
    last = messages[-1] if messages else {}
    same_turn = last.get("role") == message["role"] == "assistant" and "reasoning" not in message
    if not same_turn or (message["content"] and last["content"]):
        messages.append(message)
    else:
        last["content"] += message["content"]
        if "tool_calls" in message:
            last.setdefault("tool_calls", []).extend(message["tool_calls"])
