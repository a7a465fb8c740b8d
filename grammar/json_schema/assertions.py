"""The shapes that one subschema allows by its own keywords, before any combinator."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

from thinkgate.grammar.ir.regex_lowering import Pattern, pattern
from thinkgate.grammar.json_schema.document import FALSE, Node
from thinkgate.grammar.json_schema.normal_form import (
    Array,
    Facet,
    Literals,
    Number,
    Object,
    Shape,
    String,
    exact,
    goal,
)
from thinkgate.grammar.json_schema.string_formats import FORMATS

TYPES = ("object", "array", "string", "number", "boolean", "null")
# Keywords that only rewrites write.
UNWANTED = "~strings"
UNWANTED_PATTERN = "~pattern"
CONDITION = "~condition"


def own_shapes(node: Node) -> list[Shape]:
    keywords = node.keywords
    types = keywords.get("type", TYPES)
    shapes: list[Shape] = []
    if "object" in types:
        shapes.append(_object(node))
    if "array" in types:
        shapes.append(_array(node))
    if "string" in types:
        shapes.append(_string(keywords))
    if "number" in types or "integer" in types:
        shapes.append(_number(keywords, integer="number" not in types))
    if values := (True, False) * ("boolean" in types) + (None,) * ("null" in types):
        shapes.append(Literals(values))
    return [shape for shape in shapes if not _is_empty(shape)]


def value_shapes(values: list[Any], path: str) -> list[Shape]:
    """Arrays and objects become shapes of their own, so that they too may be spaced freely."""

    def only(value: Any) -> Node:
        return Node({"const": value}, path, "const")

    scalars = tuple(value for value in values if not isinstance(value, list | dict))
    shapes: list[Shape] = [Literals(scalars)] if scalars else []
    for value in values:
        if isinstance(value, list):
            shapes.append(Array(tuple((only(item),) for item in value), (FALSE,), len(value), len(value)))
        elif isinstance(value, dict):
            facet = Facet({key: only(item) for key, item in value.items()}, additional=FALSE)
            shapes.append(Object((facet,), tuple(value)))
    return shapes


def format_pattern(name: str) -> Pattern:
    return pattern(FORMATS[name], whole=True)


def _is_empty(shape: Shape) -> bool:
    if isinstance(shape, String | Array | Object):
        return shape.most is not None and shape.least > shape.most
    return isinstance(shape, Number) and shape.is_empty()


def _size(keywords: dict[str, Any], noun: str) -> tuple[int, int | None]:
    most = keywords.get(f"max{noun}")
    return int(keywords.get(f"min{noun}", 0)), None if most is None else int(most)


def _object(node: Node) -> Object:
    keywords = node.keywords
    patterns = tuple(
        (pattern(source), inner) for source, inner in keywords.get("patternProperties", {}).items()
    )
    properties, additional = keywords.get("properties", {}), keywords.get("additionalProperties")
    facet = Facet(properties, patterns, additional, declares=CONDITION not in keywords)
    least, most = _size(keywords, "Properties")
    return Object(
        facets=(facet,) if properties or patterns or additional else (),
        required=tuple(dict.fromkeys(keywords.get("required", ()))),
        least=least,
        most=most,
        names=goal([keywords["propertyNames"]] if "propertyNames" in keywords else []),
        counted_by=(node,) if least or most is not None else (),
    )


def _array(node: Node) -> Array:
    keywords = node.keywords
    least, most = _size(keywords, "Items")
    return Array(
        prefix=tuple(goal([inner]) for inner in keywords.get("prefixItems", ())),
        rest=goal([keywords["items"]] if "items" in keywords else []),
        least=max(least, int(keywords.get("minContains", 1)) if "contains" in keywords else 0),
        most=most,
        unique=(node,) if keywords.get("uniqueItems") else (),
    )


def _string(keywords: dict[str, Any]) -> String:
    patterns = [pattern(keywords["pattern"])] if "pattern" in keywords else []
    patterns += [format_pattern(keywords["format"])] if keywords.get("format") in FORMATS else []
    unwanted_patterns = (keywords[UNWANTED_PATTERN],) if UNWANTED_PATTERN in keywords else ()
    return String(*_size(keywords, "Length"), tuple(patterns), unwanted_patterns, keywords.get(UNWANTED, ()))


def _number(keywords: dict[str, Any], integer: bool) -> Number:
    def bounds(name: str, direction: int) -> list[Fraction]:
        inclusive, exclusive = keywords.get(name.lower()), keywords.get(f"exclusive{name}")
        found = [] if inclusive is None else [exact(inclusive)]
        return found if exclusive is None else [*found, _just_past(exclusive, direction)]

    step = exact(keywords["multipleOf"]) if "multipleOf" in keywords else None
    return Number(
        max(bounds("Minimum", 1), default=None), min(bounds("Maximum", -1), default=None), step, integer
    )


def _just_past(bound: float, direction: int) -> Fraction:
    """0.99999999999999999999 is less than 1 on paper, and equal to it once parsed."""
    if abs(bound) >= 2**52:
        return Fraction(bound) + direction
    return exact(math.nextafter(bound, direction * math.inf))
