"""What a tool's schema says of its arguments' types, for the styles whose text does not say it.

This only tells readings apart. It validates nothing, so it never runs a client's pattern.
"""

from __future__ import annotations

import json
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_OWN_SHAPE = ("type", "enum", "const", "properties")


def branches(schema: Any, root: Any) -> list[Schema]:
    """The plain schemas that `schema` is made of, through references and combinators."""
    found: list[Schema] = []
    waiting, seen = [schema], set()
    while waiting:
        node = waiting.pop()
        if node is False or id(node) in seen:
            continue
        seen.add(id(node))
        node = node if isinstance(node, dict) else {}
        lists = (node.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
        inner = [part for parts in lists if isinstance(parts, list) for part in parts]
        if isinstance(node.get("$ref"), str):
            inner.append(_resolve(node["$ref"], root))
        if not inner or any(keyword in node for keyword in _OWN_SHAPE):
            found.append(node)
        waiting.extend(reversed(inner))
    return found


def _resolve(reference: str, root: Any) -> Any:
    """What a local pointer names. Any other reference says nothing here."""
    if reference != "#" and not reference.startswith("#/"):
        return True
    node = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):
            return True
    return node


def declared(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def argument_branches(parameters: Any, key: str) -> list[Schema]:
    objects = branches(parameters, parameters)
    schemas = [declared(node)[key] for node in objects if key in declared(node)]
    schemas = schemas or [node.get("additionalProperties") or True for node in objects]
    return [branch for schema in schemas for branch in branches(schema, parameters)]


def _listed(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _has_type(schema: Schema, names: set[str]) -> bool:
    allowed = schema.get("type", list(names))
    return any(name in (allowed if isinstance(allowed, list) else [allowed]) for name in names)


def may_be_string(options: list[Schema]) -> bool:
    return any(
        _has_type(schema, {"string"}) and any(isinstance(value, str) for value in _listed(schema) or [""])
        for schema in options
    )


def _admits(schema: Schema, value: Any) -> bool:
    values = _listed(schema)
    if values is not None:
        return any(value == other and isinstance(value, bool) == isinstance(other, bool) for other in values)
    return _has_type(schema, _TYPES[type(value)])


def bare_value(text: str, options: list[Schema]) -> str:
    """The JSON for a value without quotes: what it spells if the schema admits that, else a string."""
    try:
        value = json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError):
        value = text
    if not isinstance(value, str) and any(_admits(schema, value) for schema in options):
        return text.strip()
    # The masks let whitespace stand around a restricted string, and there it is no part of the value.
    as_written = any(_admits(schema, text) and _keeps_whitespace(schema, text) for schema in options)
    return json.dumps(text if as_written else text.strip(" \t\r\n"), ensure_ascii=False)


def _keeps_whitespace(schema: Schema, text: str) -> bool:
    limit = schema.get("maxLength")
    too_long = isinstance(limit, int) and len(text) > limit
    return not (too_long or "pattern" in schema or "format" in schema)
