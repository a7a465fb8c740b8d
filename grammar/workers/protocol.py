"""What passes between a worker process and its owner."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from thinkgate.grammar.json_schema.findings import Finding, Findings


@dataclass(frozen=True)
class Job:
    method: Literal["compile", "report", "check"]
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
    has_open_keys: bool = False


@dataclass(frozen=True)
class Report:
    seconds: float
    backend: str | None = None
    findings: Findings = field(default_factory=Findings)
    error: str | None = None
    refused: tuple[Finding, ...] = ()
