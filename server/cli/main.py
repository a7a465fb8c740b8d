"""The `thinkgate` command. Nothing heavy is imported before a subcommand runs, so `--help` is instant."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from thinkgate.engine.config import StartupError
from thinkgate.server import bench
from thinkgate.server.batch import command as batch
from thinkgate.server.cli import chat, check
from thinkgate.server.options import flags
from thinkgate.server.options.parser import Parser
from thinkgate.server.options.words import normalize_flags
from thinkgate.server.version import installed_version


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] in (["serve"], ["run-batch"], ["chat"]):
            words[1:] = normalize_flags(words[1:])
        args = _parser().parse_args(words)
        return int(args.run(args) or 0)
    except StartupError as error:
        print(f"thinkgate: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> Parser:
    parser = Parser(prog="thinkgate", description="Free thinking, then JSON or a tool call you can trust.")
    parser.add_argument("--version", action="version", version=f"thinkgate {installed_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    serve = subparsers.add_parser(
        "serve", help="serve a model", usage="%(prog)s MODEL [FLAG ...]", description=flags.DESCRIPTION
    )
    flags.add_flags(serve)
    serve.set_defaults(run=_serve)
    chat.add_parser(subparsers)
    batch.add_parser(subparsers)
    check.add_parser(subparsers)
    bench.add_parser(subparsers)
    return parser


def _serve(args: argparse.Namespace) -> int:
    from thinkgate.server.cli.serve import run

    return run(args)
