"""Follows an answer's bytes just far enough to know, in every open object, which keys have been written.

The grammar has checked the text already, so this checks nothing. It gives each key one serialization, so keys
are compared as bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from typing import NamedTuple

from thinkgate.grammar.tools.formats import GEMMA_QUOTE, MARKUPS

QUOTE, _BACKSLASH, _COMMA, _SPACE, _COLON, _EQUALS = b'"\\, :='
_OPEN_OBJECT, _OPEN_ARRAY, _OPEN_CALL = b"{[("


@dataclass(frozen=True)
class KeySyntax:
    """Where one constraint's answers have their keys."""

    is_json: bool
    """The answer may be one JSON value."""
    style: str = "json"
    triggers: tuple[bytes, ...] = ()
    """Calls, whose arguments are in `style`, start at the first of these."""
    tail: bytes = b""
    """Ends a call."""
    json_arguments: frozenset[bytes] = frozenset()
    """In an XML style, the arguments that are never bare strings."""
    declared: tuple[bytes, ...] = ()
    """Every key that the schemas list, sorted, if `is_narrow` or `is_large`."""
    is_open: bool = True
    """Some object may have keys that its schema does not list."""
    is_narrow: bool = False
    """Some object's unlisted keys must fit patterns."""
    is_large: bool = False
    """Some object lists more keys than its rules can keep distinct."""

    @cached_property
    def markup(self) -> tuple[bytes, int, bytes] | None:
        """What starts a key, the byte that ends one, and what ends a value."""
        if (markup := MARKUPS.get(self.style)) is None:
            return None
        return markup.key_begin.encode(), markup.key_end.encode()[0], markup.value_end.encode()

    @cached_property
    def lookbehind(self) -> int:
        tags = (self.markup[0], self.markup[2]) if self.markup else (GEMMA_QUOTE.encode(),)
        return max(map(len, (*self.triggers, self.tail, *tags)))


class Mode(IntEnum):
    TEXT = auto()
    BETWEEN = auto()
    BEFORE_KEY = auto()
    KEY = auto()
    STRING = auto()
    RAW_STRING = auto()


TEXT, BETWEEN, BEFORE_KEY, KEY, STRING, RAW_STRING = Mode


class Level(NamedTuple):
    keys: frozenset[bytes] | None
    """None in an array."""
    outer: Level | None
    spent: dict[tuple[bytes, int], bool]
    """For `UniqueKeys`: whether a prefix has no new ending once so many keys have it. One object's states share it."""
    key_end: int = QUOTE
    is_markup: bool = False


class Scan:
    """The state after some bytes. It is never changed once `after` has returned it."""

    __slots__ = ("_escaped", "_recent", "_style", "_syntax", "ended_keys", "key", "level", "mode", "repeats")

    def __init__(self, syntax: KeySyntax) -> None:
        self._syntax, self._style, self._escaped, self._recent = syntax, "json", False, b""
        self.mode, self.key = TEXT, b""
        self.level: Level | None = None
        self.ended_keys: tuple[tuple[bytes, int], ...] = ()
        """The keys that the last bytes ended, each with the byte that did."""
        self.repeats = False
        """One of those had been written before."""

    @property
    def is_plain_string(self) -> bool:
        """Only a quote or a backslash would change anything."""
        return self.mode is STRING and not self._escaped

    def after(self, data: bytes) -> Scan:
        scan = Scan(self._syntax)
        scan._style, scan._escaped, scan._recent = self._style, self._escaped, self._recent
        scan.mode, scan.key, scan.level = self.mode, self.key, self.level
        for byte in data:
            _STEPS[scan.mode](scan, byte)
        return scan

    def _ends_with(self, byte: int, texts: bytes | tuple[bytes, ...]) -> bool:
        self._recent = (self._recent + bytes((byte,)))[-self._syntax.lookbehind :]
        return self._recent.endswith(texts)

    def _text(self, byte: int) -> None:
        syntax = self._syntax
        if syntax.is_json and not self._recent and byte in b'{["':
            self.mode = BETWEEN
            self._between(byte)
        elif self._ends_with(byte, syntax.triggers):
            self.mode, self._style = BETWEEN, syntax.style
            if syntax.markup:
                self.level = Level(frozenset(), None, {}, syntax.markup[1], is_markup=True)
            elif syntax.style == "json":
                # It may be the start of a JSON object.
                for early in next(filter(self._recent.endswith, syntax.triggers)):
                    _STEPS[self.mode](self, early)

    def _between(self, byte: int) -> None:
        level = self.level
        if byte == _OPEN_OBJECT:
            self.mode, self.level = (
                BEFORE_KEY,
                Level(frozenset(), level, {}, _COLON if self._style == "gemma" else QUOTE),
            )
        elif byte == _OPEN_ARRAY:
            self.level = Level(None, level, {})
        elif level and level.is_markup:
            self._between_tags(byte, level)
        elif byte == QUOTE:
            self.mode, self._recent = RAW_STRING if self._style == "gemma" else STRING, b""
        elif level is None:
            if byte == _OPEN_CALL and self._style == "python":
                self.mode, self.level = BEFORE_KEY, Level(frozenset(), None, {}, _EQUALS)
        elif byte in b"]})":
            self.level = level.outer
        elif byte == _COMMA and level.keys is not None:
            self.mode = BEFORE_KEY

    def _between_tags(self, byte: int, level: Level) -> None:
        assert self._syntax.markup
        if self._ends_with(byte, self._syntax.markup[0]):
            self.mode = KEY
        elif self._recent.endswith(self._syntax.tail):
            self.level = level._replace(keys=frozenset(), spent={})

    def _before_key(self, byte: int) -> None:
        assert self.level
        if byte in b"})":
            self.mode, self.level = BETWEEN, self.level.outer
        elif self.level.key_end == QUOTE:
            self.mode = KEY if byte == QUOTE else BEFORE_KEY
        elif byte != _SPACE:
            self.mode = KEY
            self._key(byte)

    def _key(self, byte: int) -> None:
        level, key = self.level, self.key
        assert level and level.keys is not None
        if self._escaped or byte != level.key_end:
            has_escapes = level.key_end == QUOTE and not level.is_markup
            self._escaped = has_escapes and byte == _BACKSLASH and not self._escaped
            self.key += bytes((byte,))
            return
        self.repeats |= key in level.keys
        self.ended_keys += ((key, byte),)
        self.level, self.key, self._recent = level._replace(keys=level.keys | {key}), b"", b""
        self.mode = RAW_STRING if level.is_markup and key not in self._syntax.json_arguments else BETWEEN

    def _string(self, byte: int) -> None:
        if byte == QUOTE and not self._escaped:
            self.mode = BETWEEN
        self._escaped = byte == _BACKSLASH and not self._escaped

    def _raw_string(self, byte: int) -> None:
        markup = self._syntax.markup
        if self._ends_with(byte, markup[2] if markup else GEMMA_QUOTE.encode()):
            self.mode = BETWEEN


_STEPS = {
    TEXT: Scan._text,
    BETWEEN: Scan._between,
    BEFORE_KEY: Scan._before_key,
    KEY: Scan._key,
    STRING: Scan._string,
    RAW_STRING: Scan._raw_string,
}
