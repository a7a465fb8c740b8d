"""POST /v1/responses, stateless: its input items become a chat, and nothing is stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from thinkgate.server.api.conversation import ConversationRequest
from thinkgate.server.api.protocol import RequestModel, TokenLimit, checked_in_slices
from thinkgate.server.api.responses.items import STATELESS, read_items
from thinkgate.server.api.responses.tools import ToolSet
from thinkgate.server.api.responses.writer import ResponsesWriter
from thinkgate.server.api.structured_outputs import read_answer_format
from thinkgate.server.api.tools import read_tool_choice
from thinkgate.server.errors import Json, unsupported
from thinkgate.server.inputs.processor import process_conversation
from thinkgate.server.inputs.served_model import ServedModel


class _Text(RequestModel):
    format: Json | None = None


class ResponsesRequest(ConversationRequest):
    refused: ClassVar[Mapping[str, str]] = {
        **ConversationRequest.refused,
        "previous_response_id": STATELESS,
        "conversation": STATELESS,
        "prompt": STATELESS,
        "background": "stream the response instead",
        "response_format": "send text.format",
    }

    input: Any
    instructions: str | None = None
    max_output_tokens: TokenLimit = None
    text: _Text = _Text()
    include: list[str] = Field(default_factory=list, fail_fast=True)
    metadata: Annotated[dict[str, str], checked_in_slices(dict[str, str])] = Field(default_factory=dict)
    truncation: Literal["auto", "disabled"] = "disabled"


def prepare(data: Json, model: ServedModel) -> ResponsesWriter:
    body = ResponsesRequest.read_for(model, data, "input")
    if body.n != 1:
        raise unsupported("n", "a response has one choice")
    if body.truncation == "auto":
        raise unsupported("truncation", "shorten the input yourself")
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    tools = ToolSet(body.tools, body.input)
    conversation = replace(
        body.conversation(instructions + read_items(body.input), tools.definitions), param="input"
    )
    options = replace(
        body.conversation_options(model),
        answer=read_answer_format(body, body.text.format, "text.format"),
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
        "reasoning": {"effort": conversation.effort, "summary": None},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "text": {"format": body.text.format or {"type": "text"}},
        "tool_choice": body.tool_choice or "auto",
        "tools": body.tools,
    }
    return ResponsesWriter(model, processed, echoed, tools)
