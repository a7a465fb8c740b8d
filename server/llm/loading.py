"""Reads the keywords of `LLM` with the parser of `thinkgate serve`, and starts the service."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from thinkgate.engine.config import StartupError
from thinkgate.server.llm.background import BackgroundService
from thinkgate.server.llm.reply import Error
from thinkgate.server.options import flags
from thinkgate.server.options.configure import settings_from, start_logging
from thinkgate.server.options.parser import Parser
from thinkgate.server.options.words import flags_from_mapping, normalize_flags
from thinkgate.server.service import Service

_FLAG = re.compile(r"(?<![\w-])--([a-z][a-z-]*)")


class _KeywordParser(Parser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):
            raise TypeError(f"LLM got an {_as_keywords(message)}")
        raise StartupError(f"{message}.")


def load(model: str, options: Mapping[str, Any]) -> BackgroundService:
    parser = _KeywordParser(add_help=False)
    flags.add_flags(parser, serving=False)
    parser.set_defaults(api_key=None, allowed_origins=None)
    try:
        args = parser.parse_args(normalize_flags(flags_from_mapping({**options, "model": model})))
        if options.get("log_level"):
            start_logging(args.log_level)
        return BackgroundService(Service(settings_from(args)))
    except StartupError as error:
        raise Error(_as_keywords(str(error)), "startup_failed") from None


def _as_keywords(message: str) -> str:
    return _FLAG.sub(lambda found: found[1].replace("-", "_"), message)
