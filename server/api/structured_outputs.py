"""Reads what a request asks of its answer: a response format, `structured_outputs`, or another server's field.

Only the envelope is checked here. Whether a schema, regex or grammar can be enforced is the compiler's call.
"""

from __future__ import annotations

import json
from typing import Any, Literal

from jsonschema import Draft4Validator, Draft202012Validator
from pydantic import Field

from thinkgate.grammar.constraints import (
    AnswerConstraint,
    Choice,
    Ebnf,
    JsonSchema,
    Regex,
    StructuralTag,
)
from thinkgate.server.api.protocol import GenerationRequest, RequestModel
from thinkgate.server.errors import ApiError, Json, unsupported
from thinkgate.server.inputs.request import AnswerFormat

_ANY_OBJECT = {"type": "object"}
_MAX_EMBEDDED_COMMAS = 200_000
# vLLM's choice of a library, which changes no constraint.
_HARMLESS_KEYS = ("backend", "_backend", "_backend_was_auto", "disable_fallback")
# The keys under which OpenAI's, Anthropic's and TGI's objects hold a schema, and the types of those objects.
_SCHEMA_KEYS = ("schema", "json_schema", "response_format", "function", "parameters", "input_schema", "value")
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")
_KEYWORDS = {*Draft202012Validator.VALIDATORS, *Draft4Validator.VALIDATORS} - {"type"}


class _Format(RequestModel):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]


class _Schema(RequestModel):
    schema_: Any = Field(alias="schema")


def read_answer_format(body: GenerationRequest) -> AnswerFormat:
    """Every route reads every spelling. One constraint that is sent in two fields counts once."""
    structured = body.structured_outputs
    for option in ("disable_additional_properties", "whitespace_pattern"):
        if getattr(structured, option):
            raise unsupported(f"structured_outputs.{option}")
    for key, value in (structured.model_extra or {}).items():
        if key not in _HARMLESS_KEYS and value is not False:
            advice = "its keys are json, json_object, regex, choice, grammar and structural_tag"
            raise unsupported(f"structured_outputs.{key:.100}", advice)
    answers = [
        _answer(given, param, any_whitespace=not structured.disable_any_whitespace)
        for param, given in _given(body).items()
        if given is not None
    ]
    for other in answers[1:]:
        if other.constraint != answers[0].constraint:
            first = answers[0].param
            message = f"An answer can have one constraint, but both {first} and {other.param} are set."
            raise ApiError(message, first)
    return answers[0] if answers else AnswerFormat()


def _given(body: GenerationRequest) -> dict[str, Any]:
    """Each field's constraint, or its JSON schema as it was sent, or None."""
    structured, tag_param = body.structured_outputs, "structured_outputs.structural_tag"
    tag = structured.structural_tag
    forms = {
        # Beside llama.cpp's `json_schema`, a bare `json_object` adds nothing.
        "response_format": None
        if body.json_schema and body.response_format == {"type": "json_object"}
        else body.response_format,
        "text.format": body.text.format,
        "output_config.format": body.output_config.format,
        "output_format": body.output_format,
    }
    return {
        "structured_outputs.json": structured.schema_,
        "structured_outputs.json_object": _ANY_OBJECT if structured.json_object else None,
        "structured_outputs.regex": None if structured.regex is None else Regex(structured.regex),
        "structured_outputs.choice": Choice(tuple(structured.choice)) if structured.choice else None,
        "structured_outputs.grammar": None if structured.grammar is None else Ebnf(structured.grammar),
        tag_param: None if tag is None else StructuralTag(json_text(tag, tag_param)),
        **{param: _read_format(form, param) for param, form in forms.items() if form},
        "json_schema": None if body.json_schema == "" else body.json_schema,
        "format": None
        if body.format in ("", "text")
        else _ANY_OBJECT
        if body.format == "json"
        else body.format,
        "grammar": Ebnf(body.grammar) if body.grammar else None,
        "ebnf": Ebnf(body.ebnf) if body.ebnf else None,
        "regex": Regex(body.regex) if body.regex else None,
    }


def _read_format(form: Json, param: str) -> Any:
    kind = _Format.read(form, param).type
    if kind == "text":
        return None
    if kind == "structural_tag":
        return StructuralTag(json_text(form, param))
    if kind == "json_object":
        return {key: form[key] for key in ("type", *_SCHEMA_KEYS) if form.get(key)}
    flat = "schema" in form or ("json_schema" not in form and param != "response_format")
    named, where = (form, param) if flat else (form.get("json_schema") or {}, f"{param}.json_schema")
    return {"schema": _Schema.read(named, where).schema_, "description": named.get("description")}


def _answer(given: Any, param: str, any_whitespace: bool) -> AnswerFormat:
    if isinstance(given, AnswerConstraint):
        return AnswerFormat(given, param)
    schema, description = unwrap_schema(given, param)
    return AnswerFormat(JsonSchema(json_text(schema, param), any_whitespace), param, description)


def unwrap_schema(value: Any, param: str = "schema") -> tuple[Any, str]:
    """The schema inside any wrappers, such as OpenAI's `{"name", "schema"}`, and the wrappers' description.

    Read as a schema, a wrapper would constrain nothing.
    """
    description = ""
    while True:
        value = json.loads(json_text(value, param)) if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value, description
        if value.get("type") not in _WRAPPER_TYPES or not _KEYWORDS.isdisjoint(value):
            _refuse_half_wrapped(value, param)
            return value, description
        inner = next((value[key] for key in _SCHEMA_KEYS if value.get(key) is not None), None)
        if inner is None:
            return _ANY_OBJECT if value.get("type") == "json_object" else value, description
        if isinstance(value.get("description"), str):
            description = description or value["description"]
        value = inner


def _refuse_half_wrapped(value: Json, param: str) -> None:
    """With a keyword left outside it, a wrapper would be read as a schema, and its own schema be ignored."""
    if (
        isinstance(value.get("name"), str)
        and isinstance(value.get("schema"), dict)
        and "properties" not in value
    ):
        stray = next(key for key in (*sorted(_KEYWORDS), "type") if key in value)
        raise ApiError(f"{param} has `{stray}` beside `name` and `schema`; move it into `schema`.", param)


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
