"""What a tool's schema says of its arguments' types, for the styles whose text does not say it.

This only tells readings apart. It validates nothing, so it never runs a client's pattern.
"""

from __future__ import annotations

import json
import re
from typing import Any

from thinkgate.grammar.json_pointer import resolve_pointer
from thinkgate.grammar.strict_json import strict_json
from thinkgate.grammar.tools.formats import PYTHON_LITERALS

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
_OTHER_THAN_STRING = re.compile(rb"\s*(?:[-0-9\[{]|[Tt]rue|[Ff]alse|null|None|$)")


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
            inner.append(resolve_pointer(node["$ref"], root))
        if node.get("nullable") is True:
            found.append({"type": "null"})
        if not inner or any(keyword in node for keyword in _OWN_SHAPE):
            found.append(node)
        waiting.extend(reversed(inner))
    return found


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


def must_be_string(start: bytes, options: list[Schema]) -> bool:
    """A value without quotes that begins with `start` is a string, however it goes on."""
    others = {"null", "boolean", "integer", "number", "array", "object"}
    if not any(_has_type(schema, others) for schema in options):
        return True
    return len(start.lstrip()) >= len("false") and not _OTHER_THAN_STRING.match(start)


def bare_value(text: str, options: list[Schema], python_literals: bool) -> str:
    """The JSON for a value without quotes: what it spells if the schema admits that, else a string."""
    source = text.strip(" \t\r\n")
    if python_literals and not any(text in (_listed(schema) or ()) for schema in options):
        source = PYTHON_LITERALS.get(source, source)
    try:
        value = strict_json(source)
    except (ValueError, RecursionError):
        value = text
    if not isinstance(value, str) and any(_admits(schema, value) for schema in options):
        return source
    return json.dumps(text, ensure_ascii=False)
