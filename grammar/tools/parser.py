"""Splits an answer into content and tool calls, as its bytes arrive.

The events are the same however the bytes are cut, but for where content is divided. A call is released
whole or not at all, no part of one is ever content, and neither is the whitespace around one.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from thinkgate.grammar.constraints import ToolUse
from thinkgate.grammar.tools.arguments import read_arguments
from thinkgate.grammar.tools.cursor import Reader, Reading, Unreadable
from thinkgate.grammar.tools.formats import INDEX, NAME, find_call_format


@dataclass(frozen=True)
class Content:
    data: bytes


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """The text of a JSON object."""


class CallParser:
    """Reads one answer that was written under `call_tag(use)`. It never raises: see `fault`."""

    def __init__(self, use: ToolUse) -> None:
        self.fault: str | None = None
        """Why a call could not be read, because it was cut or malformed. Nothing is released after it."""
        self._use = use
        self._form = find_call_format(use.call_format)
        # Each head up to its index, with its tool and what follows the index.
        self._heads = {
            before.replace(NAME, tool.name).encode(): (tool, after.encode())
            for tool in use.tools
            for before, _, after in (head.partition(INDEX) for head in self._form.heads)
        }
        self._reader = Reader()
        self._events: list[Content | Call] = []
        self._cut = False
        self._steps = self._answer()

    def feed(self, data: bytes) -> list[Content | Call]:
        self._reader.data += data
        try:
            next(self._steps, None)
        except (Unreadable, UnicodeDecodeError) as error:
            self.fault = str(error)
        events, self._events = self._events, []
        return events

    def finish(self, cut: bool = False) -> list[Content | Call]:
        """`cut` says that a limit ended the answer: what may be the start of a call is then not content."""
        self._reader.ended, self._cut = True, cut
        return self.feed(b"")

    def _answer(self) -> Reading[None]:
        use = self._use
        if use.choice == "none" or not use.tools:
            yield from self._plain_text()
            return
        before_calls = self._free_text if use.answer is None else self._other_answer
        if use.choice == "required" or (yield from before_calls()):
            yield from self._calls()

    def _release(self, end: int) -> None:
        reader = self._reader
        if end > reader.position:
            self._events.append(Content(bytes(reader.data[reader.position : end])))
            reader.position = end

    def _plain_text(self) -> Reading[None]:
        while True:
            self._release(len(self._reader.data))
            yield

    def _other_answer(self) -> Reading[bool]:
        """A constrained answer may quote anything, so only its first bytes can make it a call."""
        reader = self._reader
        starts = [self._form.begin.encode() + head for head in self._heads]
        if (yield from reader.peek(starts)):
            return True
        if not (self._cut and any(start.startswith(reader.data) for start in starts)):
            yield from self._plain_text()
        return False

    def _free_text(self) -> Reading[bool]:
        """Release content up to a call, holding back what may yet turn out to lead into one."""
        reader, data = self._reader, self._reader.data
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
                reader.position = held
                return True
            if reader.ended:
                if not (self._cut and held < len(data)):
                    self._release(len(data))
                return False
            scanned = held
            yield

    def _calls(self) -> Reading[None]:
        reader, form = self._reader, self._form
        end = form.end.strip().encode()
        yield from reader.skip_space()
        yield from reader.expect(form.begin.encode())
        while True:
            yield from self._call()
            following = yield from reader.skip_space()
            if not (following or end):
                return
            if end and (yield from reader.peek([end])):
                return

    def _call(self) -> Reading[None]:
        reader = self._reader
        tool, after_index = self._heads[(yield from reader.expect(*self._heads))]
        if after_index:
            yield from reader.skip_past(after_index)
        arguments = yield from read_arguments(reader, self._form, json.loads(tool.parameters))
        yield from reader.expect(self._form.tail.encode())
        self._events.append(Call(tool.name, arguments))
