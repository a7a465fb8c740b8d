"""Reads a call's arguments, in any style, as the text of a JSON object.

Numbers keep their spelling and keys their order, duplicates included: nothing is repaired on the way, so
the last check sees what the model wrote.
"""

from __future__ import annotations

import json
import re
from typing import Any

from thinkgate.grammar.tools.argument_types import argument_branches, bare_value, may_be_string
from thinkgate.grammar.tools.cursor import Reader, Reading, Unreadable
from thinkgate.grammar.tools.formats import GEMMA_QUOTE, MARKUPS, CallFormat, Markup

_STRUCTURE = re.compile(rb'["\[\]{}]')
_STRING_STOP = re.compile(rb'["\\]')
_SCALAR_END = re.compile(rb"[^-+.\w]")


def read_arguments(reader: Reader, form: CallFormat, parameters: Any) -> Reading[str]:
    """Leaves the reader before the call's tail."""
    if form.style in MARKUPS:
        members = yield from _markup_members(reader, MARKUPS[form.style], form.tail.encode(), parameters)
    elif form.style == "python":
        members = yield from _python_members(reader)
    elif (yield from reader.skip_space()) != b"{":
        raise Unreadable("a tool call's arguments are not an object")
    else:
        return (yield from _gemma_object(reader) if form.style == "gemma" else _json_value(reader))
    return "{" + ", ".join(f"{_quoted(key)}: {value}" for key, value in members) + "}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_value(reader: Reader) -> Reading[str]:
    first = yield from reader.skip_space()
    if first not in (b'"', b"[", b"{"):
        return (yield from _scalar(reader))
    start, depth = reader.position, 0
    while depth or reader.position == start:
        mark = yield from reader.seek(_STRUCTURE)
        reader.position += 1
        if mark == b'"':
            while (yield from reader.seek(_STRING_STOP)) == b"\\":
                while reader.position + 2 > len(reader.data):
                    yield from reader.more()
                reader.position += 2
            reader.position += 1
        else:
            depth += 1 if mark in b"[{" else -1
    return reader.since(start)


def _scalar(reader: Reader) -> Reading[str]:
    start = reader.position
    mark = yield from reader.seek(_SCALAR_END)
    if reader.position == start:
        raise Unreadable(f"a tool call has {mark.decode(errors='replace')!r} where a value should be")
    return reader.since(start)


def _python_members(reader: Reader) -> Reading[list[tuple[str, str]]]:
    members: list[tuple[str, str]] = []
    while (yield from reader.skip_space()) != b")":
        if members:
            yield from reader.expect(b", ")
        key = yield from reader.until(b"=")
        members.append((key, (yield from _json_value(reader))))
    return members


def _gemma_object(reader: Reader) -> Reading[str]:
    """JSON but for bare keys, and strings that have their own quote mark and no escapes."""
    quote = GEMMA_QUOTE.encode()
    parts: list[str] = []
    brackets: list[bytes] = []
    while brackets or not parts:
        mark = yield from reader.skip_space()
        if parts and parts[-1] in ("{", ", ") and brackets[-1] == b"{" and mark != b"}":
            key = yield from reader.until(b":")
            parts.append(_quoted(key.strip().removeprefix(GEMMA_QUOTE).removesuffix(GEMMA_QUOTE)) + ": ")
        elif mark in (b"{", b"[", b"]", b"}", b","):
            reader.position += 1
            parts.append(", " if mark == b"," else mark.decode())
            if mark in b"{[":
                brackets.append(mark)
            elif mark in b"]}":
                brackets.pop()
        elif mark == quote[:1]:
            yield from reader.expect(quote)
            parts.append(_quoted((yield from reader.until(quote))))
        else:
            parts.append((yield from _scalar(reader)))
    return "".join(parts)


def _markup_members(
    reader: Reader, markup: Markup, tail: bytes, parameters: Any
) -> Reading[list[tuple[str, str]]]:
    members: list[tuple[str, str]] = []
    while True:
        yield from reader.skip_space()
        if (yield from reader.peek([tail])):
            return members
        yield from reader.expect(markup.key_begin.encode())
        key = yield from reader.until(markup.key_end.encode())
        if markup.value_begin:
            yield from reader.skip_space()
        flags = [markup.value_begin, *filter(None, [markup.string_begin])]
        flag = (yield from reader.expect(*map(str.encode, flags))).decode()
        if markup.string_begin and flag == markup.string_begin:
            value = _quoted((yield from _bare_text(reader, markup, tail)))
        elif not markup.string_begin and may_be_string(options := argument_branches(parameters, key)):
            value = bare_value((yield from _bare_text(reader, markup, tail)), options)
        else:
            value = yield from _json_value(reader)
            yield from reader.skip_space()
            yield from reader.expect(markup.value_end.encode())
        members.append((key, value))


def _bare_text(reader: Reader, markup: Markup, tail: bytes) -> Reading[str]:
    """A closing tag ends the value only where another argument or the call's tail follows it."""
    start = reader.position
    while True:
        end = yield from reader.skip_past(markup.value_end.encode())
        yield from reader.skip_space()
        if (yield from reader.peek([markup.key_begin.encode(), tail])):
            return reader.data[start:end].decode().removeprefix(markup.padding).removesuffix(markup.padding)
