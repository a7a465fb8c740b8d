"""The argument parser, and the types of flags' values: JSON objects, sizes, numbers and lists."""

from __future__ import annotations

import argparse
import difflib
import json
import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

from thinkgate.server.options.words import json_or_text

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one sentence, without the usage text."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.allow_abbrev = False

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help.\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
            named = ", ".join(map(self._with_suggestion, flags or unknown[:1]))
            self.error(f"unrecognized argument{'s' * (len(flags) > 1)} {named}")
        return namespace, unknown

    def _with_suggestion(self, word: str) -> str:
        shown = [
            flag for flag, action in self._option_string_actions.items() if action.help != argparse.SUPPRESS
        ]
        close = difflib.get_close_matches(word, shown, n=1, cutoff=0.8)
        return f"{word} (did you mean {close[0]}?)" if close else word


class MergeJson(argparse.Action):
    """A flag that takes a JSON object. Repeats add their keys, which is how dotted keys arrive."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        try:
            value = json.loads(values)
        except ValueError as error:
            raise argparse.ArgumentError(self, f"{values!r} is not JSON ({error})") from None
        if not isinstance(value, dict):
            raise argparse.ArgumentError(self, f"{values!r} is not a JSON object")
        setattr(namespace, self.dest, _merged(getattr(namespace, self.dest), value))


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def json_or_pairs(text: str) -> str:
    """Writes vLLM's older form of counts, `image=4,video=0`, as JSON."""
    if not re.fullmatch(r"\w+=\d+(,\s*\w+=\d+)*", text):
        return text
    return json.dumps({key: int(count) for key, count in re.findall(r"(\w+)=(\d+)", text)})


def whole(minimum: int, maximum: int | None = None) -> Callable[[str], int]:
    """A whole number. As in vLLM, `8k` is 8,000 and `8K` is 8,192."""

    def read(text: str) -> int:
        found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)(iB)?", text.strip())
        unit = found and (found[2].upper() if found[3] else found[2])
        value = float(found[1]) * _UNITS[unit] if found and unit is not None else math.nan
        if not minimum <= value <= (maximum or 1 << 53) or not (unit or value.is_integer()):
            bounds = f"from {minimum} to {maximum}" if maximum else f"of at least {minimum}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {bounds}")
        return int(value)

    return read


def number(holds: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and holds(value)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number {wanted}")
        return value

    return read


def names(text: str) -> list[str]:
    """A JSON list of strings, or names with commas between them."""
    value = json_or_text(text) if text.lstrip().startswith("[") else text.split(",")
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON list of strings")
    return [item.strip() for item in value if item.strip()]
