"""Reads the type names of other languages, such as `OBJECT`, `int` or `Optional[list[str]]`, as schemas."""

from __future__ import annotations

import re
from typing import Any

Schema = dict[str, Any]

_ALIASES = {
    "string": "string str text char varchar bytes date datetime date-time time uuid url uri email path",
    "integer": "integer int int8 int16 int32 int64 uint uint32 uint64 i32 i64 u32 u64 long short bigint",
    "number": "number float float32 float64 f32 f64 double decimal numeric real",
    "boolean": "boolean bool",
    "array": "array list tuple set frozenset sequence iterable arraylist vec",
    "object": "object dict dictionary map mapping hashmap record struct",
    "null": "null none nonetype nil undefined",
}
_TYPES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}
_GENERIC = re.compile(r"([\w.]+)\s*[\[<](.*)[\]>]", re.DOTALL)
_MAX_LENGTH = 200
_MAX_ALTERNATIVES = 16


def read_type(name: Any) -> Schema:
    """The schema that a name, or a list of alternative names, stands for. An unknown name allows anything."""
    if isinstance(name, list):
        return _union([read_type(item) if not isinstance(item, list) else {} for item in name])
    if name is None:
        return {"type": "null"}
    return _read(name.lower()) if isinstance(name, str) and len(name) <= _MAX_LENGTH else {}


def _read(name: str) -> Schema:
    options = [part for part in _split(name.replace(" or ", "|"), "|,") if part != "optional"]
    if len(options) != 1:
        return _union([_read(option) for option in options])
    name = options[0]
    if name.endswith("[]"):
        return _container("array", [name[:-2]])
    generic = _GENERIC.fullmatch(name)
    head = (generic[1] if generic else name).removeprefix("typing.")
    if generic and head in ("optional", "union"):
        return _read(generic[2] + "|null" * (head == "optional"))
    if head not in _TYPES:
        return {}
    return _container(_TYPES[head], _split(generic[2], ",") if generic else [])


def _container(kind: str, parameters: list[str]) -> Schema:
    keyword = {("array", 1): "items", ("object", 2): "additionalProperties"}.get((kind, len(parameters)))
    inner = _read(parameters[-1]) if keyword else {}
    return {"type": kind, keyword: inner} if keyword and inner else {"type": kind}


def _union(options: list[Schema]) -> Schema:
    distinct = list({repr(option): option for option in options}.values())
    if not distinct or not all(distinct) or len(distinct) > _MAX_ALTERNATIVES:
        return {}
    if len(distinct) == 1:
        return distinct[0]
    if all(list(option) == ["type"] and isinstance(option["type"], str) for option in distinct):
        return {"type": [option["type"] for option in distinct]}
    return {"anyOf": distinct}


def _split(text: str, separators: str) -> list[str]:
    """At the separators that stand outside all brackets."""
    parts, depth = [""], 0
    for char in text:
        depth += (char in "[<") - (char in "]>")
        if char in separators and not depth:
            parts.append("")
        else:
            parts[-1] += char
    return [part.strip() for part in parts if part.strip()]
