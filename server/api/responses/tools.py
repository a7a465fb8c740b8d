"""The tools of Responses as plain functions, and each call of one as the client knows it.

A namespace's tools get its name before theirs, a tool search that the client runs is a function, and hosted tools
are skipped.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from thinkgate.server.api.protocol import RequestModel
from thinkgate.server.api.tools import (
    TOOL_SEARCH,
    described,
    distinct,
    is_hosted,
    namespace_prefix,
    read_tool,
)
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.request import ToolDefinition
from thinkgate.server.inputs.served_model import ServedModel

TOOL_ITEMS = ("additional_tools", "tool_search_output")

_SEARCH_FUNCTION = {
    "description": "Finds more tools, which can then be called.",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
}


class _ToolList(RequestModel):
    tools: list[Json] = Field(default_factory=list, max_length=10_000, fail_fast=True)


class _Namespace(_ToolList):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""


@dataclass(frozen=True)
class ClientTool:
    name: str
    namespace: str | None
    kind: Literal["function", "custom", "tool_search"]


@dataclass(frozen=True)
class _Sent:
    """A tool that has not been read yet."""

    fields: Json
    where: str
    namespace: str | None = None
    heading: str = ""
    """The namespace's description, which is shown once, with its first tool."""

    @property
    def name(self) -> str:
        return namespace_prefix(self.namespace) + str(self.fields.get("name"))


def is_client_search(item: Json) -> bool:
    """Whether a tool, a call or a result belongs to a tool search that the client runs."""
    execution = item.get("execution") or ("client" if item.get("call_id") else "server")
    return str(item.get("type")).startswith(TOOL_SEARCH) and execution == "client"


class ToolSet:
    """Beside a search that the client runs, a tool with `defer_loading` waits until a search has found it."""

    def __init__(self, model: ServedModel, given: list[Json], items: Any) -> None:
        """`items` is the request's input, in which a client may add tools as the conversation goes on."""
        self.by_name: dict[str, ClientTool] = {}
        """By the name that the model sees."""
        self.search_results: dict[str, str] = {}
        """The text of each search's result, by its path in the request."""
        declared, found = list(_flattened(given, "tools")), {}
        for index, item in enumerate(items if isinstance(items, list) else ()):
            if isinstance(item, dict) and item.get("type") in TOOL_ITEMS:
                where = f"input[{index}]"
                tools = list(_flattened(_ToolList.read(item, where).tools, f"{where}.tools"))
                if is_client_search(item):
                    found[where] = tools
                else:
                    declared += tools
        model.check_count([*declared, *(tool for tools in found.values() for tool in tools)], "tools")
        self.has_search = any(is_client_search(tool.fields) for tool in declared)
        self._deferred = {tool.name: tool for tool in declared if self._is_deferred(tool)}
        self._definitions = [self._read(tool) for tool in declared if not self._is_deferred(tool)]
        # Templates explain the format of calls only with a list of tools, so that list may not be empty.
        listed = not self._definitions
        for where, tools in found.items():
            definitions = [replace(self._read(tool), listed=listed) for tool in tools]
            self._definitions += definitions
            self.search_results[where] = "\n".join(map(described, definitions)) or "No tool was found."

    def definitions(self, required: list[str]) -> tuple[ToolDefinition, ...]:
        """`required` names the tools that are called or chosen. These are listed even if no search found them."""
        waiting = (name for name in required if name in self._deferred and name not in self.by_name)
        self._definitions += [self._read(self._deferred[name]) for name in waiting]
        return distinct(self._definitions)

    def _is_deferred(self, tool: _Sent) -> bool:
        return self.has_search and tool.fields.get("defer_loading") is True

    def _read(self, tool: _Sent) -> ToolDefinition:
        fields, prefix = tool.fields, namespace_prefix(tool.namespace)
        kind: Any = fields.get("type") or "function"
        if kind == TOOL_SEARCH:
            fields = {key: fields.get(key) or value for key, value in _SEARCH_FUNCTION.items()}
            fields["name"] = TOOL_SEARCH
        definition = read_tool(fields, tool.where, prefix)
        name = definition.tool.name
        known = ClientTool(name.removeprefix(prefix), tool.namespace, kind)
        if self.by_name.setdefault(name, known) != known:
            raise ApiError(f"Two different tools are named {name!r} in the prompt; rename one.", tool.where)
        if tool.heading:
            return replace(
                definition, description=f"{tool.heading}\n\n{definition.description or ''}".rstrip()
            )
        return definition


def _flattened(given: list[Json], param: str) -> Iterator[_Sent]:
    for index, tool in enumerate(given):
        where = f"{param}[{index}]"
        if tool.get("type") == "namespace":
            namespace = _Namespace.read(tool, where)
            for position, member in enumerate(namespace.tools):
                heading = "" if position else namespace.description
                yield _Sent(member, f"{where}.tools[{position}]", namespace.name, heading)
        elif is_client_search(tool) or not is_hosted(tool.get("type")):
            yield _Sent(tool, where)
