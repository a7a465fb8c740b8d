"""POST /v1/messages and /v1/messages/count_tokens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from thinkgate.server.api.anthropic.blocks import AnthropicMessage, read_messages, read_system
from thinkgate.server.api.anthropic.writer import MessagesWriter
from thinkgate.server.api.conversation import ConversationRequest
from thinkgate.server.api.protocol import Effort, RequestModel, Stops, TokenLimit
from thinkgate.server.api.structured_outputs import read_answer_format
from thinkgate.server.api.tokenize import conversation_tokens
from thinkgate.server.api.tools import Function, distinct, is_hosted, unsupported_tool
from thinkgate.server.errors import ApiError, Json, unsupported
from thinkgate.server.inputs.processor import process_conversation
from thinkgate.server.inputs.request import Conversation, RequestOptions, ToolChoice, ToolDefinition
from thinkgate.server.inputs.served_model import ServedModel


class _OutputConfig(RequestModel):
    effort: Effort | None = None
    format: Json | None = None


class _ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesRequest(ConversationRequest):
    refused: ClassVar[Mapping[str, str]] = {
        **ConversationRequest.refused,
        "response_format": "send output_config.format",
        "mcp_servers": "run the servers yourself, and send their tools",
        "container": "this server runs no code",
        "top_logprobs": "use /v1/chat/completions",
    }

    messages: list[AnthropicMessage] = Field(min_length=1, fail_fast=True)
    system: Any = ""
    max_tokens: TokenLimit = None
    stop_sequences: Stops = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _OutputConfig = _OutputConfig()
    output_format: Json | None = None
    """The beta's name for `output_config.format`."""


def prepare(data: Json, model: ServedModel) -> MessagesWriter:
    body = MessagesRequest.read_for(model, data)
    processed = process_conversation(model, *_read(body, model))
    fills_context = len(processed.requests[0].prompt_token_ids) + (body.max_tokens or 0) > model.max_model_len
    return MessagesWriter(model, processed, body.thinking.display == "omitted", fills_context)


def count_tokens(data: Json, model: ServedModel) -> Json:
    return {
        "input_tokens": len(conversation_tokens(model, *_read(MessagesRequest.read_for(model, data), model)))
    }


def _read(body: MessagesRequest, model: ServedModel) -> tuple[Conversation, RequestOptions]:
    if body.n != 1:
        raise unsupported("n", "a message has one choice")
    messages = read_system(body.system, "system") + read_messages(body.messages)
    if not messages:
        raise ApiError("messages holds no text.", "messages")
    # One message may hold any number of results, and each becomes a turn.
    model.check_count(messages, "messages")
    conversation = body.conversation(messages, distinct(_tools(body.tools)))
    conversation = replace(
        conversation,
        effort=body.output_config.effort or conversation.effort,
        thinking_by_default=False,
        continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
    )
    form, param = body.output_config.format, "output_config.format"
    if form is None and body.output_format is not None:
        form, param = body.output_format, "output_format"
    options = body.conversation_options(model)
    stops = (*options.output.stops, *filter(None, body.stop_sequences))
    return conversation, replace(
        options,
        answer=read_answer_format(body, form, param),
        tool_choice=_tool_choice(body.tool_choice),
        max_tokens=body.max_tokens,
        # Agents ask for tens of thousands of tokens, whatever the model's context is.
        clamp_max_tokens=True,
        output=replace(options.output, stops=stops, stream_calls=body.stream),
    )


def _tools(given: list[Json]) -> Iterator[ToolDefinition]:
    for index, tool in enumerate(given):
        where = f"tools[{index}]"
        if tool.get("type") in (None, "custom"):
            yield Function.read(tool, where).definition(where)
        elif not is_hosted(tool["type"]):
            raise unsupported_tool(tool, where)


def _tool_choice(choice: _ToolChoice) -> ToolChoice:
    if choice.type != "tool":
        mode: Literal["auto", "none", "required"] = "required" if choice.type == "any" else choice.type
        return ToolChoice(mode, (), not choice.disable_parallel_tool_use)
    if not choice.name:
        raise ApiError("tool_choice.name is required.", "tool_choice.name", code="missing_required_parameter")
    return ToolChoice("required", (choice.name,), parallel=False)
