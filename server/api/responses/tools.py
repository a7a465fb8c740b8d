"""The tools of Responses as plain functions, and each call of one as the client knows it.

A `custom` tool is a function of one string, a namespace's tools get its name before theirs, and hosted tools
are skipped.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from thinkgate.grammar.constraints import Ebnf, Regex, Tool
from thinkgate.server.api.protocol import RequestModel
from thinkgate.server.api.tools import distinct, is_hosted, namespace_prefix, read_function
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.request import ToolDefinition

TOOL_ITEMS = ("additional_tools", "tool_search_output")

_VALUE_START = re.compile(r':\s*"')
# A high surrogate waits for the low one that completes its character.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*')


class _InputFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Custom(RequestModel):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    format: _InputFormat = _InputFormat()


class _ToolList(RequestModel):
    tools: list[Json] = Field(default_factory=list, max_length=10_000, fail_fast=True)


class _Namespace(_ToolList):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""


@dataclass(frozen=True)
class ClientTool:
    name: str
    namespace: str | None
    is_custom: bool


class ToolSet:
    def __init__(self, given: list[Json], items: Any) -> None:
        """`items` is the request's input, in which a client may add tools as the conversation goes on."""
        self.by_name: dict[str, ClientTool] = {}
        """By the name that the model sees."""
        definitions = list(self._read(given, "tools"))
        for index, item in enumerate(items if isinstance(items, list) else ()):
            if isinstance(item, dict) and item.get("type") in TOOL_ITEMS:
                where = f"input[{index}]"
                definitions += self._read(_ToolList.read(item, where).tools, f"{where}.tools")
        self.definitions = distinct(definitions)

    def _read(self, given: list[Json], param: str) -> Iterator[ToolDefinition]:
        for index, tool in enumerate(given):
            where = f"{param}[{index}]"
            if tool.get("type") == "namespace":
                namespace = _Namespace.read(tool, where)
                for position, member in enumerate(namespace.tools):
                    each = self._one(member, f"{where}.tools[{position}]", namespace.name)
                    # The namespace's description is shown once, with its first tool.
                    texts = filter(None, ("" if position else namespace.description, each.description))
                    yield replace(each, description="\n\n".join(texts) or None)
            elif not is_hosted(tool.get("type")):
                yield self._one(tool, where, None)

    def _one(self, tool: Json, where: str, namespace: str | None) -> ToolDefinition:
        prefix, is_custom = namespace_prefix(namespace), tool.get("type") == "custom"
        definition = (_read_custom if is_custom else read_function)(tool, where, prefix)
        name = definition.tool.name
        known = ClientTool(name.removeprefix(prefix), namespace, is_custom)
        if self.by_name.setdefault(name, known) != known:
            raise ApiError(f"Two different tools are named {name!r} in the prompt; rename one.", where)
        return definition


def _read_custom(tool: Json, where: str, prefix: str) -> ToolDefinition:
    custom, grammar = _Custom.read(tool, where), None
    form, description = custom.format, custom.description
    if form.type == "grammar":
        if not form.definition:
            param = f"{where}.format.definition"
            raise ApiError(f"{param} is required.", param, code="missing_required_parameter")
        grammar = (Regex if form.syntax == "regex" else Ebnf)(form.definition)
        kind = "regular expression" if form.syntax == "regex" else "Lark grammar"
        description = f"{description}\n\nThe input must match this {kind}:\n{form.definition}".lstrip()
    enforced = Tool.custom(prefix + custom.name, grammar)
    return ToolDefinition(enforced, json.loads(enforced.parameters), description or None)


class CustomInput:
    """Takes a custom tool's text out of its call's arguments, `{"input": "..."}`, as they arrive in pieces."""

    def __init__(self) -> None:
        self._pending = ""
        self._in_value = False

    def feed(self, arguments: str) -> str:
        self._pending += arguments
        if not self._in_value:
            if not (found := _VALUE_START.search(self._pending)):
                return ""
            self._pending, self._in_value = self._pending[found.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._pending)
        assert whole is not None
        self._pending = self._pending[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"')
        return text
