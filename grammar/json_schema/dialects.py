"""The dialects of JSON Schema: which one a schema is written in, and whether it fits that metaschema."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jsonschema
import referencing
import referencing.jsonschema

from thinkgate.grammar.json_pointer import pointer
from thinkgate.grammar.json_schema.findings import Finding, SchemaError, show

ONE_SCHEMA = frozenset(
    {"additionalItems", "additionalProperties", "contains", "else", "if", "items", "not", "propertyNames"}
    | {"then", "unevaluatedItems", "unevaluatedProperties"}
)
SCHEMA_LIST = frozenset({"allOf", "anyOf", "items", "oneOf", "prefixItems"})
DEFINITIONS = frozenset({"$defs", "definitions"})
SCHEMA_MAP = DEFINITIONS | {"dependencies", "dependentSchemas", "patternProperties", "properties"}
_NUM_TYPES = 7


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    validator: Any
    references: referencing.Specification[Any]
    companions: frozenset[str]
    """Keywords that jsonschema reads as part of another."""
    lone_reference: bool = False
    """`$ref` switches off the keywords beside it."""

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(self.validator.VALIDATORS) | self.companions

    @cached_property
    def metaschema(self) -> Any:
        return self.validator(self.validator.META_SCHEMA)


_BRANCHES = frozenset({"then", "else"})
_COUNTS = _BRANCHES | {"minContains", "maxContains"}
_FLAGS = frozenset({"exclusiveMinimum", "exclusiveMaximum"})
_SPECIFICATIONS = referencing.jsonschema
DIALECTS = {
    "2020-12": Dialect(
        "draft 2020-12", jsonschema.Draft202012Validator, _SPECIFICATIONS.DRAFT202012, _COUNTS
    ),
    "2019-09": Dialect(
        "draft 2019-09", jsonschema.Draft201909Validator, _SPECIFICATIONS.DRAFT201909, _COUNTS
    ),
    "07": Dialect("draft 7", jsonschema.Draft7Validator, _SPECIFICATIONS.DRAFT7, _BRANCHES, True),
    "06": Dialect("draft 6", jsonschema.Draft6Validator, _SPECIFICATIONS.DRAFT6, frozenset(), True),
    "04": Dialect("draft 4", jsonschema.Draft4Validator, _SPECIFICATIONS.DRAFT4, _FLAGS, True),
}


def dialect_of(schema: Any) -> Dialect | None:
    """None where the schema names no dialect of the standard."""
    named = schema.get("$schema") if isinstance(schema, dict) else None
    found = re.search(r"json-schema\.org/draft[-/]([\d-]+)/", named) if isinstance(named, str) else None
    if found and found[1] not in DIALECTS:
        raise SchemaError(Finding("$schema", "#", f"names {show(named)}; use a draft from 4 to 2020-12"))
    return DIALECTS[found[1]] if found else None


def subschemas(keyword: str, value: Any, path: str) -> Iterator[tuple[Any, str]]:
    """The schemas directly under one keyword, with their paths."""
    if keyword in SCHEMA_LIST and isinstance(value, list):
        yield from ((inner, pointer(path, keyword, index)) for index, inner in enumerate(value))
    elif keyword in SCHEMA_MAP and isinstance(value, dict):
        for name, inner in value.items():
            if not (keyword == "dependencies" and isinstance(inner, list)):
                yield inner, pointer(path, keyword, name)
    elif keyword in ONE_SCHEMA:
        yield value, pointer(path, keyword)


def metaschema_error(dialect: Dialect, keyword: str, value: Any) -> str | None:
    """What the metaschema has against one keyword, its subschemas apart.

    A whole schema takes jsonschema about a millisecond a subschema. Reduced to their outlines, nearly all
    keywords have been seen before.
    """
    if keyword in ("default", "const") or (keyword == "required" and value == []):
        return None
    if keyword in SCHEMA_LIST and isinstance(value, list):
        value = [{}][: len(value)]
    elif keyword in SCHEMA_MAP and isinstance(value, dict):
        value = _lists_outline(inner for inner in value.values() if isinstance(inner, list))
    elif keyword == "dependentRequired" and isinstance(value, dict):
        value = _lists_outline(value.values())
    elif keyword == "$vocabulary" and isinstance(value, dict):
        value = {"": next((flag for flag in value.values() if not isinstance(flag, bool)), True)}
    elif keyword == "type" and isinstance(value, list):
        value = value[: _NUM_TYPES + 1]
    elif keyword in ONE_SCHEMA and isinstance(value, dict | bool):
        value = {}
    elif keyword in ("enum", "examples") and isinstance(value, list):
        value = [0]
    elif keyword == "required":
        value = _names_outline(value)
    elif isinstance(value, str) and keyword in ("$id", "id", "$ref", "description", "title", "pattern"):
        value = ""
    outline = json.dumps({keyword: value})
    return (_metaschema_error if len(outline) < 200 else _metaschema_error.__wrapped__)(dialect, outline)


def _names_outline(names: Any) -> Any:
    """jsonschema takes quadratic time to look for repeats in a list of mixed types, so it sees one entry."""
    if not isinstance(names, list) or not names:
        return names
    return [next((name for name in names if not isinstance(name, str)), "")]


def _lists_outline(lists: Iterable[Any]) -> dict[str, Any]:
    """jsonschema takes over a millisecond for each list of names that it finds wrong, so it sees the worst one."""
    outlines = list(map(_names_outline, lists))
    wrong = [outline for outline in outlines if outline not in ([], [""])]
    return {"": wrong[0]} if wrong else {"": []} if [] in outlines else {}


@lru_cache(maxsize=4096)
def _metaschema_error(dialect: Dialect, outline: str) -> str | None:
    errors = dialect.metaschema.iter_errors(json.loads(outline))
    # Draft 4 wants a bound beside `exclusiveMinimum`, which an outline never has.
    error = jsonschema.exceptions.best_match(error for error in errors if error.validator != "dependencies")
    return error and str(error.message)
