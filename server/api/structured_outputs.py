"""Reads what a request asks of its answer: a response format, `structured_outputs`, or another server's field.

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
from thinkgate.server.api.protocol import GenerationRequest, RequestModel, StructuredOutputs
from thinkgate.server.errors import ApiError, Json, unsupported
from thinkgate.server.inputs.request import AnswerFormat

_ANY_OBJECT = {"type": "object"}
_MAX_EMBEDDED_COMMAS = 200_000


class _Format(RequestModel):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]


class _Schema(RequestModel):
    schema_: Any = Field(alias="schema")
    description: str = ""


def read_answer_format(body: GenerationRequest, form: Json | None, param: str) -> AnswerFormat:
    """`form` is the route's own field, `param`: chat's `response_format`, or a flat one like `text.format`."""
    structured = body.structured_outputs
    for option in ("disable_additional_properties", "whitespace_pattern"):
        if getattr(structured, option):
            raise unsupported(f"structured_outputs.{option}")
    any_whitespace = not structured.disable_any_whitespace
    answers = _structured_answers(structured)
    # Beside llama.cpp's `json_schema`, a bare `json_object` adds nothing.
    is_redundant = form == {"type": "json_object"} and bool(body.json_schema)
    if form and not is_redundant and (kind := _Format.read(form, param).type) != "text":
        answers.append(_format_answer(kind, form, param, any_whitespace))
    answers += _top_level_answers(body, any_whitespace)
    if len(answers) > 1:
        first, second = answers[0].param, answers[1].param
        raise ApiError(f"An answer can have one constraint, but both {first} and {second} are set.", first)
    return answers[0] if answers else AnswerFormat()


def _format_answer(kind: str, form: Json, param: str, any_whitespace: bool) -> AnswerFormat:
    if kind == "structural_tag":
        return AnswerFormat(StructuralTag(json_text(form, param)), param)
    if kind == "json_object":
        schema = form.get("schema") or _unwrapped(form.get("json_schema")) or _ANY_OBJECT
        return AnswerFormat(JsonSchema(json_text(schema, param), any_whitespace), param)
    flat = "schema" in form or param != "response_format"
    named = (
        _Schema.read(form, param)
        if flat
        else _Schema.read(form.get("json_schema") or {}, f"{param}.json_schema")
    )
    return AnswerFormat(JsonSchema(json_text(named.schema_, param), any_whitespace), param, named.description)


def _top_level_answers(body: GenerationRequest, any_whitespace: bool) -> list[AnswerFormat]:
    found: dict[str, AnswerConstraint] = {}
    if body.json_schema not in (None, ""):
        found["json_schema"] = JsonSchema(
            json_text(_unwrapped(body.json_schema), "json_schema"), any_whitespace
        )
    if body.format not in (None, "", "text"):
        schema = _ANY_OBJECT if body.format == "json" else body.format
        found["format"] = JsonSchema(json_text(schema, "format"), any_whitespace)
    found |= {name: Ebnf(text) for name, text in (("grammar", body.grammar), ("ebnf", body.ebnf)) if text}
    if body.regex:
        found["regex"] = Regex(body.regex)
    return [AnswerFormat(constraint, key) for key, constraint in found.items()]


def _unwrapped(schema: Any) -> Any:
    """OpenAI's `{"name", "schema"}`, read as a schema, would constrain nothing."""
    is_wrapper = isinstance(schema, dict) and schema.keys() <= {"name", "description", "strict", "schema"}
    return schema.get("schema", schema) if is_wrapper else schema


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
    check_embedded_size(value, param)
    try:
        value = json.loads(value) if isinstance(value, str) else value
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (ValueError, RecursionError) as error:
        raise ApiError(f"{param} is not valid JSON: {error}.", param) from None
    if not isinstance(value, dict | bool):
        raise ApiError(f"{param} must hold a JSON object, got {text:.100}.", param)
    return text


def check_embedded_size(value: Any, param: str) -> None:
    """JSON inside a string has passed none of the body's limits, and parsing it holds the GIL."""
    if isinstance(value, str) and value.count(",") > _MAX_EMBEDDED_COMMAS:
        message = f"{param} is JSON text with over {_MAX_EMBEDDED_COMMAS:,} commas; send it as an object."
        raise ApiError(message, param)
