"""POST /v1/chat/completions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from thinkgate.server.api.chat_messages import Message, read_chat_messages
from thinkgate.server.api.conversation import ConversationRequest
from thinkgate.server.api.custom_tools import CustomInput
from thinkgate.server.api.logprobs import ScoredToken, logprob_entries
from thinkgate.server.api.protocol import TokenLimit
from thinkgate.server.api.tools import distinct, read_tool, read_tool_choice
from thinkgate.server.api.writer import ChoicesWriter, to_json
from thinkgate.server.errors import ApiError, Json, unsupported
from thinkgate.server.inputs.processor import process_conversation
from thinkgate.server.inputs.request import Conversation, RequestOptions
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.outputs.events import Delta, ToolCall, Usage
from thinkgate.server.outputs.processor import ProcessedRequest


class ChatCompletionRequest(ConversationRequest):
    refused: ClassVar[Mapping[str, str]] = {
        **ConversationRequest.refused,
        "audio": "this server writes text alone",
        "moderation": "leave it out",
        "functions": "send tools",
        "function_call": "send tool_choice",
        "chat_template": "start the server with --chat-template",
        "documents": "put them in a message",
        "echo": "leave it out",
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    logprobs: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    modalities: list[str] = Field(default_factory=list, fail_fast=True)
    web_search_options: Json | None = None


def prepare(data: Json, model: ServedModel) -> ChatWriter:
    body = ChatCompletionRequest.read_for(model, data)
    return ChatWriter(model, body, process_conversation(model, *read_chat(body, model)))


def read_chat(body: ChatCompletionRequest, model: ServedModel) -> tuple[Conversation, RequestOptions]:
    if set(body.modalities) - {"text"}:
        raise unsupported("modalities", "this server writes text alone")
    if body.web_search_options is not None:
        raise unsupported("web_search_options", "give the model a search tool")
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.continue_final_message and body.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt cannot both be true."
        raise ApiError(message, "continue_final_message")
    tools = distinct(read_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools))
    conversation = replace(
        body.conversation(read_chat_messages(body.messages), tools),
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=body.continue_final_message,
    )
    options = replace(
        body.conversation_options(model),
        tool_choice=read_tool_choice(body.tool_choice, body.parallel_tool_calls),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        max_tokens_param="max_completion_tokens" if body.max_completion_tokens else "max_tokens",
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    return conversation, options


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatCompletionRequest, processed: ProcessedRequest) -> None:
        super().__init__(model, body, processed)
        self._custom_names = {
            tool.get("custom", tool)["name"] for tool in body.tools if tool.get("type") == "custom"
        }
        self._custom_inputs: dict[int, CustomInput] = {}
        """For each choice's latest call."""

    def stream_start(self) -> str:
        """Clients need the role once: never sent, they fail, and sent again, they concatenate it."""
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        chunks = [self._chunk({"index": index, **first}) for index in range(len(self.processed.requests))]
        if prompt := self._prompt_field():
            chunks[0] = chunks[0].removesuffix("}\n\n") + f",{to_json(prompt)[1:]}\n\n"
        return "".join(chunks)

    def full_response(self, choices: Sequence[Delta], usage: Usage) -> Json:
        return super().full_response(choices, usage) | self._prompt_field()

    def _prompt_field(self) -> Json:
        """vLLM has the prompt's ids beside `choices`, and in a stream's first chunk."""
        ids = self.processed.requests[0].prompt_token_ids
        return {"prompt_token_ids": ids} if self._body.return_token_ids else {}

    def stream_delta(self, delta: Delta) -> str:
        if delta.calls or delta.finish or self._per_token or bool(delta.reasoning) == bool(delta.content):
            return super().stream_delta(delta)
        # Nearly every chunk is one piece of text. Formatting it by hand is several times faster than encoding it.
        text = to_json(delta.reasoning or delta.content)
        names = self._model.settings.reasoning_fields if delta.reasoning else ("content",)
        change = ",".join([f'"{name}":{text}' for name in names])
        choice = f'{{"index":{delta.index},"delta":{{{change}}},"logprobs":null,"finish_reason":null}}'
        return f"{self._chunk_start}{choice}]}}\n\n"

    def _text(self, delta: Delta, streamed: bool) -> Json:
        names = self._model.settings.reasoning_fields
        if not streamed:
            # An empty answer is still an answer. Null says that the model called a tool or never got to one.
            content = delta.content or ("" if delta.finish == "stop" else None)
            message: Json = {"role": "assistant", "content": content, "refusal": None}
            message |= dict.fromkeys(names, delta.reasoning or None)
            if delta.calls:
                message["tool_calls"] = [self._call(delta.index, call) for call in delta.calls]
            return {"message": message}
        change: Json = dict.fromkeys(names, delta.reasoning) if delta.reasoning else {}
        if delta.content:
            change["content"] = delta.content
        if delta.calls:
            change["tool_calls"] = [
                {"index": call.index} | self._call(delta.index, call) for call in delta.calls
            ]
        return {"delta": change}

    def _logprobs_of(self, delta: Delta, scored: list[ScoredToken]) -> Json:
        return {"content": logprob_entries(scored, self._model.vocabulary.pieces), "refusal": None}

    def _call(self, choice: int, call: ToolCall) -> Json:
        """Clients concatenate whatever is repeated, so the id and the name come in a call's first piece alone."""
        kind, fields = "function", {"arguments": call.arguments}
        if call.name in self._custom_names:
            if call.starts:
                self._custom_inputs[choice] = CustomInput()
            kind, fields = "custom", {"input": self._custom_inputs[choice].feed(call.arguments)}
        return (
            {"id": call.id, "type": kind, kind: {"name": call.name, **fields}}
            if call.starts
            else {kind: fields}
        )
