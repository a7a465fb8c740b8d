"""Reads OpenAI's tools and `tool_choice`, nested as chat has them or flat as Responses does."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from thinkgate.grammar.constraints import Tool
from thinkgate.server.api.protocol import RequestModel
from thinkgate.server.api.structured_outputs import json_text
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.request import ToolChoice, ToolDefinition

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class _Function(RequestModel):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: Json | None = None


class _AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json] = Field(min_length=1)


def read_tools(given: list[Json]) -> tuple[ToolDefinition, ...]:
    tools: dict[str, ToolDefinition] = {}
    for index, tool in enumerate(given):
        where = f"tools[{index}]"
        if tool.get("type") not in (None, "function"):
            message = f"{where} has the type {tool['type']!r}; only function tools are supported."
            raise ApiError(message, f"{where}.type", code="unsupported_parameter")
        nested = "function" in tool
        function = (
            _Function.read(tool["function"], f"{where}.function") if nested else _Function.read(tool, where)
        )
        if function.name in tools:
            raise ApiError(f"Two tools are named {function.name!r}; give each a name of its own.", where)
        parameters = function.parameters or _NO_ARGUMENTS
        enforced = Tool(function.name, json_text(parameters, "tools"))
        tools[function.name] = ToolDefinition(enforced, parameters, function.description)
    return tuple(tools.values())


def read_tool_choice(choice: Any, parallel: bool) -> ToolChoice:
    if choice is None or choice in ("none", "auto", "required"):
        return ToolChoice(choice or "auto", (), parallel)
    kind = choice.get("type", "function") if isinstance(choice, dict) else None
    if kind == "function":
        return ToolChoice("required", (_name(choice),), parallel=False)
    if kind == "allowed_tools":
        allowed = _AllowedTools.read(choice.get("allowed_tools", choice), "tool_choice")
        return ToolChoice(allowed.mode, tuple(map(_name, allowed.tools)), parallel)
    message = f"tool_choice must be none, auto, required, a function or allowed_tools, got {choice!r:.100}."
    raise ApiError(message, "tool_choice")


def _name(tool: Json) -> str:
    return _Function.read(tool.get("function", tool), "tool_choice").name
