"""Rewrites a tool's schema for a template that paraphrases it, as gpt-oss's and Gemma 4's do.

Such a template reads `type`, `enum`, `items` and `properties`, and shows no type where it meets a reference
or a union with null. This changes the prompt alone: the grammar enforces the schema as it was sent.
"""

from __future__ import annotations

import json
from typing import Any

from thinkgate.grammar.json_pointer import resolve_pointer
from thinkgate.server.errors import Json

# References can double a schema at every level. Beyond this much JSON for all tools, they keep only a type.
_MAX_INLINED_TEXT = 1 << 20
_MAX_DEPTH = 32
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number"}


class SchemaInliner:
    """For the tools of one request."""

    def __init__(self, text_defaults: bool) -> None:
        """`text_defaults` is for a template that joins an enum's default to a string."""
        self._text_defaults = text_defaults
        self._room = _MAX_INLINED_TEXT
        self._root: Json = {}
        self._sizes: dict[str, int] = {}

    def inline(self, schema: Json) -> Json:
        self._root, self._sizes = schema, {}
        return self._node(schema, ("#",))

    def _node(self, schema: Any, open_references: tuple[str, ...]) -> Json:
        if not isinstance(schema, dict):
            return {}
        node = {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}
        if isinstance(reference := node.pop("$ref", None), str):
            return self._node(self._target(reference, open_references) | node, (*open_references, reference))
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(node.get(keyword), list):
                node[keyword] = [self._node(branch, open_references) for branch in node[keyword]]
        if isinstance(node.get("properties"), dict):
            members = node["properties"].items()
            node["properties"] = {name: self._node(member, open_references) for name, member in members}
        if "items" in node:
            node["items"] = self._node(node["items"], open_references)
        return self._typed(_without_single_branches(node))

    def _target(self, reference: str, open_references: tuple[str, ...]) -> Json:
        target = resolve_pointer(reference, self._root)
        if not isinstance(target, dict):
            return {}
        if self._room > 0 and reference not in open_references and len(open_references) < _MAX_DEPTH:
            if reference not in self._sizes:
                self._sizes[reference] = len(json.dumps(target))
            self._room -= self._sizes[reference]
            return target
        return {"type": target["type"]} if isinstance(target.get("type"), str) else {}

    def _typed(self, node: Json) -> Json:
        if "const" in node:
            node["enum"] = [node.pop("const")]
        kinds = node.get("type")
        if kinds is None and isinstance(node.get("enum"), list):
            kinds = list({_TYPE_NAMES.get(type(value), "null") for value in node["enum"]})
        if isinstance(kinds, list) and len(others := [kind for kind in kinds if kind != "null"]) == 1:
            node |= {"type": others[0]} | ({"nullable": True} if "null" in kinds else {})
        if "properties" in node:
            node.setdefault("type", "object")
        listed = node.get("enum") or node.get("oneOf")
        if self._text_defaults and listed and not isinstance(node.get("default", ""), str):
            node["default"] = json.dumps(node["default"], ensure_ascii=False)
        return node


def _without_single_branches(node: Json) -> Json:
    """Pydantic writes `X | None` as a union, and wraps a reference that has a description in `allOf`."""
    for keyword in ("allOf", "anyOf", "oneOf"):
        if isinstance(branches := node.get(keyword), list):
            others = [branch for branch in branches if branch.get("type") != "null"]
            if len(others) == 1:
                del node[keyword]
                node = others[0] | node | ({"nullable": True} if len(branches) > 1 else {})
    return node
