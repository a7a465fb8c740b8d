"""What a request may ask of its answer. Plain, hashable data: a constraint is its own cache key.

Schemas and tags are kept as JSON text, in the key order that the client sent.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Literal, TypeVar

_LARK_SIGN = re.compile(r"^[ \t\ufeff]*(?:%llguidance\b|[?!]?start\s*(?:\.-?\d+)?:(?!:))", re.MULTILINE)
_Problem = TypeVar("_Problem", bound="ConstraintError | Violation")


class ConstraintError(ValueError):
    """A constraint that cannot be kept to. The message names the cause and, in a schema, the path."""

    in_tools = False
    """The cause is one of the request's tools, and not the constraint on its answer."""


class Violation(str):
    """What final validation found wrong with an answer, as a clause."""

    in_tools = False
    """A tool call was at fault, and not an answer given in place of calls."""


def blame_tools(problem: _Problem) -> _Problem:
    problem.in_tools = True
    return problem


@dataclass(frozen=True)
class JsonSchema:
    schema: str
    any_whitespace: bool = True
    """False fixes the separators as `", "` and `": "`, which lets the grammar force more tokens."""


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class Choice:
    options: tuple[str, ...]


@dataclass(frozen=True)
class Ebnf:
    """A context-free grammar, in GBNF or Lark syntax."""

    text: str

    @property
    def is_lark(self) -> bool:
        return _LARK_SIGN.search(self.text) is not None


@dataclass(frozen=True)
class StructuralTag:
    tag: str
    """The whole `{"type": "structural_tag", ...}` object, in the current or the legacy form."""


AnswerConstraint = JsonSchema | Regex | Choice | Ebnf | StructuralTag

CUSTOM_ARGUMENT = "input"
_CUSTOM_PARAMETERS = json.dumps(
    {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
        "required": [CUSTOM_ARGUMENT],
        "additionalProperties": False,
    }
)


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: str
    """The JSON schema of the arguments."""
    strict: bool = True
    """False reads a malformed schema for its evident meaning, as `repair_schema` does, and never refuses it.

    The call parser repairs nothing, so the server sends `parameters` that have been through `repair_schema`.
    """
    input_grammar: Regex | Ebnf | None = None
    """What the whole of a custom tool's `input` must match."""

    @classmethod
    def custom(cls, name: str, grammar: Regex | Ebnf | None = None) -> Tool:
        """One of OpenAI's `custom` tools, which take text: a function with one string argument, `input`.

        Show the model its `parameters`. A call's text is `json.loads(call.arguments)["input"]`. It is free,
        or held to `grammar`: `Regex(definition)` or, for Lark, `Ebnf(definition)`.
        """
        return cls(name, _CUSTOM_PARAMETERS, input_grammar=grammar)


@dataclass(frozen=True)
class ToolUse:
    """Calls in the model's own format, or an answer. A named or allowed choice is a shorter `tools`."""

    call_format: str
    tools: tuple[Tool, ...]
    choice: Literal["none", "auto", "required"] = "auto"
    parallel: bool = True
    answer: AnswerConstraint | None = None
    """What a reply that calls nothing must fit. None leaves it free text."""

    def tools_by_name(self) -> dict[str, Tool]:
        """Of several tools with one name, the first counts."""
        named: dict[str, Tool] = {}
        for tool in self.tools:
            named.setdefault(tool.name, tool)
        return named


Constraint = AnswerConstraint | ToolUse


@dataclass(frozen=True)
class GrammarSettings:
    backend: Literal["auto", "xgrammar", "guidance"] = "auto"
    any_whitespace: bool = True
    """False overrides every request, tool arguments too."""
    compile_seconds: float = 10.0
    cache_bytes: int = 256 << 20
