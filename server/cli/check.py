"""`thinkgate check`: a schema's report, for a terminal."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from thinkgate.grammar.constraints import GrammarSettings
from thinkgate.server.api.schema_check import Checker, read_schema

_SECTIONS = {
    "refused": "Refused",
    "checked_afterwards": "Checked on the finished answer, which is held back until then",
    "masked": "Enforced by the masks",
    "annotations": "Annotations, which constrain nothing",
    "readings": "Malformed, and read for its evident meaning",
}
_EXIT_REFUSED, _EXIT_UNREADABLE = 1, 2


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
    from thinkgate.engine.checkpoint import Checkpoint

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
        by_location: dict[tuple[str, str | None], list[str]] = {}
        for finding in report[section]:
            by_location.setdefault((finding["path"], finding["reason"]), []).append(finding["keyword"])
        lines += ["", f"{title}:"] if by_location else []
        width = min(max((len(path) for path, _ in by_location), default=0), 48)
        for (path, reason), keywords in by_location.items():
            lines.append(f"  {path:{width}}  {', '.join(keywords)}{f' ({reason})' if reason else ''}")
    # A schema's text must not drive the terminal.
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
