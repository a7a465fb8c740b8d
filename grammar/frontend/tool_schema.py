"""A tool's parameters as a `Document`: as they were sent if the tool is strict, and else as they can be read."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote

from thinkgate.grammar.constraints import CUSTOM_ARGUMENT, ConstraintError, Ebnf, Regex, Tool
from thinkgate.grammar.frontend.lark import is_small_and_regular, lark_expression
from thinkgate.grammar.frontend.text_constraints import as_lark, exact_pattern, refuse_excess
from thinkgate.grammar.ir.cost import is_predictable
from thinkgate.grammar.ir.expressions import NOTHING, Expression
from thinkgate.grammar.json_pointer import resolve_pointer
from thinkgate.grammar.json_schema.assertions import LANGUAGES
from thinkgate.grammar.json_schema.dialects import DEFINITIONS, subschemas
from thinkgate.grammar.json_schema.document import Document, load, read_pattern
from thinkgate.grammar.json_schema.findings import Finding, LimitError, SchemaError, show
from thinkgate.grammar.json_schema.repair import repair_schema

T = TypeVar("T")

_OUTLINE = DEFINITIONS | {"type", "properties", "required"}
_SAYS_ITS_TYPE = ("type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const")


def read_tool(tool: Tool, translate: Callable[[Document], T]) -> tuple[T, list[Finding]]:
    """What `translate` makes of the tool's schema, and how its malformed parts were read.

    Unless the tool is strict, each keyword that `translate` refuses is left out. Raises ConstraintError.
    """
    try:
        schema = load(tool.parameters)
        if tool.strict:
            return translate(_document(tool, schema)), []
        schema, repairs = repair_schema(schema)
        return _leniently(tool, schema, [*repairs, *_open_unreadable_patterns(schema)], translate)
    except SchemaError as error:
        raise SchemaError(error.finding, f"The schema of the tool {show(tool.name)}") from error


def has_predictable_input(tool: Tool) -> bool:
    """Of a tool that has been read."""
    grammar = tool.input_grammar
    if isinstance(grammar, Regex):
        return is_predictable(exact_pattern(grammar.pattern))
    return grammar is None or is_small_and_regular(as_lark(grammar.text))


def _leniently(
    tool: Tool, schema: Any, readings: list[Finding], translate: Callable[[Document], T]
) -> tuple[T, list[Finding]]:
    while True:
        try:
            return translate(_document(tool, json.loads(json.dumps(schema)))), readings
        except LimitError:
            raise
        except SchemaError as error:
            if (reading := _open(schema, error.finding)) is None:
                break
            readings.append(reading)
    readings.append(Finding("", "#", "only the names and types of its properties are kept"))
    return translate(_document(tool, _outline(schema))), readings


def _open(schema: Any, found: Finding) -> Finding | None:
    """Removes as little of `schema` as answers `found`, and says what. None if there is nothing to remove."""
    holder = resolve_pointer(quote(found.path, "#/", errors="replace"), schema)
    if not isinstance(holder, dict):
        return None
    if found.keyword == "required" and found.entry in holder.get("required", ()):
        holder["required"] = [name for name in holder["required"] if name != found.entry]
        return Finding(found.keyword, found.path, f"{found.reason}, so that one is not required")
    keywords = [found.keyword] if found.keyword in holder else [key for key in holder if key not in _OUTLINE]
    for keyword in keywords:
        del holder[keyword]
    return Finding(found.keyword, found.path, f"{found.reason}, so it is left out") if keywords else None


def _open_unreadable_patterns(schema: Any) -> Iterator[Finding]:
    """Removes them all in one pass, since a tool that has one often has hundreds."""
    waiting = [(schema, "#")]
    for node, path in waiting:
        if not isinstance(node, dict):
            continue
        waiting += [found for keyword, value in node.items() for found in subschemas(keyword, value, path)]
        if "pattern" in node and (reading := _unreadable(node["pattern"], "pattern", path)):
            del node["pattern"]
            yield reading
        unplaced = []
        for source in list(node.get("patternProperties", ())):
            if reading := _unreadable(source, "patternProperties", path):
                unplaced.append(node["patternProperties"].pop(source))
                yield reading
        if unplaced:
            # Any key might have matched.
            node["additionalProperties"] = {"anyOf": [*unplaced, node.get("additionalProperties", True)]}


def _unreadable(source: str, keyword: str, path: str) -> Finding | None:
    try:
        read_pattern(source, keyword, path)
    except SchemaError as error:
        return Finding(keyword, path, f"{error.finding.reason}, so it is left out")
    return None


def _outline(schema: dict[str, Any]) -> dict[str, Any]:
    """It keeps the types, since the parser reads XML calls by them."""
    properties = {
        key: {"type": inner["type"]} if isinstance(inner, dict) and "type" in inner else {}
        for key, inner in schema.get("properties", {}).items()
    }
    return {"type": "object", "properties": properties} if properties else {"type": "object"}


def _document(tool: Tool, schema: Any) -> Document:
    """Arguments are an object, whether or not their schema says so."""
    schema = {} if schema is True else schema
    kind = schema.get("type", "object") if isinstance(schema, dict) else schema
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise ConstraintError(
            f"The parameters of the tool {show(tool.name)} must be a schema of type 'object', not {show(kind)}."
        )
    if isinstance(kind, list) or not any(keyword in schema for keyword in _SAYS_ITS_TYPE):
        schema["type"] = "object"
    document = Document(schema)
    if tool.input_grammar is not None:
        try:
            language = _language(tool.input_grammar)
        except ConstraintError as error:
            raise ConstraintError(f"In the tool {show(tool.name)}: {error}") from error
        document.root.keywords["properties"][CUSTOM_ARGUMENT].keywords[LANGUAGES] = (language,)
    return document


def _language(grammar: Regex | Ebnf) -> Expression:
    if isinstance(grammar, Regex):
        expression = exact_pattern(grammar.pattern).narrow.expression
    else:
        expression = lark_expression(as_lark(grammar.text))
        refuse_excess("The grammar", [expression])
    if expression is NOTHING:
        raise ConstraintError("No text fits the grammar.")
    return expression
