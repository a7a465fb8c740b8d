"""POST /v1/responses, stateless: its input items become a chat, and nothing is stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from thinkgate.server.api.chat_messages import CalledFunction, Message, text_of
from thinkgate.server.api.protocol import ConversationRequest, Effort, RequestModel
from thinkgate.server.api.responses.writer import ResponsesWriter
from thinkgate.server.api.structured_outputs import read_answer_format
from thinkgate.server.api.tools import read_tool_choice, read_tools
from thinkgate.server.errors import ApiError, Json, unsupported
from thinkgate.server.inputs.processor import process_conversation
from thinkgate.server.inputs.request import Conversation
from thinkgate.server.inputs.served_model import ServedModel

_STATELESS = "this server stores nothing, so send the whole conversation as input"


class _Text(RequestModel):
    format: Json | None = None


class _Reasoning(RequestModel):
    effort: Effort | None = None


class _FunctionCall(CalledFunction):
    call_id: str = ""


class _FunctionOutput(RequestModel):
    call_id: str = ""
    output: Any = None


class ResponsesRequest(ConversationRequest):
    refused: ClassVar[Mapping[str, str]] = {
        **ConversationRequest.refused,
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "prompt": _STATELESS,
        "background": "stream the response instead",
        "response_format": "send text.format",
    }

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning(effort=None)
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    truncation: Literal["auto", "disabled"] = "disabled"


def prepare(data: Json, model: ServedModel) -> ResponsesWriter:
    model.check_turns(data.get("input"), "input")
    body = ResponsesRequest.read(data)
    if body.n != 1:
        raise unsupported("n", "a response has one choice")
    if body.truncation == "auto":
        raise unsupported("truncation", "shorten the input yourself")
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    conversation = Conversation(
        instructions + _messages(body.input),
        tools=read_tools(body.tools),
        variables=body.chat_template_kwargs,
        effort=body.reasoning.effort,
        param="input",
    )
    options = replace(
        body.options(),
        answer=read_answer_format(body.text.format, "text.format", body.structured_outputs),
        tool_choice=read_tool_choice(body.tool_choice, body.parallel_tool_calls),
        max_tokens=body.max_output_tokens,
        max_tokens_param="max_output_tokens",
        logprobs=body.top_logprobs or (0 if "message.output_text.logprobs" in body.include else None),
    )
    processed = process_conversation(model, conversation, options)
    sampling = processed.requests[0].sampling
    echoed = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "text": {"format": body.text.format or {"type": "text"}},
        "tool_choice": body.tool_choice or "auto",
        "tools": body.tools,
    }
    return ResponsesWriter(model, processed, echoed)


def _messages(given: Any) -> list[Json]:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        raise ApiError(f"input must be a string or a list of items, got {given!r:.100}.", "input")
    messages: list[Json] = []
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise ApiError(f"input[{index}] must be an object, got {item!r:.100}.", f"input[{index}]")
        if message := _message(item, f"input[{index}]"):
            _append(messages, message)
    if not messages:
        raise ApiError("input holds no message.", "input")
    return messages


def _message(item: Json, where: str) -> Json | None:
    kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    if kind == "message":
        return Message.read(item, where).plain(where)
    if kind == "reasoning":
        text = text_of(item.get("content"), f"{where}.content") or text_of(
            item.get("summary"), f"{where}.summary"
        )
        return {"role": "assistant", "content": "", "reasoning": text} if text else None
    if kind == "function_call":
        call = _FunctionCall.read(item, where)
        return {"role": "assistant", "content": "", "tool_calls": [call.as_call(call.call_id)]}
    if kind == "function_call_output":
        result = _FunctionOutput.read(item, where)
        return {
            "role": "tool",
            "content": text_of(result.output, f"{where}.output"),
            "tool_call_id": result.call_id,
        }
    if kind != "item_reference":
        raise ApiError(f"{where} has the type {kind!r:.100}, which is not supported.", f"{where}.type")
    # Earlier reasoning can be done without. Anything else would be history lost in silence.
    if str(item.get("id")).startswith("rs_"):
        return None
    message = f"{where} refers to a stored item, but {_STATELESS} (in Vercel's AI SDK: store: false)."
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
