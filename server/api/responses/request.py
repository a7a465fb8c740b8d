"""POST /v1/responses, stateless: its input items become a chat, and nothing is stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from thinkgate.server.api.conversation import ConversationRequest
from thinkgate.server.api.protocol import TokenLimit, checked_in_slices
from thinkgate.server.api.responses.items import STATELESS, read_items
from thinkgate.server.api.responses.tools import ToolSet
from thinkgate.server.api.responses.truncation import truncated
from thinkgate.server.api.responses.writer import ResponsesWriter, StreamedOverflow
from thinkgate.server.api.tokenize import conversation_tokens
from thinkgate.server.api.tools import read_tool_choice
from thinkgate.server.errors import OVERFLOW, ApiError, Json, unsupported
from thinkgate.server.inputs.processor import process_conversation
from thinkgate.server.inputs.request import Conversation, RequestOptions
from thinkgate.server.inputs.served_model import ServedModel


class ResponsesRequest(ConversationRequest):
    refused: ClassVar[Mapping[str, str]] = {
        **ConversationRequest.refused,
        "previous_response_id": STATELESS,
        "conversation": STATELESS,
        "prompt": STATELESS,
        "background": "stream the response instead",
    }

    input: Any
    instructions: str | None = None
    max_output_tokens: TokenLimit = None
    include: list[str] = Field(default_factory=list, fail_fast=True)
    metadata: Annotated[dict[str, str], checked_in_slices(dict[str, str])] = Field(default_factory=dict)
    truncation: Literal["auto", "disabled"] = "disabled"


def prepare(data: Json, model: ServedModel) -> ResponsesWriter:
    try:
        return _prepare(ResponsesRequest.read_for(model, data, "input"), model)
    except ApiError as error:
        if error.code == OVERFLOW and data.get("stream") is True:
            raise StreamedOverflow(error, model) from None
        raise


def count_tokens(data: Json, model: ServedModel) -> Json:
    conversation, options, _ = _read(ResponsesRequest.read_for(model, data, "input"), model)
    count = len(conversation_tokens(model, conversation, options))
    return {"object": "response.input_tokens", "input_tokens": count}


def _read(body: ResponsesRequest, model: ServedModel) -> tuple[Conversation, RequestOptions, ToolSet]:
    if body.n != 1:
        raise unsupported("n", "a response has one choice")
    tools = ToolSet(model, body.tools, body.input)
    instructions: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    messages = instructions + read_items(body.input, tools)
    options = replace(
        body.conversation_options(model),
        tool_choice=read_tool_choice(body.tool_choice, body.parallel_tool_calls, tools.has_search),
        max_tokens=body.max_output_tokens,
        max_tokens_param="max_output_tokens",
        clamp_max_tokens=body.truncation == "auto",
        logprobs=body.top_logprobs or (0 if "message.output_text.logprobs" in body.include else None),
    )
    called = [call["function"]["name"] for message in messages for call in message.get("tool_calls", ())]
    definitions = tools.definitions([*called, *options.tool_choice.names])
    conversation = replace(body.conversation(messages, definitions), param="input")
    if body.truncation == "auto":
        conversation = truncated(model, conversation, options)
    return conversation, options, tools


def _prepare(body: ResponsesRequest, model: ServedModel) -> ResponsesWriter:
    conversation, options, tools = _read(body, model)
    processed = process_conversation(model, conversation, options)
    sampling = processed.requests[0].sampling
    echoed = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "max_tool_calls": body.max_tool_calls,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": conversation.effort, "summary": None},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "text": {"format": body.text.format or {"type": "text"}},
        "tool_choice": body.tool_choice or "auto",
        "tools": body.tools,
        "truncation": body.truncation,
    }
    return ResponsesWriter(model, processed, echoed, tools)
