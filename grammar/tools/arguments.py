"""Reads a call's arguments, in any style, and writes them as the text of a JSON object while they arrive.

Numbers keep their notation and keys their order, duplicates included: nothing is repaired on the way, so
final validation sees what the model wrote. What has been written is never taken back.
"""

from __future__ import annotations

import codecs
import json
import re
from typing import Any

from thinkgate.grammar.tools.argument_types import (
    Schema,
    argument_branches,
    bare_value,
    may_be_string,
    must_be_string,
)
from thinkgate.grammar.tools.cursor import Cursor, Parse, ParseError
from thinkgate.grammar.tools.formats import GEMMA_QUOTE, MARKUPS, PYTHON_LITERALS, CallFormat, Markup

_STRUCTURE = re.compile(rb'["\[\]{}]')
_STRING_STOP = re.compile(rb'["\\]')
_SCALAR_END = re.compile(rb"[^-+.\w]")
_TELLING_BYTES = 8
"""How much of a bare value is looked at to see whether it can only be a string."""


class ArgumentReader:
    """Reads the arguments of one call."""

    def __init__(self, cursor: Cursor, form: CallFormat, parameters: Any) -> None:
        self.pieces: list[str] = []
        """The JSON so far. It only grows."""
        self._cursor, self._form, self._parameters = cursor, form, parameters
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._copied = 0

    def read(self) -> Parse[None]:
        """Leaves the cursor before the call's tail."""
        style = self._form.style
        if style in MARKUPS or style == "python":
            self.pieces.append("{")
            yield from self._markup_members(MARKUPS[style]) if style in MARKUPS else self._python_members()
            self.pieces.append("}")
        elif (yield from self._cursor.skip_space()) != b"{":
            raise ParseError("a tool call's arguments are not an object")
        else:
            yield from self._gemma_object() if style == "gemma" else self._json_value()

    def _copy(self, end: int, escape: bool, final: bool = False) -> None:
        """Write the bytes from the last copy up to `end`, but for a character that is not yet whole."""
        text = self._decoder.decode(self._cursor.data[self._copied : end], final)
        self._copied = max(self._copied, end)
        if text:
            self.pieces.append(_quoted(text)[1:-1] if escape else text)

    def _key(self, key: str) -> None:
        self.pieces.append(f"{'' if self.pieces[-1] == '{' else ', '}{_quoted(key)}: ")

    def _json_value(self, python_literals: bool = False) -> Parse[None]:
        cursor = self._cursor
        if (yield from cursor.skip_space()) not in (b'"', b"[", b"{"):
            scalar = yield from _scalar(cursor)
            self.pieces.append(PYTHON_LITERALS.get(scalar, scalar) if python_literals else scalar)
            return
        self._copied = cursor.position
        for _ in _skip_json(cursor):
            self._copy(cursor.position, escape=False)
            yield
        self._copy(cursor.position, escape=False, final=True)

    def _python_members(self) -> Parse[None]:
        cursor = self._cursor
        while (yield from cursor.skip_space()) != b")":
            if len(self.pieces) > 1:
                yield from cursor.expect(b", ")
            self._key((yield from cursor.until(b"=")))
            yield from self._json_value()

    def _gemma_object(self) -> Parse[None]:
        """JSON but for bare keys, and strings that have their own quote mark and no escapes."""
        cursor, pieces, quote = self._cursor, self.pieces, GEMMA_QUOTE.encode()
        brackets: list[bytes] = []
        while brackets or not pieces:
            mark = yield from cursor.skip_space()
            if pieces and pieces[-1] in ("{", ", ") and brackets[-1] == b"{" and mark != b"}":
                key = yield from cursor.until(b":")
                pieces.append(_quoted(key.strip().removeprefix(GEMMA_QUOTE).removesuffix(GEMMA_QUOTE)) + ": ")
            elif mark in (b"{", b"[", b"]", b"}", b","):
                cursor.position += 1
                pieces.append(", " if mark == b"," else mark.decode())
                if mark in b"{[":
                    brackets.append(mark)
                elif mark in b"]}":
                    brackets.pop()
            elif mark == quote[:1]:
                yield from cursor.expect(quote)
                self._copied = cursor.position
                pieces.append('"')
                self._copy((yield from self._copy_until(quote, 0)), escape=True, final=True)
                pieces.append('"')
            else:
                pieces.append((yield from _scalar(cursor)))

    def _copy_until(self, terminator: bytes, held_back: int) -> Parse[int]:
        """Move past the next `terminator` and return where it starts, writing the string that leads to it."""
        cursor = self._cursor
        for _ in cursor.skip_past(terminator):
            self._copy(cursor.position - held_back, escape=True)
            yield
        return cursor.position - len(terminator)

    def _markup_members(self, markup: Markup) -> Parse[None]:
        cursor = self._cursor
        while True:
            yield from cursor.skip_space()
            if (yield from cursor.peek([self._form.tail.encode()])):
                return
            yield from cursor.expect(markup.key_begin.encode())
            key = yield from cursor.until(markup.key_end.encode())
            self._key(key)
            if markup.value_begin:
                yield from cursor.skip_space()
            flags = [markup.value_begin, *filter(None, [markup.string_begin])]
            flag = (yield from cursor.expect(*map(str.encode, flags))).decode()
            if markup.string_begin and flag == markup.string_begin:
                yield from self._bare_value(markup, [{"type": "string"}])
            elif not markup.string_begin and may_be_string(
                options := argument_branches(self._parameters, key)
            ):
                yield from self._bare_value(markup, options)
            else:
                yield from self._json_value(markup.python_literals)
                yield from cursor.skip_space()
                yield from cursor.expect(markup.value_end.encode())

    def _bare_value(self, markup: Markup, options: list[Schema]) -> Parse[None]:
        """A closing tag ends the value only where another argument or the call's tail follows it."""
        cursor, padding, closing_tag = self._cursor, markup.padding.encode(), markup.value_end.encode()
        cursor.position += len((yield from cursor.peek([padding])) or b"")
        start = self._copied = cursor.position
        is_string = must_be_string((yield from cursor.ahead(_TELLING_BYTES)), options)
        self.pieces += ['"'] * is_string
        while True:
            search = (
                self._copy_until(closing_tag, len(padding)) if is_string else cursor.skip_past(closing_tag)
            )
            end = yield from search
            yield from cursor.skip_space()
            if (yield from cursor.peek([markup.key_begin.encode(), self._form.tail.encode()])):
                break
        end -= len(padding) * cursor.data.endswith(padding, start, end)
        if is_string:
            self._copy(end, escape=True, final=True)
            self.pieces.append('"')
        else:
            self.pieces.append(bare_value(cursor.data[start:end].decode(), options, markup.python_literals))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _skip_json(cursor: Cursor) -> Parse[None]:
    """Move past the string, array or object that starts here."""
    start, depth = cursor.position, 0
    while depth or cursor.position == start:
        mark = yield from cursor.seek(_STRUCTURE)
        cursor.position += 1
        if mark == b'"':
            while (yield from cursor.seek(_STRING_STOP)) == b"\\":
                yield from cursor.ahead(2)
                cursor.position += 2
            cursor.position += 1
        else:
            depth += 1 if mark in b"[{" else -1


def _scalar(cursor: Cursor) -> Parse[str]:
    start = cursor.position
    mark = yield from cursor.seek(_SCALAR_END)
    if cursor.position == start:
        raise ParseError(f"a tool call has {mark.decode(errors='replace')!r} where a value should be")
    return cursor.since(start)
