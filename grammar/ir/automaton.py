"""A byte automaton over the rules, built as texts reach its states. It tells when two texts are in the same place.

A state is the set of stacks of what may still follow (Antimirov's partial derivatives, extended to rules). Two
texts that reach one state have the same continuations, and so the same mask. The automaton never decides what is
allowed: it keeps stacks that lead nowhere, and it answers `UNKNOWN` wherever following the rules would cost much.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from thinkgate.grammar.ir.emit import CONTROL_PREFIX
from thinkgate.grammar.ir.expressions import (
    Alternation,
    Chars,
    Concat,
    Control,
    Intersection,
    Ranges,
    Repeat,
    Text,
)
from thinkgate.grammar.ir.rules import Many, RawLark, Rule, Unordered

MAX_WORK = 200_000
"""The most work that one automaton does. A unit is one stack handled: about a microsecond and 100 bytes."""
_MAX_WORK_PER_STATE = 2_000
_FRAMES_PER_UNIT = 16

Stack = tuple[Any, ...]
"""Frames, of which the first comes next. A frame is a symbol, the bytes left of a text, or a class below."""


class OutOfCredit(Exception):
    """A transition is not built yet, and the automaton may do no more work for now."""


class State(dict[int, "State"]):
    """Maps a byte to the next state. Looking up a new byte builds that state, or raises OutOfCredit."""

    __slots__ = ("accepting", "automaton", "forced_tokens", "mask", "stacks")
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, automaton: Automaton | None, stacks: frozenset[Stack]) -> None:
        self.automaton, self.stacks, self.accepting = automaton, stacks, () in stacks
        self.mask: Any = None
        self.forced_tokens: list[int] | None = None
        """This and `mask` are for the automaton's user to fill in."""

    @property
    def is_known(self) -> bool:
        """Some text can follow. Only such a state stands for one place."""
        return bool(self.stacks)

    def __missing__(self, byte: int) -> State:
        self[byte] = following = self.automaton.step(self, byte) if self.automaton else self
        return following


UNKNOWN = State(None, frozenset())
"""It stands for no place in particular, and every byte leads back to it."""


class _Repeating(NamedTuple):
    symbol: Repeat | Many
    done: int


class _Members(NamedTuple):
    symbol: Unordered
    written: int
    """A bit for each required member, and then for each optional one."""
    extra: int
    is_due: bool
    """A member must come next. Otherwise one has just ended."""


class _Intersecting(NamedTuple):
    include: tuple[State, ...]
    exclude: tuple[State, ...]


class _PartialChar(NamedTuple):
    ranges: Ranges
    """The values that the character's remaining bits may have."""
    bytes_left: int


class Automaton:
    def __init__(self, start: Rule) -> None:
        self.work = 0
        self.allowance = 0
        """New transitions are built only while `work` is below this."""
        self._states: dict[frozenset[Stack], State] = {}
        self.start = self._state(frozenset({(start,)}))

    def step(self, state: State, byte: int) -> State:
        if self.work >= MAX_WORK:
            return UNKNOWN
        if self.work >= self.allowance:
            raise OutOfCredit
        self.work += 1 + len(state.stacks)
        moved = ((_after_byte(stack[0], byte), stack) for stack in state.stacks if stack)
        return self._state(frozenset(head + stack[1:] for head, stack in moved if head is not None))

    def _state(self, stacks: frozenset[Stack]) -> State:
        if stacks not in self._states:
            ready = self._expand(stacks)
            state = UNKNOWN if ready is None else self._states.setdefault(ready, State(self, ready))
            self._states[stacks] = state
        return self._states[stacks]

    def _expand(self, stacks: frozenset[Stack]) -> frozenset[Stack] | None:
        """Rewrites `stacks` until each is empty or starts with a frame that takes a byte. None gives up."""
        waiting, seen, ready = list(stacks), set(stacks), []
        limit = self.work + _MAX_WORK_PER_STATE
        for stack in waiting:
            head = stack[0] if stack else None
            if isinstance(head, RawLark) or (
                isinstance(head, _Intersecting) and UNKNOWN in head.include + head.exclude
            ):
                return None
            if head is None or isinstance(head, bytes | Chars | _PartialChar | _Intersecting):
                ready.append(stack)
            for frames in self._rewrites(head):
                self.work += 1 + len(stack) // _FRAMES_PER_UNIT
                if self.work > limit:
                    return None
                if (rewritten := frames + stack[1:]) not in seen:
                    seen.add(rewritten)
                    waiting.append(rewritten)
        return frozenset(ready)

    def _rewrites(self, frame: Any) -> Iterator[Stack]:
        """What `frame` may be replaced by without taking a byte."""
        match frame:
            case Text(value):
                yield (value.encode(),) if value else ()
            case Rule(alternatives):
                yield from alternatives
            case Concat(items):
                yield items
            case Alternation(options):
                yield from ((option,) for option in options)
            case Repeat() | Many():
                yield from _repeats(frame, 0)
            case _Repeating(symbol, done):
                yield from _repeats(symbol, done)
            case Unordered():
                yield (_Members(frame, 0, 0, is_due=True),)
            case _Members():
                yield from _next_members(frame) if frame.is_due else _after_member(frame)
            case Control(value):
                yield from ((value.encode(),), (CONTROL_PREFIX + value.encode(),))
            case Intersection(include, exclude):
                starts = [self._state(frozenset({(part,)})) for part in include + exclude]
                yield (_Intersecting(tuple(starts[: len(include)]), tuple(starts[len(include) :])),)
            case _Intersecting(wanted, unwanted):
                if all(part.accepting for part in wanted) and not any(part.accepting for part in unwanted):
                    yield ()


def _repeats(symbol: Repeat | Many, done: int) -> Iterator[Stack]:
    if done >= symbol.min_count:
        yield ()
    if done != symbol.max_count:
        counted = done + 1 if symbol.max_count is not None else min(done + 1, symbol.min_count)
        yield symbol.item if isinstance(symbol, Repeat) else symbol.rule, _Repeating(symbol, counted)


def _next_members(frame: _Members) -> Iterator[Stack]:
    symbol, written, extra, _ = frame
    due = [(bit, member) for bit, member in enumerate(symbol.required) if not written >> bit & 1]
    for bit, member in due[: 1 if symbol.keeps_order else None]:
        yield member, _Members(symbol, written | 1 << bit, extra, is_due=False)
    if extra != symbol.max_extra:
        counted = extra + 1 if symbol.max_extra is not None else min(extra + 1, symbol.min_extra)
        yield symbol.others, _Members(symbol, written, counted, is_due=False)
        for bit, member in enumerate(symbol.optional, len(symbol.required)):
            if not written >> bit & 1:
                yield member, _Members(symbol, written | 1 << bit, counted, is_due=False)


def _after_member(frame: _Members) -> Iterator[Stack]:
    symbol, required = frame.symbol, (1 << len(frame.symbol.required)) - 1
    yield *symbol.separator, frame._replace(is_due=True)
    if frame.written & required == required and frame.extra >= symbol.min_extra:
        yield symbol.close


def _after_byte(frame: Any, byte: int) -> Stack | None:
    """What is left of `frame` once it has taken `byte`, or None if it does not take it."""
    if isinstance(frame, bytes):
        return None if frame[0] != byte else (frame[1:],) if len(frame) > 1 else ()
    if isinstance(frame, _Intersecting):
        include = tuple(part[byte] for part in frame.include)
        if any(part is not UNKNOWN and not part.stacks for part in include):
            return None
        return (_Intersecting(include, tuple(part[byte] for part in frame.exclude)),)
    if isinstance(frame, _PartialChar):
        return _narrowed(frame.ranges, byte & 0x3F, frame.bytes_left - 1) if byte >> 6 == 2 else None
    if byte < 0x80:
        return () if any(low <= byte <= high for low, high in frame.ranges) else None
    if not 0xC2 <= byte <= 0xF4:
        return None
    bytes_left, shortest = (1, 0x80) if byte < 0xE0 else (2, 0x800) if byte < 0xF0 else (3, 0x10000)
    ranges = tuple((max(low, shortest), high) for low, high in frame.ranges if high >= shortest)
    return _narrowed(ranges, byte & (0x3F >> bytes_left), bytes_left)


def _narrowed(ranges: Ranges, leading_bits: int, bytes_left: int) -> Stack | None:
    first = leading_bits << 6 * bytes_left
    last = first + (1 << 6 * bytes_left) - 1
    left = tuple(
        (max(low, first) - first, min(high, last) - first)
        for low, high in ranges
        if low <= last and high >= first
    )
    return None if not left else (_PartialChar(left, bytes_left),) if bytes_left else ()
