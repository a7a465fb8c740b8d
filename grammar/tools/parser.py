"""Splits an answer into content and tool calls, as its bytes arrive.

The events are the same however the bytes are cut, but for where content and arguments are divided. A `Call`
is released whole or not at all, no part of one is ever content, and neither is the whitespace around one.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from thinkgate.grammar.constraints import ToolUse
from thinkgate.grammar.strict_json import strict_json
from thinkgate.grammar.tools.arguments import ArgumentReader
from thinkgate.grammar.tools.cursor import Cursor, Parse, ParseError
from thinkgate.grammar.tools.formats import INDEX, MARKUPS, NAME, find_call_format


@dataclass(frozen=True)
class Content:
    data: bytes


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """The text of a JSON object."""


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    text: str
    """Whole characters, and never none."""


CallEvent = Content | Call | CallStart | ArgumentsDelta
Event = TypeVar("Event", bound=CallEvent)


class _Parser(Generic[Event]):
    """Reads one answer that was written under `call_tag(use)`. It never raises: see `error`."""

    _incremental = False

    def __init__(self, use: ToolUse) -> None:
        self.error: str | None = None
        """Why a call could not be read, because it was cut or malformed. Nothing is released after it."""
        self._use = use
        self._form = find_call_format(use.call_format)
        # Each head up to its index, with its tool and what follows the index.
        self._heads = {
            before.replace(NAME, tool.name).encode(): (tool, after.encode())
            for tool in use.tools_by_name().values()
            for before, _, after in (head.partition(INDEX) for head in self._form.heads)
        }
        self._cursor = Cursor()
        self._events: list[Any] = []
        self._cut = False
        self._steps = self._answer()

    def feed(self, data: bytes) -> list[Event]:
        self._cursor.data += data
        try:
            next(self._steps, None)
        except (ParseError, UnicodeDecodeError) as error:
            self.error = str(error)
        events, self._events = self._events, []
        return events

    def finish(self, cut: bool = False) -> list[Event]:
        """`cut` says that a limit ended the answer: what may be the start of a call is then not content."""
        self._cursor.ended, self._cut = True, cut
        return self.feed(b"")

    def _answer(self) -> Parse[None]:
        use = self._use
        if use.choice == "none" or not use.tools:
            yield from self._plain_text()
            return
        before_calls = self._free_text if use.answer is None else self._other_answer
        if use.choice == "required" or (yield from before_calls()):
            yield from self._calls()

    def _release(self, end: int) -> None:
        cursor = self._cursor
        if end > cursor.position:
            self._events.append(Content(bytes(cursor.data[cursor.position : end])))
            cursor.position = end

    def _plain_text(self) -> Parse[None]:
        while True:
            self._release(len(self._cursor.data))
            yield

    def _other_answer(self) -> Parse[bool]:
        """A constrained answer may quote anything, so only its first bytes can make it a call."""
        cursor = self._cursor
        starts = [self._form.begin.encode() + head for head in self._heads]
        if (yield from cursor.peek(starts)):
            return True
        if not (self._cut and any(start.startswith(cursor.data) for start in starts)):
            yield from self._plain_text()
        return False

    def _free_text(self) -> Parse[bool]:
        """Release content up to a call, holding back what may yet turn out to lead into one."""
        cursor, data = self._cursor, self._cursor.data
        triggers = [text.encode() for text in self._form.triggers(tool.name for tool in self._use.tools)]
        whole = re.compile(b"|".join(map(re.escape, triggers)))
        prefixes = {text[:size] for text in triggers for size in range(1, len(text))}
        longest, scanned = max(map(len, triggers)), 0
        while True:
            if found := whole.search(data, scanned):
                held = found.start()
            else:
                near_the_end = range(max(scanned, len(data) - longest), len(data))
                held = next((at for at in near_the_end if bytes(data[at:]) in prefixes), len(data))
            if visible := len(data[scanned:held].rstrip()):
                self._release(scanned + visible)
            if found:
                cursor.position = held
                return True
            if cursor.ended:
                if not (self._cut and held < len(data)):
                    self._release(len(data))
                return False
            scanned = held
            yield

    def _calls(self) -> Parse[None]:
        cursor, form = self._cursor, self._form
        end = form.end.strip().encode()
        yield from cursor.skip_space()
        yield from cursor.expect(form.begin.encode())
        while True:
            yield from self._call()
            following = yield from cursor.skip_space()
            if not (following or end):
                return
            if end and (yield from cursor.peek([end])):
                return

    def _call(self) -> Parse[None]:
        cursor = self._cursor
        tool, after_index = self._heads[(yield from cursor.expect(*self._heads))]
        if after_index:
            yield from cursor.skip_past(after_index)
        # Only the XML styles leave a value's type to the schema.
        reader = ArgumentReader(
            cursor, self._form, self._form.style in MARKUPS and json.loads(tool.parameters)
        )
        yield from self._stream(tool.name, reader) if self._incremental else reader.read()
        yield from cursor.expect(self._form.tail.encode())
        self._events.append(Call(tool.name, _strict("".join(reader.pieces))))

    def _stream(self, name: str, reader: ArgumentReader) -> Parse[None]:
        self._events.append(CallStart(name))
        sent = 0

        def send() -> None:
            nonlocal sent
            if len(reader.pieces) > sent:
                self._events.append(ArgumentsDelta("".join(reader.pieces[sent:])))
                sent = len(reader.pieces)

        for _ in reader.read():
            send()
            yield
        send()


def _strict(arguments: str) -> str:
    """A stream shows a call before final validation, so a key that got past the masks twice is caught here."""
    try:
        strict_json(arguments)
    except RecursionError:
        pass  # Final validation has a deeper stack.
    except ValueError as error:
        raise ParseError(f"a call's arguments are not strict JSON: {error}") from None
    return arguments


class CallParser(_Parser[Content | Call]):
    """Gives content as it comes, and each call once it is whole."""


class IncrementalCallParser(_Parser[CallEvent]):
    """A `CallParser` that also reports each call while it is being written, in every call format.

    A call is a `CallStart`, one or more `ArgumentsDelta`s, and then the same `Call` that `CallParser` gives.
    The deltas, joined, equal its `arguments`. A call that is cut or malformed has no `Call`, and sets `error`.
    """

    _incremental = True
