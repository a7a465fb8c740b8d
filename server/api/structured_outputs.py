"""Reads what a request asks of its answer: a response format or `structured_outputs`.

Only the envelope is checked here. Whether a schema, regex or grammar can be enforced is the compiler's call.
"""

from __future__ import annotations

import json
from typing import Any, Literal

from pydantic import Field

from thinkgate.grammar.constraints import (
    AnswerConstraint,
    Choice,
    Ebnf,
    JsonSchema,
    Regex,
    StructuralTag,
)
from thinkgate.server.api.protocol import RequestModel, StructuredOutputs
from thinkgate.server.errors import ApiError, Json, unsupported
from thinkgate.server.inputs.request import AnswerFormat

_ANY_OBJECT = {"type": "object"}


class _Format(RequestModel):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]


class _Schema(RequestModel):
    schema_: Any = Field(alias="schema")
    description: str = ""


def read_answer_format(form: Json | None, param: str, structured: StructuredOutputs) -> AnswerFormat:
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
    return answers[0] if answers else AnswerFormat()


def _format_answer(kind: str, form: Json, param: str, any_whitespace: bool) -> AnswerFormat:
    if kind == "structural_tag":
        return AnswerFormat(StructuralTag(json_text(form, param)), param)
    if kind == "json_object":
        return AnswerFormat(JsonSchema(json_text(_ANY_OBJECT, param), any_whitespace), param)
    flat = "schema" in form or param != "response_format"
    schema = (
        _Schema.read(form, param)
        if flat
        else _Schema.read(form.get("json_schema") or {}, f"{param}.json_schema")
    )
    return AnswerFormat(
        JsonSchema(json_text(schema.schema_, param), any_whitespace), param, schema.description
    )


def _structured_answers(given: StructuredOutputs) -> list[AnswerFormat]:
    any_whitespace = not given.disable_any_whitespace
    found: dict[str, AnswerConstraint] = {}
    if given.schema_ is not None:
        found["json"] = JsonSchema(json_text(given.schema_, "structured_outputs.json"), any_whitespace)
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
            json_text(given.structural_tag, "structured_outputs.structural_tag")
        )
    return [AnswerFormat(constraint, f"structured_outputs.{key}") for key, constraint in found.items()]


def json_text(value: Any, param: str) -> str:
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
