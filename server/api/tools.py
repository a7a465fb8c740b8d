"""Reads OpenAI's tools and `tool_choice`, nested as chat has them or flat as Responses does."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import AliasChoices, Field

from thinkgate.grammar.constraints import Tool
from thinkgate.server.api.chat_messages import as_text
from thinkgate.server.api.custom_tools import read_custom
from thinkgate.server.api.protocol import RequestModel
from thinkgate.server.api.structured_outputs import check_embedded_size, json_text
from thinkgate.server.api.tool_repair import repaired
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.request import ToolChoice, ToolDefinition

TOOL_SEARCH = "tool_search"
"""The type of Responses' search tool, and its name in the prompt when the client runs it."""

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_HOSTED = (
    "advisor",
    "bash_code_execution",
    "code_execution",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "server_tool_use",
    "text_editor_code_execution",
    "tool_search",
    "web_fetch",
    "web_search",
)


class _Named(RequestModel):
    name: str = Field(min_length=1, max_length=256)


class Function(_Named):
    description: Any = None
    parameters: Any = Field(None, validation_alias=AliasChoices("parameters", "input_schema", "inputSchema"))
    strict: bool = False

    def definition(self, where: str) -> ToolDefinition:
        """With the schema as it was sent. `distinct` repairs that of a tool that is not strict."""
        schema = self.parameters or _NO_ARGUMENTS
        check_embedded_size(schema, f"{where}.parameters")
        if self.strict and not isinstance(schema, dict):
            raise ApiError(
                f"{where}.parameters must be an object, got {schema!r:.100}.", f"{where}.parameters"
            )
        schema = {"type": "object"} if schema is True else schema
        text = json_text(schema, "tools") if isinstance(schema, dict) else json.dumps(schema)
        description = None if self.description is None else as_text(self.description)
        return ToolDefinition(Tool(self.name, text, self.strict), schema, description)


class _AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json] = Field(min_length=1, max_length=10_000, fail_fast=True)


def read_tool(tool: Json, where: str, prefix: str = "") -> ToolDefinition:
    if tool.get("type") == "custom":
        return read_custom(tool, where, prefix)
    if tool.get("type") not in (None, "function"):
        raise unsupported_tool(tool, where)
    fields, where = (tool["function"], f"{where}.function") if "function" in tool else (tool, where)
    function = Function.read(fields, where)
    function.name, function.strict = prefix + function.name, function.strict or tool.get("strict") is True
    return function.definition(where)


def unsupported_tool(tool: Json, where: str) -> ApiError:
    message = (
        f"{where} has the type {tool['type']!r:.100}, which is not supported; describe it as a function."
    )
    return ApiError(message, f"{where}.type", code="unsupported_parameter")


def distinct(definitions: Iterable[ToolDefinition]) -> tuple[ToolDefinition, ...]:
    """A tool that is sent twice counts once. With two schemas under one name, a call could fit the wrong one."""
    by_name: dict[str, ToolDefinition] = {}
    for each in definitions:
        first = by_name.setdefault(each.tool.name, each)
        if (first.parameters, first.tool.input_grammar) != (each.parameters, each.tool.input_grammar):
            message = f"Two tools with different parameters are named {each.tool.name!r}; rename one."
            raise ApiError(message, "tools")
    return repaired(by_name.values())


def described(definition: ToolDefinition) -> str:
    """A tool that a search found, as the search's result shows it. In the list of tools it would empty the cache."""
    return as_text(definition.for_template()["function"])


def read_tool_choice(choice: Any, parallel: bool, has_search: bool = False) -> ToolChoice:
    """`has_search` says that one of the tools is a search that the client runs."""
    if choice is None or choice in ("none", "auto", "required"):
        return ToolChoice(choice or "auto", (), parallel)
    kind = choice.get("type", "function") if isinstance(choice, dict) else None
    if kind in ("function", "custom"):
        return ToolChoice("required", (_name(choice),), parallel=False)
    if kind == TOOL_SEARCH and has_search:
        return ToolChoice("required", (TOOL_SEARCH,), parallel=False)
    if kind == "allowed_tools":
        allowed = _AllowedTools.read(choice.get("allowed_tools", choice), "tool_choice")
        names = tuple(_name(tool) for tool in allowed.tools if not is_hosted(tool.get("type")))
        if has_search and any(tool.get("type") == TOOL_SEARCH for tool in allowed.tools):
            names += (TOOL_SEARCH,)
        if not names and allowed.mode == "required":
            raise ApiError("tool_choice allows hosted tools alone, and this server runs none.", "tool_choice")
        return ToolChoice(allowed.mode if names else "none", names, parallel)
    message = f"tool_choice must be none, auto, required, a function or allowed_tools, got {choice!r:.100}."
    raise ApiError(message, "tool_choice")


def is_hosted(kind: Any) -> bool:
    """Whether a tool, or an item of history, has the type of one that OpenAI or Anthropic runs itself."""
    return isinstance(kind, str) and kind.startswith(_HOSTED)


def namespace_prefix(namespace: Any) -> str:
    """The model sees a namespace's tools as plain ones, with this before their names."""
    return f"{namespace.removesuffix('__')}__" if namespace and isinstance(namespace, str) else ""


def _name(tool: Json) -> str:
    named = _Named.read(tool.get("function") or tool.get("custom") or tool, "tool_choice")
    return namespace_prefix(tool.get("namespace")) + named.name
