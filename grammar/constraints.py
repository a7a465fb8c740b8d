"""What a request may ask of its answer. Plain, hashable data: a constraint is its own cache key.

Schemas and tags are kept as JSON text, in the key order that the client sent.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


class ConstraintError(ValueError):
    """A constraint that cannot be kept to. The message names the cause and, in a schema, the path."""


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


@dataclass(frozen=True)
class StructuralTag:
    tag: str
    """The whole `{"type": "structural_tag", ...}` object, in the current or the legacy form."""


AnswerConstraint = JsonSchema | Regex | Choice | Ebnf | StructuralTag


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: str
    """The JSON schema of the arguments."""


@dataclass(frozen=True)
class ToolUse:
    """Calls in the model's own format, or an answer. A named or allowed choice is a shorter `tools`."""

    call_format: str
    tools: tuple[Tool, ...]
    choice: Literal["none", "auto", "required"] = "auto"
    parallel: bool = True
    answer: AnswerConstraint | None = None
    """What a reply that calls nothing must fit. None leaves it free text."""


Constraint = AnswerConstraint | ToolUse


@dataclass(frozen=True)
class GrammarSettings:
    backend: Literal["auto", "xgrammar", "guidance"] = "auto"
    any_whitespace: bool = True
    """False overrides every request, tool arguments too."""
    compile_seconds: float = 10.0
    cache_bytes: int = 256 << 20
