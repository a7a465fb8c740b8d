"""Validates a finished answer against a JSON schema: strict JSON, then jsonschema.

jsonschema is told four things: patterns are ECMA-262's, known formats are asserted, `multipleOf` is decimal
arithmetic, and `nullable` admits null. Nothing here bounds time; the worker process that runs it does.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import jsonschema
import referencing
from jsonschema import ValidationError

from thinkgate.grammar.ir.regex_lowering import pattern
from thinkgate.grammar.ir.regex_parser import PatternError, parse
from thinkgate.grammar.json_pointer import pointer
from thinkgate.grammar.json_schema.dialects import DIALECTS, Dialect
from thinkgate.grammar.json_schema.document import NULLABLE, Document
from thinkgate.grammar.json_schema.findings import shorten, show
from thinkgate.grammar.json_schema.normal_form import exact
from thinkgate.grammar.json_schema.string_formats import FORMATS, REGEX_FORMAT, format_pattern
from thinkgate.grammar.strict_json import strict_json

Errors = Iterator[ValidationError]


class Validator:
    def __init__(self, document: Document) -> None:
        kind = _validator_class(document.dialect, document.keywords, document.lone_reference)
        self._validator = kind(document.schema, registry=referencing.Registry())

    def violation(self, text: str) -> str | None:
        try:
            value = strict_json(text)
        except ValueError as error:
            return f"it is not strict JSON: {shorten(str(error), 200)}"
        failure = next(self._validator.iter_errors(value), None)
        if failure is None:
            return None
        location = shorten(pointer("#", *failure.absolute_path), 200)
        return (
            f"the value at {location} fails `{failure.validator or 'false'}`: {shorten(failure.message, 200)}"
        )


@cache
def _validator_class(dialect: Dialect, keywords: frozenset[str], lone_reference: bool) -> Any:
    checks = {**DIALECTS["07"].validator.VALIDATORS, **dialect.validator.VALIDATORS}
    checks = {keyword: check for keyword, check in checks.items() if keyword in keywords}
    # Draft 4's `exclusiveMaximum` is a flag on `maximum`, which draft 7's check would take for a bound.
    checks = {keyword: check for keyword, check in checks.items() if keyword not in dialect.companions}
    checks |= {"pattern": _pattern, "format": _format, "multipleOf": _multiple_of}
    checks |= {"patternProperties": _pattern_properties, "additionalProperties": _additional_properties}

    def own_keywords(schema: Any) -> Any:
        return [("$ref", schema["$ref"])] if lone_reference and "$ref" in schema else schema.items()

    def applicable(schema: Any) -> Any:
        return [(NULLABLE, True)] if schema.get(NULLABLE) is True else own_keywords(schema)

    def unless_null(validator: Any, flag: Any, value: Any, schema: Any) -> Errors:
        for keyword, wanted in own_keywords(schema) if flag is True and value is not None else ():
            for error in checks[keyword](validator, wanted, value, schema) or () if keyword in checks else ():
                error.validator = error.validator if isinstance(error.validator, str | None) else keyword
                yield error

    stock = dialect.validator
    return jsonschema.validators.create(
        stock.META_SCHEMA,
        checks | {NULLABLE: unless_null},
        type_checker=stock.TYPE_CHECKER,
        id_of=stock.ID_OF,
        applicable_validators=applicable,
    )


def _pattern(validator: Any, source: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not pattern(source).matches(value):
        yield ValidationError(f"{show(value)} does not match {show(source)}")


def _format(validator: Any, name: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and name in FORMATS and not format_pattern(name).matches(value):
        yield ValidationError(f"{show(value)} is not a {name}")
    if isinstance(value, str) and name == REGEX_FORMAT:
        try:
            parse(value, ecma_only=True)
        except PatternError as error:
            yield ValidationError(f"{show(value)} is not a regular expression: {error}")


def _multiple_of(validator: Any, divisor: float, value: Any, schema: Any) -> Errors:
    if validator.is_type(value, "number") and exact(value) % exact(divisor):
        yield ValidationError(f"{value} is not a multiple of {divisor}")


def _pattern_properties(validator: Any, schemas: dict[str, Any], value: Any, schema: Any) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for source, inner in schemas.items():
            if pattern(source).matches(key):
                yield from validator.descend(value[key], inner, path=key, schema_path=source)


def _additional_properties(validator: Any, inner: Any, value: Any, schema: Any) -> Errors:
    named, sources = schema.get("properties", ()), schema.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key in named or any(pattern(source).matches(key) for source in sources):
            continue
        if inner is False:
            yield ValidationError(f"the property {show(key)} is not allowed")
        else:
            yield from validator.descend(value[key], inner, path=key)
