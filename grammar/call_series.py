"""Follows the calls of one turn while they are written, to end the turn at its limit or when it starts over.

One call may well be made twice, as when two dice are rolled or a test is run again. A turn has started over once two
calls in a row repeat two earlier calls in a row. Both are then dropped.
"""

from __future__ import annotations

from typing import NamedTuple

from thinkgate.grammar.constraints import ToolUse
from thinkgate.grammar.tools import ArgumentsDelta, Call, CallStart, IncrementalCallParser, find_call_format


class CallEnd(NamedTuple):
    length: int
    """The reply's length in tokens, with the call's last one."""
    offset: int
    """The answer's length in bytes."""


class CallSeries:
    def __init__(self, use: ToolUse, limit: int | None) -> None:
        form = find_call_format(use.call_format)
        self.closing = form.end.encode()
        """What must follow the last call."""
        self.has_content = False
        self._tail = (form.tail or "}").encode()
        self._limit = limit
        self._parser = IncrementalCallParser(use)
        self._calls: list[Call] = []
        self._ends: list[CallEnd] = []
        self._pairs: set[tuple[Call, Call]] = set()
        self._arguments: dict[str, set[str]] = {}
        self._repeats = False
        """The last whole call was made before."""
        self._rests: list[str] | None = None
        """What the open call would have to go on with to equal an earlier one. None between calls."""

    @property
    def count(self) -> int:
        return len(self._calls)

    @property
    def may_end_at(self) -> CallEnd | None:
        """The earliest place to which the turn could yet be cut back."""
        if self._repeats:
            return self._ends[-2]
        return self._ends[-1] if self._ends and self._rests != [] else None

    def take(self, answer: bytearray, start: int, length: int) -> CallEnd | None:
        """Reads the token that `answer` has from `start` on. Returns where the turn must end, if it must."""
        for event in self._parser.feed(bytes(answer[start:])):
            if isinstance(event, CallStart):
                self._rests = list(self._arguments.get(event.name, ()))
            elif isinstance(event, ArgumentsDelta):
                text = event.text
                self._rests = [rest[len(text) :] for rest in self._rests or () if rest.startswith(text)]
            elif isinstance(event, Call):
                if end := self._add(event, CallEnd(length, answer.rfind(self._tail) + len(self._tail))):
                    return end
            else:
                self.has_content = True
        return None

    def _add(self, call: Call, end: CallEnd) -> CallEnd | None:
        if self._calls:
            if (pair := (self._calls[-1], call)) in self._pairs:
                return self._ends[-2]
            self._pairs.add(pair)
        earlier = self._arguments.setdefault(call.name, set())
        self._repeats, self._rests = call.arguments in earlier, None
        earlier.add(call.arguments)
        self._calls.append(call)
        self._ends.append(end)
        return end if len(self._calls) == self._limit else None
