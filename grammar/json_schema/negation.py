"""Rewrites `not S` without `not`: a value fails S when it fails one of S's keywords.

Where a keyword has no such opposite, every value of its type is let through and `on_inexact` is told.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from thinkgate.grammar.ir.regex_lowering import pattern
from thinkgate.grammar.json_schema.assertions import CONDITION, TYPES, UNWANTED, UNWANTED_PATTERN
from thinkgate.grammar.json_schema.document import FALSE, NULLABLE, Node

Keywords = dict[str, Any]

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_SIZES = {"Length": "string", "Items": "array", "Properties": "object"}
_NO_OPPOSITE = {
    "number": ("multipleOf",),
    "string": ("format",),
    "array": ("items", "uniqueItems", "contains", "unevaluatedItems"),
    "object": ("additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
}
_INEXACT_TYPES = {keyword: kind for kind, keywords in _NO_OPPOSITE.items() for keyword in keywords}


class Negation:
    """Negates on behalf of one keyword, at `path`, which answers for every node made here."""

    def __init__(self, keyword: str, path: str, on_inexact: Callable[[], None]) -> None:
        self._keyword, self._path, self._on_inexact = keyword, path, on_inexact
        self._lazy: dict[Node, Node] = {}
        self._failures: dict[Node, Node] = {}

    def make(self, keywords: Keywords) -> Node:
        return Node(keywords, self._path, self._keyword)

    def of(self, node: Node) -> Node:
        """The opposite of `node`, to be worked out by `failures` when needed: schemas may be recursive."""
        if node not in self._lazy:
            self._lazy[node] = self.make({"not": node})
        return self._lazy[node]

    def failures(self, node: Node) -> Node:
        if node not in self._failures:
            ways = [
                way for keyword, value in node.keywords.items() for way in self._ways(node, keyword, value)
            ]
            not_null = (
                {"type": [kind for kind in TYPES if kind != "null"]} if NULLABLE in node.keywords else {}
            )
            self._failures[node] = self.make({**not_null, "anyOf": [self.make(way) for way in ways]})
        return self._failures[node]

    def _ways(self, node: Node, keyword: str, value: Any) -> Iterator[Keywords]:
        if keyword == "type":
            yield {"type": [kind for kind in TYPES if kind not in value]}
            if "integer" in value and "number" not in value:
                self._on_inexact()
        elif keyword in ("const", "enum"):
            yield from self._other_values([value] if keyword == "const" else value)
        elif keyword in _OPPOSITE_BOUNDS:
            yield {"type": ["number"], _OPPOSITE_BOUNDS[keyword]: value}
        elif keyword[3:] in _SIZES and keyword[:3] in ("min", "max"):
            opposite = (
                {f"min{keyword[3:]}": value + 1} if keyword[:3] == "max" else {f"max{keyword[3:]}": value - 1}
            )
            yield {"type": [_SIZES[keyword[3:]]], **opposite}
        elif keyword == "pattern":
            if not pattern(value).wide.exact:
                self._on_inexact()
            yield {"type": ["string"], UNWANTED_PATTERN: pattern(value)}
        elif keyword in _INEXACT_TYPES:
            # An empty subschema asks nothing, except of `contains`, which still wants an item.
            if keyword == "contains" or (value.keywords if isinstance(value, Node) else value):
                self._on_inexact()
                yield {"type": [_INEXACT_TYPES[keyword]]}
        else:
            yield from self._member_ways(keyword, value)
            yield from self._combinator_ways(node, keyword, value)

    def _member_ways(self, keyword: str, value: Any) -> Iterator[Keywords]:
        if keyword == "required":
            yield from (_object({key: FALSE}) for key in value)
        elif keyword == "properties":
            yield from (_object({key: self.of(inner)}, key) for key, inner in value.items() if inner.keywords)
        elif keyword == "prefixItems":
            for index, inner in enumerate(value):
                items = [*(Node() for _ in range(index)), self.of(inner)]
                yield {"type": ["array"], "prefixItems": items, "minItems": index + 1}
        elif keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for key, need in value.items():
                wanted = self.make({"required": need}) if isinstance(need, list) else need
                yield {**_object({}, key), "not": wanted}

    def _combinator_ways(self, node: Node, keyword: str, value: Any) -> Iterator[Keywords]:
        if keyword == "$ref":
            yield {"not": value}
        elif keyword == "not":
            yield {"allOf": [value]}
        elif keyword == "allOf":
            yield from ({"not": inner} for inner in value)
        elif keyword == "anyOf":
            yield {"allOf": [self.of(inner) for inner in value]}
        elif keyword == "then" and "if" in node.keywords:
            yield {"allOf": [node.keywords["if"], self.of(value)]}
        elif keyword == "else" and "if" in node.keywords:
            yield {"allOf": [self.of(node.keywords["if"]), self.of(value)]}
        elif keyword in ("oneOf", "$dynamicRef", "$recursiveRef"):
            self._on_inexact()
            yield {}

    def _other_values(self, values: list[Any]) -> Iterator[Keywords]:
        if any(isinstance(value, list | dict) for value in values):
            self._on_inexact()
        yield {
            "type": ["object", "array", "string"],
            UNWANTED: tuple(v for v in values if isinstance(v, str)),
        }
        yield {
            "enum": [other for other in (True, False, None) if not any(other is value for value in values)]
        }
        numbers = sorted({value for value in values if type(value) in (int, float)})
        for low, high in pairwise([None, *numbers, None]):
            yield {"type": ["number"], "exclusiveMinimum": low, "exclusiveMaximum": high}


def _object(properties: dict[str, Node], *required: str) -> Keywords:
    return {"type": ["object"], "properties": properties, "required": list(required), CONDITION: True}
