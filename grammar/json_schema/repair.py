"""Reads a tool's malformed schema for its evident meaning, or leaves it open where it has none.

A sound schema comes back equal, with no readings, and so does one that has been repaired. No pattern is read
here. What only compiling reveals, such as a broken pattern, is left to `frontend/tool_schema.py`.
"""

from __future__ import annotations

import json
import re
from collections import ChainMap
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from thinkgate.grammar.json_pointer import escaped, pointer, resolve_pointer
from thinkgate.grammar.json_schema.dialects import (
    DEFINITIONS,
    DIALECTS,
    ONE_SCHEMA,
    SCHEMA_LIST,
    SCHEMA_MAP,
    dialect_of,
    metaschema_error,
)
from thinkgate.grammar.json_schema.findings import Finding, SchemaError, show
from thinkgate.grammar.json_schema.type_names import Schema, read_type

Scope = ChainMap[str, str]
"""The path of each definition by its name, nearest first."""

_NUMERIC = re.compile(r"(min|max)(imum|Length|Items|Properties|Contains)|exclusiveM..imum|multipleOf")
_BEFORE_NAME = re.compile(r"^.*?/(\$defs|definitions|schemas)/")
_FLAGS = ("additionalProperties", "nullable", "required", "uniqueItems")
_JSON_TYPES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def repair_schema(schema: Any) -> tuple[Any, tuple[Finding, ...]]:
    """A tool's `parameters` as they are to be read, and each place where that differs from what was sent.

    `schema` is any parsed JSON, and is not changed. The result describes an object.
    """
    repair = _Repair()
    return repair.run(schema), tuple(repair.readings)


class _Repair:
    def __init__(self) -> None:
        self.readings: list[Finding] = []
        self._dialect = DIALECTS["2020-12"]
        self._is_declared = self._has_inner_resources = False
        self._waiting: list[tuple[Schema, str, Scope | None]] = []
        self._definitions: dict[str, str] = {}

    def run(self, schema: Any) -> Any:
        if schema is True:
            return schema
        root = self._root(schema)
        self._waiting.append((root, "#", ChainMap()))
        references = []
        for node, path, outer in self._waiting:
            self._mend(node, path)
            # An inner `$id` changes what the references under it mean, so those are left alone.
            if node is not root and self._dialect.references.id_of(node) is not None:
                self._has_inner_resources, outer = True, None
            scope = self._descend(node, path, outer)
            if scope is not None and isinstance(node.get("$ref"), str):
                references.append((node, path, scope))
        kinds = root.get("type", "object")
        if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
            self._replace(root, "#", "type", "object")
        for node, path, scope in references:
            self._reference(root, node, path, scope)
        return root

    def _root(self, schema: Any) -> Schema:
        root = _parsed(schema)
        if not isinstance(root, dict):
            root = {"type": "object"} if schema else {"type": "object", "properties": {}}
        if root is not schema:
            self.readings.append(Finding("", "#", f"{show(schema)} is read as {show(root)}"))
        root = dict(root)
        try:
            declared = dialect_of(root)
            self._dialect, self._is_declared = declared or self._dialect, declared is not None
        except SchemaError:
            self._drop(root, "#", "$schema")
        return root

    def _replace(self, node: Schema, path: str, keyword: str, value: Any) -> None:
        self.readings.append(Finding(keyword, path, f"{show(node.get(keyword))} is read as {show(value)}"))
        node[keyword] = value

    def _drop(self, node: Schema, path: str, keyword: str, why: str = "is malformed") -> None:
        self.readings.append(Finding(keyword, path, f"{show(node.pop(keyword))} {why}, and is left out"))

    def _mend(self, node: Schema, path: str) -> None:
        """The keywords of one subschema, but not the subschemas under them."""
        for keyword, value in list(node.items()):
            if isinstance(value, str) and (keyword in _FLAGS or _NUMERIC.fullmatch(keyword)):
                wanted = (bool,) if keyword in _FLAGS else (int, float)
                if type(meant := _parsed(value.lower())) in wanted:
                    self._replace(node, path, keyword, meant)
        self._type(node, path)
        self._properties(node, path)
        self._required(node, path)
        self._enum(node, path)
        for keyword, value in list(node.items()):
            if self._is_malformed(keyword, value):
                self._drop(node, path, keyword)

    def _is_malformed(self, keyword: str, value: Any) -> bool:
        if keyword in ONE_SCHEMA and isinstance(value, str):
            return not read_type(value)
        if not metaschema_error(self._dialect, keyword, value):
            return False
        has_older_form = not self._is_declared and keyword.startswith(("items", "exclusive"))
        return not has_older_form or metaschema_error(DIALECTS["04"], keyword, value) is not None

    def _type(self, node: Schema, path: str) -> None:
        if "type" not in node or not metaschema_error(self._dialect, "type", node["type"]):
            return
        written = node["type"]
        meant = dict(written) if isinstance(written, dict) else read_type(written) if written else {}
        if "type" in meant:
            inner = meant.pop("type")
            meant = (read_type(inner) if inner else {}) | meant
        if not meant:
            return self._drop(node, path, "type", "is not a known type")
        self.readings.append(Finding("type", path, f"{show(written)} is read as {show(meant)}"))
        if "type" not in meant:
            del node["type"]
        node.update({key: value for key, value in meant.items() if key == "type" or key not in node})

    def _properties(self, node: Schema, path: str) -> None:
        listed = node.get("properties")
        if not isinstance(listed, list):
            return
        properties: Schema = {}
        for entry in listed:
            if isinstance(entry, str):
                properties[entry] = {}
            elif isinstance(entry, dict) and isinstance(entry.get("name"), str):
                properties[entry["name"]] = {key: value for key, value in entry.items() if key != "name"}
            elif isinstance(entry, dict):
                properties |= entry
        self._replace(node, path, "properties", properties)

    def _required(self, node: Schema, path: str) -> None:
        properties = node["properties"] if isinstance(node.get("properties"), dict) else {}
        written = node.get("required", [])
        names = written if isinstance(written, list) else []
        if isinstance(written, str):
            names = [written] if written in properties else re.findall(r"[^\s,\[\]'\"]+", written)
        elif isinstance(written, bool):
            self._drop(node, path, "required", "belongs in the list of the object that holds this property")
        if isinstance(properties.get("required"), list) and not names:
            # The list has slipped one level down.
            names, properties = properties["required"], dict(properties)
            self.readings.append(Finding("properties", path, "holds the list of `required`"))
            del properties["required"]
            node["properties"] = properties
        flagged = [
            key
            for key, inner in properties.items()
            if isinstance(inner, dict) and str(inner.get("required"))[:5].lower() == "true"
        ]
        is_closed = node.get("additionalProperties") is False and "patternProperties" not in node
        possible = (
            name
            for name in names + flagged
            if isinstance(name, str) and (name in properties or not is_closed)
        )
        meant = list(dict.fromkeys(possible))
        if meant != node.get("required", []):
            self._replace(node, path, "required", meant)

    def _enum(self, node: Schema, path: str) -> None:
        values, kinds = node.get("enum"), node.get("type")
        if not values or not isinstance(values, list) or kinds is None:
            return
        found = {_JSON_TYPES.get(type(value), "number") for value in values}
        found |= {"integer"} if "number" in found else set()
        if found.intersection(kinds if isinstance(kinds, list) else [kinds]):
            return
        items = node.get("items", {})
        if kinds == "array" and isinstance(items, dict):
            self.readings.append(Finding("enum", path, "is read as listing the array's items"))
            node["items"] = {"enum": node.pop("enum")} | items
        else:
            self._drop(node, path, "type", "fits no value of `enum`")

    def _descend(self, node: Schema, path: str, outer: Scope | None) -> Scope | None:
        """Queue a copy of each subschema, and put it in the original's place."""
        defined = {
            name: pointer(path, keyword, name)
            for keyword in sorted(DEFINITIONS)
            if isinstance(node.get(keyword), dict)
            for name in node[keyword]
        }
        for name, location in defined.items():
            self._definitions.setdefault(name, location)
        scope = outer.new_child(defined) if defined and outer is not None else outer

        def copy(inner: Any, *steps: str | int) -> Any:
            if isinstance(inner, bool) or (steps[0] == "dependencies" and isinstance(inner, list)):
                return inner
            meant = dict(inner) if isinstance(inner, dict) else read_type(inner) if inner else {}
            if not isinstance(inner, dict):
                reason = f"{show(inner)} is read as {show(meant)}"
                self.readings.append(Finding("", pointer(path, *steps), reason))
            self._waiting.append((meant, pointer(path, *steps), scope))
            return meant

        for keyword, value in node.items():
            if keyword in SCHEMA_LIST and isinstance(value, list):
                node[keyword] = [copy(inner, keyword, index) for index, inner in enumerate(value)]
            elif keyword in SCHEMA_MAP and isinstance(value, dict):
                node[keyword] = {name: copy(inner, keyword, name) for name, inner in value.items()}
            elif keyword in ONE_SCHEMA:
                node[keyword] = copy(value, keyword)
        return scope

    def _reference(self, root: Schema, node: Schema, path: str, scope: Scope) -> None:
        """A reference that leads nowhere means the nearest definition with its name, if there is one."""
        reference = node["$ref"]
        base, _, fragment = reference.partition("#")
        is_anchor = fragment and not fragment.startswith("/")
        if (base and ("$id" in root or self._has_inner_resources)) or (not base and is_anchor):
            return
        if escaped(reference, root) == reference and isinstance(
            resolve_pointer(reference, root), dict | bool
        ):
            return
        # A definition's name may hold slashes that the reference does not escape.
        whole = _BEFORE_NAME.sub("", reference, count=1)
        written = (whole, reference.rpartition("/")[2])
        names = (whole, *(unquote(name).replace("~1", "/").replace("~0", "~") for name in written))
        locations = (scope.get(name) or self._definitions.get(name) for name in names)
        if location := next(filter(None, locations), None):
            self._replace(node, path, "$ref", quote(location, "#/$~", errors="replace"))
        else:
            self._drop(node, path, "$ref", "is not in the schema")


def _parsed(value: Any) -> Any:
    """What a string spells, if it is JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value, parse_constant=int)  # `int` refuses NaN and Infinity.
    return value
