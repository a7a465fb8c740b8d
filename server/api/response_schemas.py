"""The shapes of the routes' responses, for `/openapi.json`.

The writers build plain dicts, which is faster. A test holds what they write to these shapes.
"""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, Field

from thinkgate.reasoning.tracker import ReasoningEnd
from thinkgate.server.errors import Json
from thinkgate.server.outputs.events import FinishReason


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(BaseModel):
    error: ErrorDetail
    type: Literal["error"] | None = Field(None, description="Under /v1/messages alone.")


class OverruledValue(BaseModel):
    """A value that the constraint forced against the model's evident wish."""

    path: str = Field(description="A JSON Pointer into the content, or into the call's arguments.")
    wanted: str = Field(description="The start of what the model was about to write.")
    call: int | None = Field(description="The index of the tool call, if the value is an argument.")


class _Ending(BaseModel):
    reasoning_cut: bool = Field(description="The server ended the reasoning, and not the model.")
    reasoning_end_reason: ReasoningEnd | None
    second_thoughts: int = Field(description="How often the model went back to think again.")
    second_reasoning: str | None = Field(description="What it thought then, unless reasoning is hidden.")
    overruled: list[OverruledValue]


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens", "trial_tokens"], int]


class _Reasoned(BaseModel):
    reasoning: str | None = None
    reasoning_content: str | None = Field(None, description="The reasoning, with --reasoning-field.")


class ToolCall(BaseModel):
    id: str
    type: Literal["function", "custom"]
    function: dict[Literal["name", "arguments"], str] | None = None
    custom: dict[Literal["name", "input"], str] | None = None


class AssistantMessage(_Reasoned):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: list[ToolCall] | None = None


class _Choice(_Ending):
    index: int
    finish_reason: FinishReason = Field(description="With length, the answer is cut and must not be parsed.")
    logprobs: Json | None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    token_details: list[Json] | None = None
    speculation: dict[Literal["drafted", "accepted"], int] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage


class CompletionChoice(_Choice, _Reasoned):
    text: str


class _Choices(BaseModel):
    id: str
    created: int
    model: str
    usage: Usage


class ChatCompletion(_Choices):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] | None = None


class Completion(_Choices):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Response(_Ending):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[Json] = Field(description="OpenAI's items: reasoning, and then a message or calls.")
    error: None
    incomplete_details: dict[Literal["reason"], str] | None
    usage: Json
    store: Literal[False]
    instructions: str | None
    max_output_tokens: int | None
    max_tool_calls: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    reasoning: Json
    temperature: float
    top_p: float
    text: Json
    tool_choice: Any
    tools: list[Json]
    truncation: Literal["auto", "disabled"]


class MessagesResponse(_Ending):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json] = Field(description="Anthropic's blocks: thinking, text and tool_use.")
    stop_reason: Literal[
        "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
    ]
    stop_sequence: str | None
    usage: Json


class TokenCount(BaseModel):
    input_tokens: int
    object: Literal["response.input_tokens"] | None = Field(None, description="On Responses alone.")


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(BaseModel):
    prompt: str


class Finding(BaseModel):
    keyword: str
    path: str
    reason: str | None


class SchemaReport(BaseModel):
    served: bool
    error: str | None
    backend: str | None
    compile_ms: float
    masked: list[Finding]
    checked_afterwards: list[Finding]
    refused: list[Finding]
    annotations: list[Finding]
    readings: list[Finding] = Field(
        description="How each malformed part of a tool that is not strict was read."
    )


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_input_tokens: int
    max_tokens: int


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]
    has_more: bool
    first_id: str
    last_id: str


class Health(BaseModel):
    status: Literal["ready", "alive"]


class Version(BaseModel):
    version: str
