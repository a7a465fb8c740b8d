"""OpenAI's `custom` tools, which take text. The model sees a function of one string, `input`."""

from __future__ import annotations

import json
import re
from typing import Literal

from pydantic import Field

from thinkgate.grammar.constraints import Ebnf, Regex, Tool
from thinkgate.server.api.protocol import RequestModel
from thinkgate.server.errors import Json
from thinkgate.server.inputs.request import ToolDefinition

_VALUE_START = re.compile(r':\s*"')
# A high surrogate waits for the low one that completes its character.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*')


class _Format(RequestModel):
    type: Literal["text", "grammar"] = "text"
    grammar: Json | None = None


class _Grammar(RequestModel):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = Field(min_length=1)


class _Custom(RequestModel):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    format: Json = Field(default_factory=dict)


def read_custom(tool: Json, where: str, prefix: str = "") -> ToolDefinition:
    """Chat nests the tool's fields and its grammar's, and Responses has both flat."""
    tool, where = (tool["custom"], f"{where}.custom") if "custom" in tool else (tool, where)
    custom, where = _Custom.read(tool, where), f"{where}.format"
    form, description, grammar = _Format.read(custom.format, where), custom.description, None
    if form.type == "grammar" or form.grammar or custom.format.get("definition"):
        given = (
            _Grammar.read(form.grammar, f"{where}.grammar")
            if form.grammar
            else _Grammar.read(custom.format, where)
        )
        grammar = (Regex if given.syntax == "regex" else Ebnf)(given.definition)
        kind = "regular expression" if given.syntax == "regex" else "Lark grammar"
        description = f"{description}\n\nThe input must match this {kind}:\n{given.definition}".lstrip()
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
