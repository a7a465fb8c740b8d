"""Says in plain words what a place in a schema needs, for the model to read.

These are hints. Keywords that are hard to say are left out, and the work is bounded whatever the schema.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from thinkgate.grammar.json_pointer import resolve_pointer
from thinkgate.grammar.pattern_words import in_words

Schema = dict[str, Any]

FORMATS = {
    "date": "a date in the form YYYY-MM-DD",
    "time": "a 24-hour time in the form HH:MM:SS, followed by Z or an offset such as +01:00",
    "date-time": "a date and 24-hour time in the form YYYY-MM-DDTHH:MM:SS, followed by Z or an offset such as +01:00",
    "duration": "an ISO 8601 duration, such as P3D for 3 days or PT1H20M for 1 hour and 20 minutes",
    "email": "an email address in the form name@domain",
    "hostname": "a bare host name, with no scheme, port or path",
    "ipv4": "an IPv4 address of four numbers with dots, and no port",
    "ipv6": "an IPv6 address, with no brackets or port",
    "uuid": "a UUID in the form xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx",
    "uri": "a full URI that starts with its scheme, such as https://",
}
_TYPES = {
    "string": "a string",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "null": "null",
    "array": "a list",
    "object": "an object",
}
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters long",
    "maxLength": "at most {} characters long",
}
_MAX_BRANCHES = 32
_MAX_VALUES = 24
_MAX_TEXT = 200


def quoted(value: Any) -> str:
    """`value` as JSON on one line, and shortened."""
    return _shortened(json.dumps(value, ensure_ascii=False))


def one_of(values: Sequence[Any]) -> str:
    if len(values) > _MAX_VALUES:
        return "one of the listed values"
    return quoted(values[0]) if len(values) == 1 else f"one of {', '.join(map(quoted, values))}"


def matching(pattern: str) -> str:
    return in_words(pattern) or f"a text that matches {_shortened(pattern)}"


def branches(root: Any, schemas: Sequence[Any]) -> list[Schema]:
    """`schemas` and those that they refer to or combine, which all speak of the same value."""
    found: dict[int, Schema] = {}
    waiting = list(schemas[:_MAX_BRANCHES])
    for schema in waiting:
        if isinstance(schema, dict) and id(schema) not in found and len(found) < _MAX_BRANCHES:
            found[id(schema)] = schema
            waiting.append(resolve_pointer(_typed(schema, "$ref", str), root))
            for keyword in ("allOf", "anyOf", "oneOf"):
                waiting += _typed(schema, keyword, list)[:_MAX_BRANCHES]
    return list(found.values())


def branches_at(root: Any, path: Sequence[str | int]) -> list[Schema]:
    """The subschemas that may apply to the value at `path`."""
    schemas = branches(root, [root])
    for step in path:
        schemas = branches(root, [_inner(schema, step) for schema in schemas])
    return schemas


def describe(schemas: Sequence[Schema]) -> str:
    """A noun phrase for a value of these branches, or "" if they say nothing."""
    return ", or ".join(list(dict.fromkeys(filter(None, map(_phrase, schemas))))[:4])


def description_of(schemas: Sequence[Schema]) -> str:
    texts = (" ".join(_typed(schema, "description", str)[: 2 * _MAX_TEXT].split()) for schema in schemas)
    return _shortened(next(filter(None, texts), ""))


def _phrase(schema: Schema) -> str:
    if values := [schema["const"]] if "const" in schema else _typed(schema, "enum", list):
        return one_of(values)
    names = _typed(schema, "type", list) or [schema.get("type")]
    kind = " or ".join(word for name, word in _TYPES.items() if name in names)
    if pattern := _typed(schema, "pattern", str):
        kind = matching(pattern)
    elif _typed(schema, "format", str) in FORMATS:
        kind = FORMATS[schema["format"]]
    bounds = [
        text.format(schema[key]) for key, text in _BOUNDS.items() if type(schema.get(key)) in (int, float)
    ]
    return f"{kind or 'a value'} that is {' and '.join(bounds)}" if bounds else kind


def _inner(schema: Schema, step: str | int) -> Any:
    if isinstance(step, str):
        return _typed(schema, "properties", dict).get(step, schema.get("additionalProperties"))
    first = _typed(schema, "prefixItems", list) or _typed(schema, "items", list)
    return first[step] if step < len(first) else schema.get("items")


def _typed(schema: Schema, keyword: str, kind: type) -> Any:
    """The keyword's value, or an empty one where the schema has none of that kind."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}..."
