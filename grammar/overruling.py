"""Finds the values of an answer at which the mask overruled the model.

Keys, punctuation, layout and the case of letters are always forced, and never count. This runs in a worker process.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from thinkgate.grammar.constraints import Constraint
from thinkgate.grammar.needs import quoted
from thinkgate.grammar.values import Value, values_of

MIN_ALLOWED_LOGPROB = math.log(0.1)
"""The mask overrules the model where the tokens that it allows have less than this together."""
_OPENING = b' \t\r\n"'
_CONTENT = re.compile(rb"[-+$\w\x80-\xff]")
_SEPARATORS = b" -_/:()"
_SEPARATOR = re.compile(rb"[%s]|(?<=-[0-9]{2})T[0-9]" % re.escape(_SEPARATORS))
"""It includes the letter between a date and its time."""
_OPERATOR = re.compile(rb" ?[-+*/]")
_MAX_LEAD = 32
_MAX_WANTED = 80


class Overruled(NamedTuple):
    """A value that the mask forced against the model's evident wish."""

    path: str
    """A JSON Pointer into the answer, or into the call's arguments. It is empty for the answer as a whole."""
    wanted: str
    """The start of what the model was about to write there."""
    call: int | None = None
    """The index of the tool call, if the value is an argument."""


class Wish(NamedTuple):
    """A token of the answer at which the model gave the allowed tokens little probability."""

    start: int
    """This and `end` are the token's offsets in the answer."""
    end: int
    wanted: bytes
    """The text of the model's own best token, which is empty for an end of turn."""


class Objection(NamedTuple):
    overruled: Overruled
    sentence: str
    """What the model would say of it, were it to notice."""
    written: bytes
    """The value as the answer has it."""


def objections(constraint: Constraint, answer: bytes, wishes: Sequence[Wish]) -> list[Objection]:
    """One for each value that differs from what the model wished. `wishes` are in the order of the answer."""
    ends, found = [wish.end for wish in wishes], []
    for value in values_of(constraint, answer):
        for wish in wishes[max(bisect_left(ends, value.start) - 1, 0) : bisect_right(ends, value.end) + 1]:
            if (wanted := _wanted(answer, value, wish)) is not None:
                overruled = Overruled(value.pointer, wanted[-_MAX_WANTED:], value.call)
                written = answer[value.start : value.end]
                found.append(Objection(overruled, _sentence(value, overruled.wanted), written))
                break
    return found


def has_helped(first: Sequence[Objection], second: Sequence[Objection]) -> bool:
    """Whether a second answer has fewer overruled values than the first, or the same ones written otherwise."""
    before, after = (
        {(each.overruled.call, each.overruled.path): each.written for each in objections}
        for objections in (first, second)
    )
    return len(after) < len(before) or (after.keys() == before.keys() and after != before)


def _wanted(answer: bytes, value: Value, wish: Wish) -> str | None:
    """The value as the model would have gone on with it, or None if the wish concerns only layout."""
    wanted, written = wish.wanted, answer[value.start : value.end]
    if _extends_number(answer, value, wish):
        return (answer[value.start : wish.start] + wanted).decode(errors="replace")
    if not value.start - _MAX_LEAD <= wish.start <= value.end or _is_layout(answer, value, wish):
        return None
    if wish.start <= value.start:
        # The token may also hold what leads up to the value, such as a colon or a quote.
        lead = answer[wish.start : value.start].rstrip(_OPENING).lstrip()
        if wish.start == value.start and value.closers == b'"' and wanted.startswith(b'"'):
            return "" if written else None
        if not wanted.lstrip().startswith(lead):
            return None
        wanted = wanted.lstrip().removeprefix(lead).lstrip(_OPENING)
        if not _CONTENT.match(wanted):
            return None
    end = min((at for closer in value.closers if (at := wanted.find(closer)) >= 0), default=None)
    text = (answer[value.start : max(wish.start, value.start)] + wanted[:end]).decode(errors="replace")
    ours, theirs = written.decode(errors="replace").casefold(), text.casefold()
    is_whole = end is not None or not wanted
    return None if (ours == theirs if is_whole else ours.startswith(theirs)) else text


def _extends_number(answer: bytes, value: Value, wish: Wish) -> bool:
    """The number was to go on, as a sum or with a comma between its digits, and the mask ended it."""
    if wish.start < value.end or value.closers == b'"' or not answer[value.end - 1 : value.end].isdigit():
        return False
    between = answer[value.end : wish.start]
    if between == b",":  # In a list, a digit after the comma is a wish for the next item.
        return wish.wanted[:1].isdigit() and bool(value.path) and isinstance(value.path[-1], str)
    return not between.strip() and _OPERATOR.fullmatch(wish.wanted) is not None


def _is_layout(answer: bytes, value: Value, wish: Wish) -> bool:
    """The wish is for whitespace around the value, or for the same text with other separators."""
    wanted = wish.wanted
    is_inside = value.start < wish.start and b" " not in value.closers
    if wanted.isspace() and not (wanted == b" " and is_inside and (wish.start < value.end or value.closers)):
        return True
    if not (is_inside and wanted):
        return False
    if content := wanted.translate(None, _SEPARATORS):
        return answer[wish.start : value.end].translate(None, _SEPARATORS).startswith(content)
    return _SEPARATOR.match(answer, wish.start, value.end) is not None


def _sentence(value: Value, wanted: str) -> str:
    keys = [step for step in value.path if isinstance(step, str)]
    place = f"for {quoted('.'.join(map(str, value.path)))}, but that field" if keys else "but the answer"
    needs, description = value.needs()
    hint = f" ({description})" if description else ""
    return f"I was about to write {quoted(wanted)} {place} has to be {needs or 'something else'}{hint}."
