"""What becomes of a schema's keywords, and the error for one that cannot be kept to."""

from __future__ import annotations

import json
from dataclasses import dataclass

from thinkgate.grammar.constraints import ConstraintError


@dataclass(frozen=True)
class Finding:
    keyword: str
    path: str
    """A JSON pointer to the subschema that holds the keyword, such as `#/properties/tags`."""
    reason: str | None = None
    entry: str | None = None
    """The one name in the keyword's list that is at fault, if the others are not."""


@dataclass(frozen=True)
class Findings:
    masked: tuple[Finding, ...] = ()
    checked_afterwards: tuple[Finding, ...] = ()
    annotations: tuple[Finding, ...] = ()
    readings: tuple[Finding, ...] = ()
    """How each malformed part of a tool that is not strict was read."""


class SchemaError(ConstraintError):
    def __init__(self, finding: Finding, subject: str = "The schema") -> None:
        super().__init__(finding, subject)
        self.finding, self.subject = finding, subject

    def __str__(self) -> str:
        keyword, path = shorten(self.finding.keyword), shorten(self.finding.path, 300)
        location = f"`{keyword}` at {path}" if keyword else path
        return f"{self.subject} cannot be served: {location} {shorten(self.finding.reason or '', 400)}."


class LimitError(SchemaError):
    """The schema is sound, but larger than is served."""


def shorten(text: str, length: int = 80) -> str:
    """Fit for a message, whatever the client sent."""
    text = text if len(text) <= length else f"{text[: length // 2]}...{text[-length // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def show(value: object) -> str:
    return shorten(json.dumps(value, ensure_ascii=False))
