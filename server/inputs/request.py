"""A request in terms that belong to no wire protocol. Each route fills in these records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from thinkgate.grammar.constraints import AnswerConstraint, Tool
from thinkgate.server.errors import Json
from thinkgate.server.inputs.image_marks import MarkedImages
from thinkgate.server.outputs.detokenizer import OutputOptions


@dataclass(frozen=True)
class AnswerFormat:
    constraint: AnswerConstraint | None = None
    param: str | None = None
    """The request field that set the constraint."""
    description: str = ""


@dataclass(frozen=True)
class ToolDefinition:
    tool: Tool
    """What the grammar enforces."""
    parameters: Json
    """The schema that the prompt shows."""
    description: str | None = None
    listed: bool = True
    """False for a tool that a search found: it can be called, but its definition stands in the search's result."""

    def for_template(self) -> Json:
        described = {} if self.description is None else {"description": self.description}
        function = {"name": self.tool.name, **described, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] = ()
    """The tools that may be called. Empty allows all."""
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    """What the chat template renders."""

    messages: list[Json]
    """As templates take them: the roles system, user, assistant and tool, text content, and `reasoning`."""
    tools: tuple[ToolDefinition, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    thinking: bool | None = None
    """Whether to think. A switch among `variables` wins over this, and this over `effort`."""
    effort: str | None = None
    thinking_by_default: bool | None = None
    """The protocol's default, for when neither the request nor the operator has said. None is the template's."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    param: str = "messages"
    """The request field that holds the messages."""
    images: MarkedImages | None = None
    """Those that the marks in the messages stand for."""


@dataclass(frozen=True)
class RequestOptions:
    """All of a request but its prompt. None leaves an option to the server's default."""

    model: str | None = None
    n: int = 1
    stream: bool = False
    seed: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Overrides of `SamplingDefaults`, by field."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    max_tokens: int | None = None
    clamp_max_tokens: bool = False
    """A limit that does not fit beside the prompt is lowered, and not refused."""
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    thinking_budget: int | None = None
    """-1 is no budget, whatever the effort."""
    budget_message: str | None = None
    early_exit: bool | None = None
    second_thoughts: bool | None = None
    max_tool_calls: int | None = None
    answer: AnswerFormat = AnswerFormat()
    tool_choice: ToolChoice = ToolChoice()
    show_schema: bool | None = None
    cache_salt: str = ""
    output: OutputOptions = field(default_factory=OutputOptions)
    max_tokens_param: str = "max_tokens"
    """This and the next are what the route calls those options, for error messages."""
    logprobs_param: str = "top_logprobs"
