"""The request fields that chat, Responses and Messages share, with every server's way to switch thinking."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, BeforeValidator, Field

from thinkgate.server.api.image_parts import take_images
from thinkgate.server.api.protocol import Budget, Effort, GenerationRequest, RequestModel
from thinkgate.server.api.structured_outputs import read_answer_format
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.image_marks import MarkedImages
from thinkgate.server.inputs.request import Conversation, RequestOptions, ToolDefinition
from thinkgate.server.inputs.served_model import ServedModel

T = TypeVar("T")


class Thinking(RequestModel):
    """Anthropic's settings for thinking, which DeepSeek and Z.ai use as well."""

    type: Literal["enabled", "disabled", "adaptive", "auto", "between_tools"] | None = None
    budget_tokens: Budget | None = None
    display: str | None = None


class Reasoning(RequestModel):
    """The Responses API's settings for reasoning, with OpenRouter's additions."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool = False


def _as_thinking(value: Any) -> Any:
    value = ("enabled" if value else "disabled") if isinstance(value, bool) else value
    return {"type": value} if isinstance(value, str) else value


def _as_reasoning(value: Any) -> Any:
    return (
        {"enabled": value}
        if isinstance(value, bool)
        else {"effort": value}
        if isinstance(value, str)
        else value
    )


_ReasoningOrShorthand = Annotated[Reasoning, BeforeValidator(_as_reasoning, Reasoning | bool | Effort)]


class ConversationRequest(GenerationRequest):
    tools: list[Json] = Field(default_factory=list, fail_fast=True)
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    tool_stream: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    chat_template_kwargs: Json = Field(default_factory=dict)
    show_schema: bool | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking: Annotated[Thinking, BeforeValidator(_as_thinking, Thinking | bool | str)] = Thinking()
    reasoning: _ReasoningOrShorthand = Reasoning()
    think: _ReasoningOrShorthand = Reasoning()
    """Ollama's: a switch or an effort."""
    thinking_budget: Budget | None = Field(
        None,
        validation_alias=AliasChoices(
            "thinking_budget", "thinking_budget_tokens", "reasoning_budget", "reasoning_budget_tokens"
        ),
    )
    _images: MarkedImages | None = None

    @classmethod
    def read_for(cls, model: ServedModel, data: Json, messages_param: str = "messages") -> Self:
        for param in (messages_param, "tools"):
            model.check_count(data.get(param), param)
        images = take_images(model, data, messages_param)
        body = cls.read(data)
        body._images = images
        return body

    def conversation(self, messages: list[Json], tools: tuple[ToolDefinition, ...]) -> Conversation:
        effort = _first(self.reasoning_effort, self.reasoning.effort, self.think.effort)
        effort = _first(self.output_config.effort, effort)
        return Conversation(
            messages, tools, self.chat_template_kwargs, self._switch(), effort, images=self._images
        )

    def conversation_options(self, model: ServedModel) -> RequestOptions:
        options = self.options()
        stream_calls = self.stream and _first(self.tool_stream, model.settings.tool_stream)
        budgets = (self.thinking_budget, self.thinking.budget_tokens, self.reasoning.max_tokens)
        return replace(
            options,
            answer=read_answer_format(self),
            show_schema=self.show_schema,
            thinking_budget=_first(self.thinking_token_budget, *budgets),
            output=replace(
                options.output,
                stream_calls=bool(stream_calls),
                show_reasoning=self.include_reasoning and not self.reasoning.exclude,
            ),
        )

    def _switch(self) -> bool | None:
        switches = {
            "enable_thinking": self.enable_thinking,
            "thinking": None if self.thinking.type is None else self.thinking.type != "disabled",
            "think": self.think.enabled,
            "reasoning.enabled": self.reasoning.enabled,
        }
        params = {value: name for name, value in switches.items() if value is not None}
        if len(params) > 1:
            message = f"{params[True]} switches thinking on and {params[False]} switches it off; send one."
            raise ApiError(message, params[False])
        return next(iter(params), None)


def _first(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)
