"""Reads a schema: checks it, resolves its references and gives every dialect the keywords of 2020-12.

Nothing is ever fetched. Once a `Document` exists, validating against it cannot loop.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import referencing
from referencing.exceptions import Unresolvable

from thinkgate.grammar.ir.cost import excess
from thinkgate.grammar.ir.regex_lowering import Pattern, are_disjoint, pattern
from thinkgate.grammar.ir.regex_parser import PatternError
from thinkgate.grammar.json_pointer import escaped
from thinkgate.grammar.json_schema.dialects import (
    DEFINITIONS,
    DIALECTS,
    SCHEMA_MAP,
    Dialect,
    dialect_of,
    metaschema_error,
    subschemas,
)
from thinkgate.grammar.json_schema.findings import Finding, LimitError, SchemaError, show
from thinkgate.grammar.json_schema.string_formats import FORMATS, REGEX_FORMAT, format_pattern

MAX_CHARACTERS = 4_000_000
MAX_NESTING = 512
"""Of the JSON text. An object schema takes two levels: its own, and that of `properties`."""
MAX_PROPERTIES = 5_000
MAX_PREFIX_ITEMS = 5_000
MAX_ENUM_VALUES = 100_000
NULLABLE = "nullable"
"""OpenAPI 3.0's. Where it is true, null fits whatever the other keywords say."""
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_STRUCTURE = DEFINITIONS | {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor"}
_NUMERIC = ("const", "enum", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_MAX_ENTRIES = {
    "enum": MAX_ENUM_VALUES,
    **dict.fromkeys(("properties", "required"), MAX_PROPERTIES),
    **dict.fromkeys(("prefixItems", "items"), MAX_PREFIX_ITEMS),
}
_IN_PLACE = (*REFERENCES, "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")


@dataclass(eq=False)
class Node:
    """A subschema: only the keywords that assert, with a `Node` wherever they hold a schema."""

    keywords: dict[str, Any] = field(default_factory=dict)
    path: str = "#"
    origin: str | None = None
    """For a node that a rewrite made: the keyword at `path` that it stands for."""


TRUE = Node()
FALSE = Node({"type": []})


def load(source: str) -> Any:
    """Parse a schema or a structural tag. Raises SchemaError."""
    if len(source) > MAX_CHARACTERS:
        raise LimitError(Finding("", "#", f"has {len(source)} characters; the limit is {MAX_CHARACTERS}"))
    brackets = re.findall(r"[][{}]", re.sub(r'"(?:[^"\\]++|\\.)*+"', "", source))
    depth = max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)
    if depth > MAX_NESTING:
        raise LimitError(Finding("", "#", f"is nested {depth} levels deep; the limit is {MAX_NESTING}"))
    try:
        return json.loads(source)
    except ValueError as error:
        raise SchemaError(Finding("", "#", f"is not JSON: {error}")) from error


class Document:
    def __init__(self, schema: Any) -> None:
        """Takes over `schema`, which is parsed JSON. Raises SchemaError."""
        self.schema = schema
        self.asserted: list[Finding] = []
        self.annotations: list[Finding] = []
        self.patterns: list[Pattern] = []
        self._locations: dict[int, tuple[str, Any]] = {}
        self._nodes: dict[int, Node] = {}
        self._waiting: list[dict[str, Any]] = []
        self.has_inner_resources = False
        declared = dialect_of(schema)
        self.dialect = self._first_fitting(
            [declared] if declared else [DIALECTS[n] for n in ("2020-12", "07", "04")]
        )
        # A schema that names no dialect is held to every keyword that it might mean.
        self.keywords = self.dialect.keywords | (set() if declared else {"dependencies", "const"})
        self.lone_reference = self.dialect.lone_reference and declared is not None
        self.root = self._node(schema)
        for waiting in self._waiting:
            self._fill(waiting)
        _refuse_loops(list(self._nodes.values()))
        for part in self._waiting:
            # Before 2020-12, jsonschema takes any `items` that is no object for a list.
            if isinstance(part.get("items"), bool):
                part["items"] = {} if part["items"] else {"not": {}}

    def _first_fitting(self, dialects: list[Dialect]) -> Dialect:
        errors = []
        for self.dialect in dialects:
            self._locations.clear()
            try:
                self._survey(self.schema, "#", None)
                return self.dialect
            except SchemaError as error:
                errors.append(error)
        raise errors[0]

    def _survey(self, schema: Any, path: str, resolver: Any) -> None:
        """Check `schema` and all under it against the metaschema, and note where each part is."""
        if isinstance(schema, bool) or id(schema) in self._locations:
            return
        if not isinstance(schema, dict):
            raise SchemaError(Finding("", path, f"must be an object or a boolean, not {show(schema)}"))
        for keyword, value in schema.items():
            if problem := metaschema_error(self.dialect, keyword, value):
                raise SchemaError(Finding(keyword, path, f"is not valid in {self.dialect.name}: {problem}"))
        # jsonschema would change to its stock validator wherever it met this.
        schema.pop("$schema", None)
        resolver = self._entered(schema, path, resolver)
        self._locations[id(schema)] = path, resolver
        for keyword, value in schema.items():
            if keyword in self.dialect.keywords or keyword in ("definitions", "dependencies"):
                for inner, inner_path in subschemas(keyword, value, path):
                    self._survey(inner, inner_path, resolver)
        for inner, inner_path in subschemas("$defs", schema.get("$defs"), path):
            if isinstance(inner, dict):
                self._survey(inner, inner_path, resolver)

    def _entered(self, schema: dict[str, Any], path: str, resolver: Any) -> Any:
        resource = self.dialect.references.create_resource(schema)
        try:
            if resolver is None:
                return referencing.Registry().resolver_with_root(resource)
            self.has_inner_resources |= resource.id() is not None
            return resolver.in_subresource(resource)
        except (AttributeError, ValueError) as error:
            raise SchemaError(Finding("$id", path, f"is not a URI: {error}")) from error

    def _node(self, schema: Any) -> Node:
        if isinstance(schema, bool):
            return TRUE if schema else FALSE
        if id(schema) not in self._nodes:
            self._nodes[id(schema)] = Node(path=self._locations[id(schema)][0])
            self._waiting.append(schema)
        return self._nodes[id(schema)]

    def _fill(self, schema: dict[str, Any]) -> None:
        node = self._nodes[id(schema)]
        for keyword, value in list(schema.items()):
            if keyword in _STRUCTURE:
                continue
            if keyword == NULLABLE and value is True:
                self.asserted.append(Finding(keyword, node.path))
                node.keywords[keyword] = True
            elif self.lone_reference and "$ref" in schema and keyword != "$ref" and keyword in self.keywords:
                self.annotations.append(
                    Finding(keyword, node.path, f"{self.dialect.name} ignores it beside $ref")
                )
            elif keyword == "format" and value not in (*FORMATS, REGEX_FORMAT):
                self.annotations.append(Finding(keyword, node.path, f"{show(value)} is not a known format"))
            elif keyword not in self.keywords:
                later = keyword in DIALECTS["2020-12"].keywords | DIALECTS["07"].keywords
                reason = f"not a keyword of {self.dialect.name}" if later else None
                self.annotations.append(Finding(keyword, node.path, reason))
            else:
                _check_limits(keyword, value, node.path)
                self.patterns += _patterns(keyword, value, node.path)
                self.asserted.append(Finding(keyword, node.path))
                node.keywords[keyword] = self._value(schema, keyword, value)
        _modernise(node.keywords)
        name, source = node.keywords.get("format"), node.keywords.get("pattern")
        if name in FORMATS and source is not None and are_disjoint((pattern(source), format_pattern(name))):
            # From the schema too, which final validation reads.
            del node.keywords["format"], schema["format"]
            self.asserted.remove(Finding("format", node.path))
            self.annotations.append(Finding("format", node.path, "`pattern` contradicts it, and wins"))

    def _value(self, schema: dict[str, Any], keyword: str, value: Any) -> Any:
        if keyword in REFERENCES:
            return self._target(schema, keyword, value)
        if keyword in SCHEMA_MAP:
            return {
                name: inner if isinstance(inner, list) else self._node(inner) for name, inner in value.items()
            }
        inner = [self._node(found) for found, _ in subschemas(keyword, value, "")]
        return value if not inner else inner if isinstance(value, list) else inner[0]

    def _target(self, schema: dict[str, Any], keyword: str, reference: Any) -> Node:
        path, resolver = self._locations[id(schema)]
        if isinstance(reference, str) and not self.has_inner_resources:
            # In the schema too, which final validation reads.
            reference = schema[keyword] = escaped(reference, self.schema)
        try:
            resolved = resolver.lookup(reference)
        except (Unresolvable, AttributeError, LookupError, TypeError, ValueError) as error:
            reason = f"points to {show(reference)}, which is not in the schema; nothing outside it is fetched"
            raise SchemaError(Finding(keyword, path, reason)) from error
        if not isinstance(resolved.contents, dict | bool):
            raise SchemaError(Finding(keyword, path, f"points to {show(reference)}, which is not a schema"))
        self._survey(resolved.contents, reference, resolved.resolver)
        return self._node(resolved.contents)


def _check_limits(keyword: str, value: Any, path: str) -> None:
    limit = _MAX_ENTRIES.get(keyword)
    if limit and isinstance(value, list | dict) and len(value) > limit:
        raise LimitError(Finding(keyword, path, f"has {len(value)} entries; the limit is {limit}"))
    if keyword in _NUMERIC:
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            raise SchemaError(Finding(keyword, path, "holds a number that is not finite")) from None


def _patterns(keyword: str, value: Any, path: str) -> Iterator[Pattern]:
    for source in [value] if keyword == "pattern" else value if keyword == "patternProperties" else ():
        yield read_pattern(source, keyword, path)


def read_pattern(source: str, keyword: str, path: str) -> Pattern:
    """Raises SchemaError."""
    try:
        parsed = pattern(source)
    except PatternError as error:
        reason = f"has {show(source)}, which is not a regular expression: {error}"
        raise SchemaError(Finding(keyword, path, reason)) from error
    if cause := excess([parsed.narrow.expression]):
        raise SchemaError(Finding(keyword, path, cause))
    return parsed


def _modernise(keywords: dict[str, Any]) -> None:
    additional = keywords.pop("additionalItems", None)
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
        keywords.update({"items": additional} if additional else {})
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(keywords.get(flag), bool) and keywords.pop(flag) and bound in keywords:
            keywords[flag] = keywords.pop(bound)
    if isinstance(keywords.get("type"), str):
        keywords["type"] = [keywords["type"]]


def in_place(node: Node) -> Iterator[tuple[str, Node]]:
    """The subschemas that apply to the same value as `node` does, each with its keyword."""
    for keyword in (*_IN_PLACE, "dependencies"):
        value = node.keywords.get(keyword, [])
        inner = [value] if isinstance(value, Node) else value.values() if isinstance(value, dict) else value
        yield from ((keyword, found) for found in inner if isinstance(found, Node))


def _refuse_loops(nodes: list[Node]) -> None:
    finished: dict[Node, bool] = {}

    def visit(node: Node) -> None:
        finished[node] = False
        for keyword, inner in in_place(node):
            if inner not in finished:
                visit(inner)
            elif not finished[inner]:
                reason = f"leads back to {inner.path} without passing through a property or an item"
                raise SchemaError(Finding(keyword, node.path, reason))
        finished[node] = True

    for node in nodes:
        if node not in finished:
            visit(node)
