"""The request fields that all routes share.

Null is unset and an unknown key is ignored. A known option that we cannot honour is refused, by name.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from thinkgate.server.api.refused import REFUSED, check_refused
from thinkgate.server.errors import ApiError, Json, unsupported
from thinkgate.server.inputs.request import RequestOptions
from thinkgate.server.outputs.detokenizer import OutputOptions

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_SLICE = 4096
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 1024
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )

    @classmethod
    def read(cls, data: Any, where: str = "") -> Self:
        """Validate `data`, which stands at the path `where` in the request."""
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors(include_url=False)[0]
        path = where + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
        param = path.removeprefix(".").removesuffix(".[key]")[:200]
        if error["type"] == "missing":
            raise ApiError(f"{param} is required.", param, code="missing_required_parameter")
        reason = "Input should be an object" if error["type"] == "model_type" else error["msg"]
        raise ApiError(f"{param} is not valid. {reason}, got {error['input']!r:.100}.", param)


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _minus_one_is_unset(value: Any) -> Any:
    return None if value == -1 else value


def checked_in_slices(mapping_type: Any) -> BeforeValidator:
    """Pydantic holds the GIL while it reports every bad entry of a mapping, so this stops at the first few."""
    adapter = TypeAdapter(mapping_type)

    def check(value: Any) -> Any:
        items = iter(value.items() if isinstance(value, dict) else ())
        while entries := dict(islice(items, _SLICE)):
            adapter.validate_python(entries)
        return value

    return BeforeValidator(check)


TokenLimit = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_minus_one_is_unset, int | None)]
"""-1 is llama.cpp's and Ollama's "no limit"."""
Stops = Annotated[
    list[Annotated[str, Field(max_length=_MAX_STOP_LENGTH)]],
    Field(max_length=_MAX_STOPS, fail_fast=True),
    BeforeValidator(_one_or_many, str | list[str]),
]
Budget = Annotated[int, Field(ge=-1)]
_LogitBias = dict[int, Annotated[float, Field(ge=-100, le=100, allow_inf_nan=False)]]


class StreamOptions(RequestModel):
    include_usage: bool = False


class StructuredOutputs(RequestModel):
    # Here an unknown key is a constraint under another name, so it is kept, to be refused.
    model_config = ConfigDict(extra="allow")

    schema_: Any = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = None
    json_object: bool = False
    structural_tag: Any = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None


class FormatConfig(RequestModel):
    format: Json | None = None


class OutputConfig(FormatConfig):
    effort: Effort | None = None


def _text_is_unset(value: Any) -> Any:
    return {} if isinstance(value, str) else value


class GenerationRequest(RequestModel):
    refused: ClassVar[Mapping[str, str]] = REFUSED
    """Options that must be absent or empty, each with what to do instead."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1)
    best_of: int | None = None
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Annotated[_LogitBias, checked_in_slices(_LogitBias)] = Field(default_factory=dict)
    min_tokens: int = Field(0, ge=0)
    stop: Stops = Field(default_factory=list)
    stop_token_ids: list[int] = Field(default_factory=list, max_length=1024, fail_fast=True)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    response_format: Json | None = None
    text: Annotated[FormatConfig, BeforeValidator(_text_is_unset)] = FormatConfig()
    """This and the next two are where Responses and Messages have their response format."""
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    json_schema: Any = None
    """This and the next four are llama.cpp's, SGLang's and Ollama's ways to set a constraint."""
    grammar: str = ""
    ebnf: str = ""
    regex: str = ""
    format: Any = None
    thinking_token_budget: Budget | None = None
    thinking_early_exit: bool | None = None
    second_thoughts: bool | None = None
    max_tool_calls: int | None = Field(None, ge=0)
    reasoning_budget_message: str | None = Field(None, max_length=1024)
    include_reasoning: bool = True
    cache_salt: str = Field("", max_length=1024)
    return_token_ids: bool = False
    return_token_details: bool = False

    @classmethod
    def read(cls, data: Json, where: str = "") -> Self:
        check_refused(data, cls.refused)
        body = super().read(data, where)
        if body.best_of not in (None, 1, body.n):
            raise unsupported("best_of", "ask for n choices and pick one")
        return body

    def options(self) -> RequestOptions:
        """The options that every route writes alike. A route adds its own with `replace`."""
        return RequestOptions(
            model=self.model,
            n=self.n,
            stream=self.stream,
            seed=self.seed,
            sampling={name: value for name in _SAMPLING if (value := getattr(self, name)) is not None},
            logit_bias=tuple(self.logit_bias.items()),
            min_tokens=self.min_tokens,
            stop_token_ids=tuple(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            thinking_budget=self.thinking_token_budget,
            budget_message=self.reasoning_budget_message,
            early_exit=self.thinking_early_exit,
            second_thoughts=self.second_thoughts,
            max_tool_calls=self.max_tool_calls,
            cache_salt=self.cache_salt,
            output=OutputOptions(
                stops=tuple(filter(None, self.stop)),
                keep_stop=self.include_stop_str_in_output,
                show_reasoning=self.include_reasoning,
                show_control_tokens=not self.skip_special_tokens,
            ),
        )
