"""`thinkgate chat`: talk to a model in the terminal. It loads the model that is named, or uses a running server."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from thinkgate.reasoning.budget import EFFORT_BUDGETS
from thinkgate.server.options import flags

DEFAULT_URL = "http://127.0.0.1:8000/v1"


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "chat",
        help="talk to a model in the terminal",
        usage="%(prog)s [MODEL] [FLAG ...]",
        description="Talk to MODEL, which is loaded with the flags of `thinkgate serve`, or else to a running server. "
        "Reasoning goes to standard error and answers to standard output. Piped input is one message.",
    )
    add = parser.add_argument
    add("--url", help=f"the running server, if no MODEL is named (default: {DEFAULT_URL})")
    add("--api-key", dest="client_key", metavar="KEY", help="that server's key; or set THINKGATE_API_KEY")
    add("--system-prompt", metavar="TEXT", help="a system message")
    add("--quick", metavar="TEXT", help="send this message, followed by any piped input, and exit")
    add("--image", type=Path, action="append", metavar="FILE", help="show this with the first message")
    add("--schema", type=Path, metavar="FILE", help="a JSON schema for every answer")
    add("--reasoning-effort", choices=tuple(EFFORT_BUDGETS), help="how long the model may think")
    add("--temperature", type=float, help="0 is greedy (default: the model's)")
    add("--max-tokens", type=int, metavar="N", help="the most tokens in a reply, with its reasoning")
    flags.add_flags(parser, serving=False)
    parser.set_defaults(run=_run, api_key=None, allowed_origins=None, log_level="warning")


def _run(args: argparse.Namespace) -> int:
    from thinkgate.server.cli.terminal import run

    return run(args, DEFAULT_URL)
