"""A cursor over bytes that are still arriving.

Each method is a generator that yields whenever it needs more bytes, so a parser reads top to bottom as if it
had the whole text, and cannot depend on how the text was cut. No method looks at a byte more than a bounded
number of times.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Generator
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]

_NOT_SPACE = re.compile(rb"[^ \t\r\n]")


class ParseError(ValueError):
    """The text ended too soon, or is not what the format says."""


class Cursor:
    def __init__(self) -> None:
        self.data = bytearray()
        self.position = 0
        self.ended = False

    def more(self) -> Parse[None]:
        if self.ended:
            raise ParseError("the answer ends inside a tool call")
        yield

    def since(self, start: int) -> str:
        return self.data[start : self.position].decode()

    def ahead(self, count: int) -> Parse[bytes]:
        """The next `count` bytes."""
        while self.position + count > len(self.data):
            yield from self.more()
        return bytes(self.data[self.position : self.position + count])

    def peek(self, options: Collection[bytes]) -> Parse[bytes | None]:
        """The longest of `options` that comes next."""
        longest = max(map(len, options), default=0)
        while True:
            ahead = bytes(self.data[self.position : self.position + longest])
            options = [text for text in options if text.startswith(ahead) or ahead.startswith(text)]
            if self.ended or all(len(text) <= len(ahead) for text in options):
                return max(filter(ahead.startswith, options), key=len, default=None)
            yield

    def expect(self, *options: bytes) -> Parse[bytes]:
        found = yield from self.peek(options)
        if found is None:
            ahead = self.data[self.position : self.position + 40].decode(errors="replace")
            raise ParseError(f"a tool call has {ahead!r} where {options[0].decode()!r} should be")
        self.position += len(found)
        return found

    def seek(self, pattern: re.Pattern[bytes]) -> Parse[bytes]:
        """Move to the next byte that `pattern` matches, and return that byte."""
        while (found := pattern.search(self.data, self.position)) is None:
            self.position = len(self.data)
            yield from self.more()
        self.position = found.start()
        return bytes(found[0])

    def skip_space(self) -> Parse[bytes]:
        """Move to the next byte that is not whitespace, and return it: nothing, if the text ends first."""
        try:
            return (yield from self.seek(_NOT_SPACE))
        except ParseError:
            return b""

    def skip_past(self, terminator: bytes) -> Parse[int]:
        """Move past the next `terminator`, and return where it starts."""
        while (found := self.data.find(terminator, self.position)) < 0:
            self.position = max(self.position, len(self.data) - len(terminator) + 1)
            yield from self.more()
        self.position = found + len(terminator)
        return found

    def until(self, terminator: bytes) -> Parse[str]:
        """Move past the next `terminator`, and return what stands before it."""
        start = self.position
        end = yield from self.skip_past(terminator)
        return self.data[start:end].decode()
