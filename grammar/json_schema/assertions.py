"""The variants that one subschema allows by its own keywords, before any combinator."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

from thinkgate.grammar.ir.regex_lowering import pattern
from thinkgate.grammar.json_schema.document import FALSE, Node
from thinkgate.grammar.json_schema.normal_form import (
    Array,
    Literals,
    Number,
    Object,
    PropertyRules,
    String,
    Variant,
    conjunction,
    exact,
)
from thinkgate.grammar.json_schema.string_formats import FORMATS, format_pattern

TYPES = ("object", "array", "string", "number", "boolean", "null")
# Keywords that only rewrites write.
UNWANTED = "~strings"
UNWANTED_PATTERN = "~pattern"
CONDITION = "~condition"
LANGUAGES = "~languages"


def own_variants(node: Node) -> list[Variant]:
    keywords = node.keywords
    types = keywords.get("type", TYPES)
    variants: list[Variant] = []
    if "object" in types:
        variants.append(_object(node))
    if "array" in types:
        variants.append(_array(node))
    if "string" in types:
        variants.append(_string(keywords))
    if "number" in types or "integer" in types:
        variants.append(_number(keywords, integer="number" not in types))
    if values := (True, False) * ("boolean" in types) + (None,) * ("null" in types):
        variants.append(Literals(values))
    return [variant for variant in variants if not _is_empty(variant)]


def value_variants(values: list[Any], path: str) -> list[Variant]:
    """Arrays and objects become variants of their own, so that they too may be spaced freely."""

    def only(value: Any) -> Node:
        return Node({"const": value}, path, "const")

    scalars = tuple(value for value in values if not isinstance(value, list | dict))
    variants: list[Variant] = [Literals(scalars)] if scalars else []
    for value in values:
        if isinstance(value, list):
            variants.append(Array(tuple((only(item),) for item in value), (FALSE,), len(value), len(value)))
        elif isinstance(value, dict):
            rules = PropertyRules({key: only(item) for key, item in value.items()}, additional=FALSE)
            variants.append(Object((rules,), tuple(value)))
    return variants


def _is_empty(variant: Variant) -> bool:
    if isinstance(variant, String | Array | Object):
        return variant.max_count is not None and variant.min_count > variant.max_count
    return isinstance(variant, Number) and variant.is_empty()


def _size(keywords: dict[str, Any], noun: str) -> tuple[int, int | None]:
    max_count = keywords.get(f"max{noun}")
    return int(keywords.get(f"min{noun}", 0)), None if max_count is None else int(max_count)


def _object(node: Node) -> Object:
    keywords = node.keywords
    patterns = tuple(
        (pattern(source), inner) for source, inner in keywords.get("patternProperties", {}).items()
    )
    properties, additional = keywords.get("properties", {}), keywords.get("additionalProperties")
    rules = PropertyRules(properties, patterns, additional, declares=CONDITION not in keywords)
    min_count, max_count = _size(keywords, "Properties")
    return Object(
        property_rules=(rules,) if properties or patterns or additional else (),
        required=tuple(dict.fromkeys(keywords.get("required", ()))),
        min_count=min_count,
        max_count=max_count,
        names=conjunction([keywords["propertyNames"]] if "propertyNames" in keywords else []),
    )


def _array(node: Node) -> Array:
    keywords = node.keywords
    min_count, max_count = _size(keywords, "Items")
    return Array(
        prefix=tuple(conjunction([inner]) for inner in keywords.get("prefixItems", ())),
        rest=conjunction([keywords["items"]] if "items" in keywords else []),
        min_count=max(min_count, int(keywords.get("minContains", 1)) if "contains" in keywords else 0),
        max_count=max_count,
        unique=(node,) if keywords.get("uniqueItems") else (),
    )


def _string(keywords: dict[str, Any]) -> String:
    patterns = [pattern(keywords["pattern"])] if "pattern" in keywords else []
    patterns += [format_pattern(keywords["format"])] if keywords.get("format") in FORMATS else []
    unwanted_patterns = (keywords[UNWANTED_PATTERN],) if UNWANTED_PATTERN in keywords else ()
    return String(
        *_size(keywords, "Length"),
        tuple(patterns),
        unwanted_patterns,
        keywords.get(UNWANTED, ()),
        keywords.get(LANGUAGES, ()),
    )


def _number(keywords: dict[str, Any], integer: bool) -> Number:
    def bounds(name: str, direction: int) -> list[Fraction]:
        inclusive, exclusive = keywords.get(name.lower()), keywords.get(f"exclusive{name}")
        found = [] if inclusive is None else [exact(inclusive)]
        return found if exclusive is None else [*found, _just_past(exclusive, direction)]

    divisor = exact(keywords["multipleOf"]) if "multipleOf" in keywords else None
    return Number(
        max(bounds("Minimum", 1), default=None), min(bounds("Maximum", -1), default=None), divisor, integer
    )


def _just_past(bound: float, direction: int) -> Fraction:
    """0.99999999999999999999 is less than 1 on paper, and equal to it once parsed."""
    if abs(bound) >= 2**52:
        return Fraction(bound) + direction
    return exact(math.nextafter(bound, direction * math.inf))
