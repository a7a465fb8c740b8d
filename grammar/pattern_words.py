"""Says a simple regex in words, since a small model cannot read one.

Only a flat sequence of literals and common classes is said. The regex is never compiled or run here.
"""

from __future__ import annotations

import json
import re

_MAX_LENGTH = 120
_ANCHORED = re.compile(r"\^+((?:[^\\$]|\\.)*)\$+")
_PIECE = re.compile(
    r"(?:(?P<set>\\d|\[[-0-9A-Za-z\\]+\])|\\(?P<escaped>[^\w\s])|(?P<plain>[^][\\.^$|?*+(){}]))"
    r"(?P<count>[?*+]|\{[0-9]{1,4}(?:,[0-9]{0,4})?\})?"
)
_RANGE = re.compile(r".-.|.")
_CLASSES = {
    ("0-9",): "digit{s}",
    ("A-Z",): "capital letter{s}",
    ("a-z",): "lowercase letter{s}",
    ("A-Z", "a-z"): "letter{s}",
    ("0-9", "A-Z"): "capital letter{s} or digit{s}",
    ("0-9", "a-z"): "lowercase letter{s} or digit{s}",
    ("0-9", "A-Z", "a-z"): "letter{s} or digit{s}",
    ("0-9", "a-f"): "lowercase hex digit{s}",
    ("0-9", "A-F"): "uppercase hex digit{s}",
    ("0-9", "A-F", "a-f"): "hex digit{s}",
}
_FAMILIAR = {
    '4 digits, then "-", then 2 digits, then "-", then 2 digits': "digits in the form YYYY-MM-DD",
    '4 digits, then "-", then 2 digits': "digits in the form YYYY-MM",
}
"""Told only how many digits these have, a small model does not see that the year comes first."""
_COUNTS = {None: "1", "?": "at most 1", "*": "any number of", "+": "one or more"}


def in_words(pattern: str) -> str:
    """Returns a phrase such as `"PX-", then 5 digits`, or "" for a pattern that is not simple or is only a literal.

    The pattern must be anchored at both ends, since any other describes only a part of the text.
    """
    anchored = _ANCHORED.fullmatch(pattern) if len(pattern) <= _MAX_LENGTH else None
    body = anchored[1] if anchored else ""
    pieces = list(_PIECE.finditer(body))
    if "".join(piece[0] for piece in pieces) != body or not any(piece["set"] for piece in pieces):
        return ""
    parts, literal = [], ""
    for piece in pieces:
        character = piece["escaped"] or piece["plain"]
        if character and not piece["count"]:
            literal += character
            continue
        if not (noun := _quoted(character) if character else _noun(piece["set"], piece["count"])):
            return ""
        parts += [_quoted(literal), f"{_how_many(piece['count'])} {noun}"]
        literal = ""
    words = ", then ".join(filter(None, [*parts, _quoted(literal)]))
    return _FAMILIAR.get(words, words)


def _noun(members: str, count: str | None) -> str:
    ranges = _RANGE.findall(members.strip("[]").replace(r"\d", "0-9"))
    return _CLASSES.get(tuple(sorted(ranges)), "").format(s="" if count in (None, "?", "{1}") else "s")


def _how_many(count: str | None) -> str:
    if count is None or count in _COUNTS:
        return _COUNTS[count]
    least, comma, most = count[1:-1].partition(",")
    return f"{least} to {most}" if most else f"at least {least}" if comma else least


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
