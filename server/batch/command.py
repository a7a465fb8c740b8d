"""The flags of `thinkgate run-batch`, and the order of its work: both files are checked before the model loads."""

from __future__ import annotations

import argparse
import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinkgate.engine.config import StartupError
from thinkgate.server.batch.origin import Origin
from thinkgate.server.batch.requests import read_requests
from thinkgate.server.batch.results import Results
from thinkgate.server.jsonl import FileError, Journal
from thinkgate.server.options import flags

if TYPE_CHECKING:
    from thinkgate.server.settings import Settings

logger = logging.getLogger(__name__)

_LOG_PROGRESS_SECONDS = 10


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run-batch",
        help="run a file of requests in OpenAI's batch format",
        usage="%(prog)s MODEL -i FILE -o FILE [FLAG ...]",
        description="Run a file of requests, with the flags of `thinkgate serve`. The same command resumes a run.",
    )
    add = parser.add_argument
    add("-i", "--input-file", type=Path, required=True, metavar="FILE", help="the requests, as JSON Lines")
    add("-o", "--output-file", type=Path, required=True, metavar="FILE", help="one result for each of them")
    flags.add_flags(parser, serving=False)
    parser.set_defaults(run=run, api_key=None, allowed_origins=None)


def run(args: argparse.Namespace, make_engine: Callable[..., Any] | None = None) -> int:
    """0 once every line has its result, which may be an error."""
    from thinkgate.server.options.configure import settings_from, start_logging

    start_logging(args.log_level)
    settings = replace(settings_from(args), api_keys=(), log_requests=False)
    try:
        requests = read_requests(args.input_file, settings.engine.model)
        if args.output_file.exists() and args.output_file.samefile(args.input_file):
            raise FileError(f"The output would overwrite the input {args.input_file}; name another file.")
        with closing(Journal(args.output_file, "id")) as journal:
            results = Results(journal, requests, Origin.of(args, settings))
            if results.num_replaced:
                logger.info("Moved %d outdated results to %s.", results.num_replaced, results.replaced_path)
            if done := len(requests) - len(results.todo):
                logger.info("Resuming: %d of %d requests are done.", done, len(requests))
            for request in results.todo:
                if request.problem:
                    results.refuse(request)
            if not all(request.problem for request in results.todo):
                asyncio.run(_run(settings, make_engine, results, len(requests)))
            results.sort()
    except FileError as error:
        raise StartupError(str(error)) from None
    except OSError as error:
        raise StartupError(f"Cannot use {error.filename or args.output_file}: {error.strerror}.") from None
    print(_summary(results, len(requests), args.output_file), file=sys.stderr)
    return 0


async def _run(
    settings: Settings, make_engine: Callable[..., Any] | None, results: Results, total: int
) -> None:
    from tqdm import tqdm

    from thinkgate.server.batch.runner import run_requests
    from thinkgate.server.service import Service

    service = Service(settings, make_engine) if make_engine else Service(settings)
    todo = [request for request in results.todo if not request.problem]
    interval = 0.1 if sys.stderr.isatty() else _LOG_PROGRESS_SECONDS
    try:
        await service.start()
        with tqdm(
            total=total, initial=total - len(todo), unit="request", mininterval=interval, miniters=1
        ) as bar:

            def advance() -> None:
                bar.set_postfix(failed=results.failures.total(), refresh=False)
                bar.update()

            await run_requests(service, todo, results, advance)
    finally:
        await service.stop()


def _summary(results: Results, total: int, path: Path) -> str:
    failed = results.failures.total()
    summary = f"{total - failed} of {total} requests succeeded. The results are in {path}."
    codes = ", ".join(f"{count} {code}" for code, count in results.failures.most_common())
    return f"{summary} Failed: {codes}; first {results.first_failure}" if failed else summary
