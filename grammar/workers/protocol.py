"""What passes between a worker process and its owner."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from thinkgate.grammar.backends.key_scanner import KeySyntax
from thinkgate.grammar.constraints import Ebnf, GrammarSettings
from thinkgate.grammar.json_schema.findings import Finding, Findings

FORK, FORK_WITH_XGRAMMAR = b"w", b"x"
"""What the fork server is sent, with the new worker's socket."""


@dataclass(frozen=True)
class Job:
    method: Literal["compile", "report", "check", "objections", "repair"]
    """Of `thinkgate.grammar.workers.jobs.Jobs`."""
    arguments: tuple[Any, ...]
    seconds: float
    quick_seconds: float | None = None
    """The processor time that a first attempt gets. None marks the second, which runs at low priority."""


@dataclass(frozen=True)
class JobResult:
    outcome: Any
    """The method's result, or the ConstraintError that it raised."""
    recycle: bool


@dataclass(frozen=True)
class Compiled:
    """A grammar that its library has loaded once, and that is therefore safe to load again."""

    backend: Literal["guidance", "xgrammar"]
    source: str
    """Lark for llguidance, a serialized grammar for xgrammar."""
    checked_afterwards: bool = False
    keys: KeySyntax | None = None
    """Set where the rules alone cannot keep an object's keys distinct."""
    slow: bool = False
    """Its masks were slow on the probe, or their cost cannot be foreseen."""
    rules: bytes | None = None
    """The pickled start rule, where masks are worth caching by the automaton's state."""


@dataclass(frozen=True)
class Report:
    seconds: float
    backend: str | None = None
    findings: Findings = field(default_factory=Findings)
    error: str | None = None
    refused: tuple[Finding, ...] = ()


def needs_xgrammar(constraint: object, settings: GrammarSettings) -> bool:
    """GBNF has no lexer, and llguidance's would change what some grammars mean."""
    if isinstance(constraint, Ebnf):
        return settings.backend != "guidance" and not constraint.is_lark
    return settings.backend == "xgrammar"
