"""Reads what a request asks of its answer: a response format, `structured_outputs`, tools and their choice.

Only the envelope is checked here. Whether a schema, regex or grammar can be enforced is the compiler's call.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from thinkgate.grammar.constraints import (
    AnswerConstraint,
    Choice,
    Ebnf,
    JsonSchema,
    Regex,
    StructuralTag,
    Tool,
    ToolUse,
)
from thinkgate.server.api.protocol import ConversationRequest, RequestModel, StructuredOutputs
from thinkgate.server.errors import ApiError, Json, unsupported

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Answer:
    constraint: AnswerConstraint | None = None
    param: str | None = None
    description: str = ""


class _Format(RequestModel):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]


class _Schema(RequestModel):
    schema_: Any = Field(alias="schema")
    description: str = ""


class _Function(RequestModel):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: Json | None = None


class _AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json] = Field(min_length=1)


def read_answer_format(form: Json | None, param: str, structured: StructuredOutputs) -> Answer:
    """`form` is chat's `response_format`, or the flat `text.format` of Responses."""
    for option in ("disable_additional_properties", "whitespace_pattern"):
        if getattr(structured, option):
            raise unsupported(f"structured_outputs.{option}")
    answers = _structured_answers(structured)
    if form and (kind := _Format.read(form, param).type) != "text":
        answers.append(_format_answer(kind, form, param, not structured.disable_any_whitespace))
    if len(answers) > 1:
        first, second = answers[0].param, answers[1].param
        raise ApiError(f"An answer can have one constraint, but both {first} and {second} are set.", first)
    return answers[0] if answers else Answer()


def _format_answer(kind: str, form: Json, param: str, any_whitespace: bool) -> Answer:
    if kind == "structural_tag":
        return Answer(StructuralTag(_as_text(form, param)), param)
    if kind == "json_object":
        return Answer(JsonSchema(_as_text(_ANY_OBJECT, param), any_whitespace), param)
    flat = "schema" in form or param != "response_format"
    schema = (
        _Schema.read(form, param)
        if flat
        else _Schema.read(form.get("json_schema") or {}, f"{param}.json_schema")
    )
    return Answer(JsonSchema(_as_text(schema.schema_, param), any_whitespace), param, schema.description)


def _structured_answers(given: StructuredOutputs) -> list[Answer]:
    any_whitespace = not given.disable_any_whitespace
    found: dict[str, AnswerConstraint] = {}
    if given.schema_ is not None:
        found["json"] = JsonSchema(_as_text(given.schema_, "structured_outputs.json"), any_whitespace)
    if given.json_object:
        found["json_object"] = JsonSchema(json.dumps(_ANY_OBJECT), any_whitespace)
    if given.regex is not None:
        found["regex"] = Regex(given.regex)
    if given.choice is not None:
        found["choice"] = Choice(tuple(given.choice))
    if given.grammar is not None:
        found["grammar"] = Ebnf(given.grammar)
    if given.structural_tag is not None:
        found["structural_tag"] = StructuralTag(
            _as_text(given.structural_tag, "structured_outputs.structural_tag")
        )
    return [Answer(constraint, f"structured_outputs.{key}") for key, constraint in found.items()]


def _as_text(value: Any, param: str) -> str:
    """A schema or tag, which vLLM's clients may send as JSON text, serialized one way for the cache."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (ValueError, RecursionError) as error:
        raise ApiError(f"{param} is not valid JSON: {error}.", param) from None
    if not isinstance(value, dict | bool):
        raise ApiError(f"{param} must hold a JSON object, got {text:.100}.", param)
    return text


def read_tools(given: list[Json]) -> list[Json]:
    """Chat's nested tools or the flat ones of Responses, in the shape that templates show to the model."""
    functions: dict[str, Json] = {}
    for index, tool in enumerate(given):
        where = f"tools[{index}]"
        if tool.get("type") not in (None, "function"):
            message = f"{where} has the type {tool['type']!r}; only function tools are supported."
            raise ApiError(message, f"{where}.type", code="unsupported_parameter")
        nested = "function" in tool
        function = (
            _Function.read(tool["function"], f"{where}.function") if nested else _Function.read(tool, where)
        )
        if function.name in functions:
            raise ApiError(f"Two tools are named {function.name!r}; give each a name of its own.", where)
        described = {} if function.description is None else {"description": function.description}
        parameters = function.parameters or _NO_ARGUMENTS
        functions[function.name] = {"name": function.name, **described, "parameters": parameters}
    return [{"type": "function", "function": function} for function in functions.values()]


def read_tool_use(
    body: ConversationRequest, tools: list[Json], answer: Answer, call_format: str
) -> ToolUse | None:
    mode, names, named = _read_choice(body.tool_choice)
    if not tools:
        if mode == "required" or names:
            raise ApiError("tool_choice asks for a call, but the request has no tools.", "tool_choice")
        return None
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    for name in names:
        if name not in schemas:
            message = f"tool_choice names {name!r}, which is not one of the tools ({', '.join(schemas)})."
            raise ApiError(message, "tool_choice")
    callable_ = tuple(
        Tool(name, _as_text(schemas[name], "tools")) for name in dict.fromkeys(names or schemas)
    )
    return ToolUse(call_format, callable_, mode, body.parallel_tool_calls and not named, answer.constraint)


def _read_choice(choice: Any) -> tuple[Literal["none", "auto", "required"], list[str], bool]:
    """The mode, the tools that it is narrowed to, and whether it asks for exactly one call."""
    if choice is None or choice in ("none", "auto", "required"):
        return choice or "auto", [], False
    kind = choice.get("type", "function") if isinstance(choice, dict) else None
    if kind == "function":
        return "required", [_name(choice)], True
    if kind == "allowed_tools":
        allowed = _AllowedTools.read(choice.get("allowed_tools", choice), "tool_choice")
        return allowed.mode, [_name(tool) for tool in allowed.tools], False
    message = f"tool_choice must be none, auto, required, a function or allowed_tools, got {choice!r:.100}."
    raise ApiError(message, "tool_choice")


def _name(tool: Json) -> str:
    return _Function.read(tool.get("function", tool), "tool_choice").name
