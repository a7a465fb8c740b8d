"""POST /v1/messages and /v1/messages/count_tokens."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from thinkgate.server.api.anthropic.blocks import AnthropicMessage, read_messages, read_system
from thinkgate.server.api.anthropic.tools import ToolSet
from thinkgate.server.api.anthropic.writer import MessagesWriter
from thinkgate.server.api.conversation import ConversationRequest
from thinkgate.server.api.protocol import RequestModel, Stops
from thinkgate.server.api.tokenize import MAX_COUNTED_TOKENS, conversation_tokens
from thinkgate.server.errors import OVERFLOW, ApiError, Json, too_long, unsupported
from thinkgate.server.inputs.processor import process_conversation
from thinkgate.server.inputs.request import Conversation, RequestOptions, ToolChoice
from thinkgate.server.inputs.served_model import ServedModel

# How the templates of GLM and Qwen are told to keep the thinking of earlier turns.
_KEEP_THINKING = {"clear_thinking": False, "preserve_thinking": True}
_UNCOUNTED = ", and counting stopped there"


class _ContextManagement(RequestModel):
    edits: list[Json] = Field(default_factory=list, fail_fast=True)

    def keeps_thinking(self) -> bool:
        return any(
            str(edit.get("type")).startswith("clear_thinking")
            and edit.get("keep") in ("all", {"type": "all"})
            for edit in self.edits
        )


class _ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesRequest(ConversationRequest):
    refused: ClassVar[Mapping[str, str]] = {
        **ConversationRequest.refused,
        "mcp_servers": "run the servers yourself, and send their tools",
        "container": "this server runs no code",
        "top_logprobs": "use /v1/chat/completions",
    }

    messages: list[AnthropicMessage] = Field(min_length=1, fail_fast=True)
    system: Any = ""
    max_tokens: Annotated[int, Field(ge=-1)] = -1
    """0 computes the prompt for the cache, and no reply. -1 is no limit."""
    stop_sequences: Stops = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    context_management: _ContextManagement = _ContextManagement()


def prepare(data: Json, model: ServedModel) -> MessagesWriter:
    try:
        body = MessagesRequest.read_for(model, data)
        conversation, options = _read(body, model)
    except ApiError as error:
        if error.code == OVERFLOW:  # It has more messages or tools than the context has tokens.
            raise _too_long(model, model.max_model_len, _UNCOUNTED) from None
        raise
    try:
        processed = process_conversation(model, conversation, options)
    except ApiError as error:
        raise _overflow(model, conversation, options) if error.code == OVERFLOW else error from None
    fills_context = len(processed.requests[0].prompt_token_ids) + body.max_tokens > model.max_model_len
    return MessagesWriter(model, processed, body.thinking.display == "omitted", fills_context)


def _overflow(model: ServedModel, conversation: Conversation, options: RequestOptions) -> ApiError:
    with suppress(ApiError):
        return _too_long(model, len(conversation_tokens(model, conversation, options)))
    return _too_long(model, max(MAX_COUNTED_TOKENS, 2 * model.max_model_len), _UNCOUNTED)


def _too_long(model: ServedModel, count: int, note: str = "") -> ApiError:
    """Anthropic's wording, from which Claude Code reads how much it must drop."""
    context = model.max_model_len
    return too_long(context, f"{count} tokens > {context - 1} maximum{note}", "messages")


def count_tokens(data: Json, model: ServedModel) -> Json:
    return {
        "input_tokens": len(conversation_tokens(model, *_read(MessagesRequest.read_for(model, data), model)))
    }


def _read(body: MessagesRequest, model: ServedModel) -> tuple[Conversation, RequestOptions]:
    if body.n != 1:
        raise unsupported("n", "a message has one choice")
    tools, choice = ToolSet(body.tools), _tool_choice(body.tool_choice)
    messages = read_system(body.system, "system", tools) + read_messages(body.messages, tools)
    if not messages:
        raise ApiError("messages holds no text.", "messages")
    for name in choice.names:
        tools.require(name)
    # One message may hold any number of results, and each becomes a turn.
    model.check_count(messages, "messages")
    conversation = body.conversation(messages, tools.definitions())
    model.check_count(list(conversation.tools), "tools")
    conversation = replace(
        conversation,
        variables=(_KEEP_THINKING if body.context_management.keeps_thinking() else {})
        | body.chat_template_kwargs,
        thinking_by_default=False,
        continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
    )
    if tools.removed and not choice.names:
        names = tuple(each.tool.name for each in conversation.tools if each.tool.name not in tools.removed)
        choice = replace(choice, names=names, mode=choice.mode if names else "none")
    options = body.conversation_options(model)
    stops = (*options.output.stops, *filter(None, body.stop_sequences))
    return conversation, replace(
        options,
        tool_choice=choice,
        max_tokens=None if body.max_tokens == -1 else max(body.max_tokens, 1),
        # Agents ask for tens of thousands of tokens, whatever the model's context is.
        clamp_max_tokens=True,
        output=replace(
            options.output, stops=stops, stream_calls=body.stream, prompt_only=body.max_tokens == 0
        ),
    )


def _tool_choice(choice: _ToolChoice) -> ToolChoice:
    if choice.type != "tool":
        mode: Literal["auto", "none", "required"] = "required" if choice.type == "any" else choice.type
        return ToolChoice(mode, (), not choice.disable_parallel_tool_use)
    if not choice.name:
        raise ApiError("tool_choice.name is required.", "tool_choice.name", code="missing_required_parameter")
    return ToolChoice("required", (choice.name,), parallel=False)
