"""The flags of `thinkgate bench`. They are all checked before the first request is sent."""

from __future__ import annotations

import argparse
import asyncio
import importlib.util
import json
import os
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinkgate.server.bench.questions import answer_schema, read_questions, with_label_schema
from thinkgate.server.bench.results import BenchError, Result, plot, table
from thinkgate.server.bench.workload import Workload
from thinkgate.server.jsonl import FileError, Journal
from thinkgate.server.options.parser import whole

if TYPE_CHECKING:
    from thinkgate.server.bench.load import Target


def add_parser(subparsers: Any) -> None:
    summary = "measure an OpenAI-compatible server"
    parser = subparsers.add_parser("bench", help=summary, description=summary)
    add = parser.add_argument
    add("url", nargs="?", metavar="URL", help="such as http://127.0.0.1:8000")
    add("--model", help="default: the first that the server lists")
    add("--api-key", help="default: THINKGATE_API_KEY")
    add("--concurrency", nargs="+", type=whole(1), metavar="N", help="default: 1 8 32, or 1 with --questions")
    add(
        "--rounds",
        type=whole(1),
        metavar="N",
        help="requests from each client (default: 3), or times that each question is asked (default: 1)",
    )
    add("--prompt", action="append", metavar="TEXT", help="may be repeated; the prompts take turns")
    add("--prompts", type=Path, metavar="FILE", help="one prompt on each line")
    add(
        "--questions",
        type=Path,
        metavar="FILE",
        help="JSON Lines of prompts with expected answers, to be scored",
    )
    add("--instruction", metavar="TEXT", help="added to the end of each question")
    add(
        "--answer-key",
        metavar="KEY",
        help="where a JSON reply has the answer to a question (default: answer)",
    )
    add("--limit", type=whole(1), metavar="N", help="ask only the first N questions")
    add(
        "--context-words",
        type=whole(0),
        metavar="N",
        help=f"random words before each prompt, so that none is cached (default: {Workload.context_words})",
    )
    schema = parser.add_mutually_exclusive_group().add_argument
    schema("--schema", type=Path, metavar="FILE", help="the answers' JSON schema (default: a small record)")
    schema("--no-schema", action="store_true", help="ask for free text")
    add("--max-tokens", type=whole(1), default=Workload.max_tokens, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=Workload.temperature, help="default: %(default)s")
    add("--extra-body", default="{}", metavar="JSON", help="more request fields, such as '{\"top_k\": 20}'")
    add("--timeout", type=whole(1), default=600, metavar="SECONDS", help="for one request (default: 600)")
    add("--label", help="this run's name in tables and plots (default: the URL)")
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="save the result as JSON; lets --questions resume after a kill",
    )
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--compare", nargs="+", type=Path, default=[], metavar="FILE", help="saved results to show as well")
    add("--plot", type=Path, metavar="FILE", help="draw the results into a .png, .svg or .pdf")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """0 when every request was answered, 1 when some failed, 2 when nothing could be measured."""
    try:
        _check_outputs(args)
        _check_inputs(args)
        results = [Result.load(path) for path in args.compare]
        measured = _measure(args) if args.url else None
        results += [measured] if measured else []
        if args.json:
            print(json.dumps(measured.to_json() if measured else [r.to_json() for r in results], indent=2))
        else:
            print(table(results))
        if measured and args.output:
            args.output.write_text(json.dumps(measured.to_json(), indent=2) + "\n")
            if args.questions and not any(level.errors for level in measured.levels):
                _journal_path(args.output).unlink()
        if args.plot:
            plot(results, args.plot)
    except (BenchError, FileError, OSError) as error:
        print(f"thinkgate bench: {error}", file=sys.stderr)
        return 2
    failures = [level for level in measured.levels if level.errors] if measured else []
    for level in failures:
        print(f"{level.errors} failed at {level.clients} clients, first {level.first_error}", file=sys.stderr)
    return 1 if failures else 0


def _check_outputs(args: argparse.Namespace) -> None:
    if not args.url and (args.output or not args.compare):
        raise BenchError("Give a server's URL to measure, or only --compare with saved results.")
    for path in filter(None, (args.output, args.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise BenchError(f"Cannot write {path}: name a file in a folder that exists.")
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        raise BenchError(f"--plot takes a .png, .svg or .pdf file, not {args.plot}.")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise BenchError("--plot needs matplotlib: pip install matplotlib.")


def _check_inputs(args: argparse.Namespace) -> None:
    others = (
        ("prompt", "prompts", "context_words") if args.questions else ("instruction", "answer_key", "limit")
    )
    for name in others:
        if getattr(args, name):
            relation = "does not go with" if args.questions else "needs"
            raise BenchError(f"--{name.replace('_', '-')} {relation} --questions.")
    inputs = [path.resolve() for path in (args.questions, args.prompts, args.schema) if path]
    if args.output and args.output.resolve() in inputs:
        raise BenchError(f"--output would overwrite the input {args.output}; name another file.")


def _measure(args: argparse.Namespace) -> Result:
    # Imported here, so that the other commands do not wait for httpx and jsonschema.
    from thinkgate.server.bench.load import Target, sweep

    key = args.api_key or os.environ.get("THINKGATE_API_KEY")
    target = Target(args.url.rstrip("/").removesuffix("/v1"), args.model, key, args.timeout)
    if args.questions:
        return _evaluate(target, args)
    concurrency = args.concurrency or [1, 8, 32]
    return asyncio.run(sweep(target, _workload(args), concurrency, args.rounds or 3, args.label))


def _evaluate(target: Target, args: argparse.Namespace) -> Result:
    from thinkgate.server.bench.evaluation import Evaluation

    questions = read_questions(args.questions, args.instruction or "")[: args.limit]
    if unread := sorted({name for question in questions for name in question.unread}):
        print(
            f"thinkgate bench: these keys are not sent to the model: {', '.join(map(repr, unread))}.",
            file=sys.stderr,
        )
    workload, key = replace(_workload(args), context_words=0), args.answer_key or "answer"
    if not (args.schema or args.no_schema):
        workload = replace(workload, schema=answer_schema(questions, key))
        questions = [with_label_schema(question, key) for question in questions]
    elif named := (workload.schema or {}).get("properties"):
        scalars = any(not isinstance(q.expected, dict) for q in questions if q.schema is None)
        if scalars and isinstance(named, dict) and key not in named:
            raise BenchError(f"{args.schema} has no property {key!r}; name the answer's with --answer-key.")
    evaluation = Evaluation(target, workload, questions, key)
    with ExitStack() as stack:
        if args.output:
            evaluation.resume(stack.enter_context(closing(Journal(_journal_path(args.output), "key"))))
        return asyncio.run(evaluation.run(args.concurrency or [1], args.rounds or 1, args.label))


def _journal_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


def _workload(args: argparse.Namespace) -> Workload:
    prompts = list(args.prompt or ())
    if args.prompts:
        prompts += filter(str.strip, args.prompts.read_text("utf-8-sig", errors="replace").splitlines())
        if not prompts:
            raise BenchError(f"{args.prompts} holds no prompt; write one on each line.")
    default = Workload()
    schema = _json_object(args.schema.read_bytes(), str(args.schema)) if args.schema else default.schema
    return Workload(
        prompts=tuple(prompts) or default.prompts,
        schema=None if args.no_schema else schema,
        context_words=default.context_words if args.context_words is None else args.context_words,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        extra_body=_json_object(args.extra_body, "--extra-body"),
    )


def _json_object(text: str | bytes, source: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise BenchError(f"{source} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise BenchError(f"{source} must be a JSON object, not {json.dumps(value)[:40]}.")
    return value
