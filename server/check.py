"""`thinkgate check` and `POST /v1/schemas/check`: what will become of each keyword of a schema.

The report comes from the worker that compiles for serving, under the same limits, so the two agree.
"""

from __future__ import annotations

import argparse
import json
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grammar.constraints import ConstraintError, GrammarSettings, JsonSchema
from grammar.messages import Report

if TYPE_CHECKING:
    from grammar.workers import Workers
    from reasoning.vocabulary import Vocabulary

_SECTIONS = {
    "refused": "Refused",
    "checked_afterwards": "Checked on the finished answer, which is held back until then",
    "masked": "Enforced by the masks",
    "annotations": "Annotations, which constrain nothing",
}
_EXIT_REFUSED, _EXIT_UNREADABLE = 1, 2


class Checker:
    def __init__(self, vocabulary: Vocabulary | None, settings: GrammarSettings) -> None:
        """Without a vocabulary, schemas are compiled for single bytes: only the time differs."""
        self._vocabulary, self._settings = vocabulary, settings
        self._lock = threading.Lock()
        self._workers: Workers | None = None

    def report(self, body: bytes) -> dict[str, Any]:
        """Blocks. Raises ValueError if `body` holds no schema; a schema that is refused is a report too."""
        report = self._started().submit("report", (JsonSchema(read_schema(body)),), _as_report).result()
        return {
            "served": report.error is None,
            "error": report.error,
            "backend": report.backend,
            "compile_ms": round(report.seconds * 1000, 1),
            "masked": _listed(report.findings.masked),
            "checked_afterwards": _listed(report.findings.checked_afterwards),
            "refused": _listed(report.refused),
            "annotations": _listed(report.findings.annotations),
        }

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _started(self) -> Workers:
        from grammar.lexicon import Lexicon
        from grammar.workers import Workers

        with self._lock:
            if self._workers is None:
                lexicon = Lexicon.of(self._vocabulary) if self._vocabulary else Lexicon.of_bytes()
                self._workers = Workers(lexicon, self._settings)
            return self._workers


def read_schema(body: bytes) -> str:
    """The schema in a file as people save it: in UTF-8, -16 or -32, alone or inside a request."""
    try:
        document = json.loads(body)
        # A schema that was saved from a string field is encoded twice.
        document = json.loads(document) if isinstance(document, str) else document
        schema = _unwrapped(document)
        return schema if isinstance(schema, str) else json.dumps(schema)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at") if body.strip() else "it is empty"
        raise ValueError(f"This is not JSON: {cause} at line {error.lineno}, column {error.colno}.") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"This is not UTF-8 at byte {error.start}; save it as UTF-8.") from None
    except RecursionError:
        raise ValueError("This JSON is nested too deeply to be read.") from None


def _unwrapped(document: Any) -> Any:
    match document:
        case {"response_format": dict(inner)} | {"text": {"format": dict(inner)}}:
            return _unwrapped(inner)
        case {"type": "json_schema", "json_schema": dict(inner)} if "schema" in inner:
            return inner["schema"]
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"structured_outputs": {"json": schema}} | {"type": "json_schema", "schema": schema}:
            return schema
        case {"type": "function", "function": dict(inner)} | {"tools": [dict(inner)]}:
            return _unwrapped({"name": "", "parameters": {}} | inner.get("function", inner))
        case {"name": str(), "schema": schema} | {"name": str(), "parameters": schema} if (
            "properties" not in document
        ):
            return schema
        case (
            {"messages": list()}
            | {"tools": list()}
            | {"model": str(), "input": _}
            | {"type": "structural_tag" | "text"}
        ):
            raise ValueError(
                "This holds no single JSON schema; give a schema, a response_format or one tool."
            )
    return document


def _as_report(outcome: Report | ConstraintError) -> Report:
    from grammar.workers import as_refusal

    return outcome if isinstance(outcome, Report) else Report(0, error=str(as_refusal(outcome)))


def _listed(findings: tuple[Any, ...]) -> list[dict[str, Any]]:
    def encodable(text: str | None) -> str | None:
        return text and text.encode(errors="backslashreplace").decode()

    return [{name: encodable(text) for name, text in asdict(finding).items()} for finding in findings]


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="say how a JSON schema will be enforced",
        description="Report which keywords of a schema are masked, checked afterwards or refused. "
        "Exits with 0 if the schema is served, 1 if it is refused and 2 if it cannot be read.",
    )
    parser.add_argument(
        "schema", metavar="SCHEMA.json", help="a schema, response_format or request; - for stdin"
    )
    parser.add_argument(
        "--model",
        "--tokenizer",
        help="compile for this model's tokenizer; no weights are loaded (default: bytes)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as the HTTP route gives it")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from engine.checkpoint import Checkpoint

    try:
        body = sys.stdin.buffer.read() if args.schema == "-" else Path(args.schema).read_bytes()
        read_schema(body)
    except (OSError, ValueError) as error:
        print(f"thinkgate: {args.schema}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
        return _EXIT_UNREADABLE
    vocabulary = Checkpoint.find(args.model, weights=False).vocabulary() if args.model else None
    checker = Checker(vocabulary, GrammarSettings())
    try:
        report = checker.report(body)
    finally:
        checker.close()
    print(json.dumps(report, indent=2) if args.json else describe(report))
    return 0 if report["served"] else _EXIT_REFUSED


def describe(report: dict[str, Any]) -> str:
    lines = [report["error"] or f"The schema is served. It compiled in {report['compile_ms']:g} ms."]
    for section, title in _SECTIONS.items():
        by_place: dict[tuple[str, str | None], list[str]] = {}
        for finding in report[section]:
            by_place.setdefault((finding["path"], finding["reason"]), []).append(finding["keyword"])
        lines += ["", f"{title}:"] if by_place else []
        width = min(max((len(path) for path, _ in by_place), default=0), 48)
        for (path, reason), keywords in by_place.items():
            lines.append(f"  {path:{width}}  {', '.join(keywords)}{f' ({reason})' if reason else ''}")
    # A schema's text must not drive the terminal.
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
