"""Parses regular expressions: ECMA-262, which JSON Schema names, and the common parts of Python's syntax."""

from __future__ import annotations

import re
import string
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import regex

from thinkgate.grammar.ir.expressions import UNICODE, Ranges, complement, ranges_of, union

MAX_GROUP_DEPTH = 50


class PatternError(ValueError):
    pass


@dataclass(frozen=True)
class Class:
    """One character. `\\d`, `\\w`, `\\s` and the dot mean other things to ECMA-262 than to Python."""

    standard: Ranges
    python: Ranges

    def inverted(self) -> Class:
        return Class(complement(self.standard), complement(self.python))


@dataclass(frozen=True)
class Group:
    branches: tuple[tuple[Term, ...], ...]
    opener: str = "(?:"
    """Also `(` for a capture, or one of the four lookarounds."""


@dataclass(frozen=True)
class Counted:
    term: Term
    min_count: int
    max_count: int | None


@dataclass(frozen=True)
class Anchor:
    kind: str
    """`^`, `$`, `b` or `B`."""


@dataclass(frozen=True)
class Backreference:
    number: int
    group: Group


Term = Class | Group | Counted | Anchor | Backreference

_QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d{1,18})\}|\{(?!,\})(\d{0,18}),(\d{0,18})\})\??")
_OPENER = re.compile(r"\?(?:(<?[=!])|P?<(\w+)>|([isu]*)([:)]))")
_CODE = re.compile(
    r"[xu]\{([0-9a-f]{1,6})\}|(?-i:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))", re.I
)
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_PROPERTY = re.compile(r"([pP])(\{[\w=]+\}|[A-Z])")
_REFERENCE = re.compile(r"\\([1-9]\d?)|\\k<(\w+)>|\(\?P=(\w+)\)")
_NOT_ECMA = re.compile(
    r"\(\?P|\(\?[isu]*\)|\(\?[is]*u|\\[AZzUX]|\\x\{|\\[pP][A-Z]|\{,\d+\}|\[\^?\[:[a-z]+:\]"
)
_POSIX = re.compile(r"\[:[a-z]+:\]")
_NUMBERED = re.compile(r"c([A-Za-z])|(0[0-7]{0,2})")
_SINGLES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b"}
_ANCHORS = {"^": "^", "$": "$", "\\A": "^", "\\Z": "$", "\\z": "$", "\\b": "b", "\\B": "B"}
_SHORTHANDS = {
    "d": ranges_of(string.digits),
    "w": ranges_of(string.digits + string.ascii_letters + "_"),
    "s": union(
        [(0x2000, 0x200A), *ranges_of(string.whitespace + "\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")]
    ),
}
_DOT = Class(ranges_of("\n\r\u2028\u2029"), ranges_of("\n")).inverted()


def parse(source: str, ecma_only: bool = False) -> Group:
    parser = _Parser(source, ecma_only)
    group = Group(parser.branches(0))
    if parser.position < len(source):
        raise parser.error("a `)` closes nothing")
    return group


@lru_cache(maxsize=64)
def _members(character_class: str, properties: bool = False) -> Ranges:
    every = np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    runs = (regex.finditer if properties else re.finditer)(character_class + "+", every)
    return tuple((run.start(), run.end() - 1) for run in runs)


def _single(point: int) -> Class:
    return Class(((point, point),), ((point, point),))


def _either_case(ranges: Ranges) -> Ranges:
    letters = (chr(point) for low, high in ranges for point in range(low, min(high, 0x58F) + 1))
    others = [other for letter in letters if len(other := letter.swapcase()) == 1]
    return union(ranges + ranges_of("".join(others)))


class _Parser:
    def __init__(self, source: str, ecma_only: bool) -> None:
        self.source, self.position, self._ecma_only = source, 0, ecma_only
        self._flags = ""
        self._captures = 0
        self._closed: dict[str, Backreference] = {}

    def error(self, cause: str) -> PatternError:
        return PatternError(f"{cause} at position {self.position}")

    def branches(self, depth: int) -> tuple[tuple[Term, ...], ...]:
        branches: list[list[Term]] = [[]]
        while self.position < len(self.source) and self.source[self.position] != ")":
            if self._take("|"):
                branches.append([])
            else:
                branches[-1].append(self._counted(self._term(depth)))
        return tuple(map(tuple, branches))

    def _take(self, expected: str) -> bool:
        found = self.source.startswith(expected, self.position)
        self.position += len(expected) * found
        return found

    def _match(self, expected: re.Pattern[str]) -> re.Match[str] | None:
        found = expected.match(self.source, self.position)
        self.position = found.end() if found else self.position
        return found

    def _next(self, missing: str) -> str:
        if self.position == len(self.source):
            raise self.error(missing)
        self.position += 1
        return self.source[self.position - 1]

    def _refuse_other_dialects(self) -> None:
        if self._ecma_only and (found := _NOT_ECMA.match(self.source, self.position)):
            raise self.error(f"`{found[0]}` is not ECMA-262's syntax")

    def _counted(self, term: Term) -> Term:
        self._refuse_other_dialects()
        found = self._match(_QUANTIFIER)
        if not found:
            return term
        if found[1]:
            return Counted(term, int(found[1] == "+"), 1 if found[1] == "?" else None)
        min_count, max_count = (found[2], found[2]) if found[2] else (found[3], found[4])
        if max_count and int(min_count or 0) > int(max_count):
            raise self.error("the counts are out of order")
        return Counted(term, int(min_count or 0), int(max_count) if max_count else None)

    def _term(self, depth: int) -> Term:
        if _QUANTIFIER.match(self.source, self.position):
            raise self.error("there is nothing to repeat")
        self._refuse_other_dialects()
        for syntax, kind in _ANCHORS.items():
            if self._take(syntax):
                return Anchor(kind)
        if found := self._match(_REFERENCE):
            name = found[1] or found[2] or found[3]
            if name not in self._closed:
                raise self.error(f"no group {name} has ended")
            return self._closed[name]
        if self._take("("):
            return self._group(depth + 1)
        if self._take("."):
            return Class(UNICODE, UNICODE) if "s" in self._flags else _DOT
        return self._class() if self._take("[") else self._folded(self._character())

    def _group(self, depth: int) -> Group:
        if depth > MAX_GROUP_DEPTH:
            raise self.error(f"groups are nested more than {MAX_GROUP_DEPTH} deep")
        found, outer = self._match(_OPENER), self._flags
        if not found and self._take("?"):
            raise self.error("this kind of group is not supported")
        lookaround, name, flags, ending = found.groups("") if found else ("",) * 4
        self._flags += flags
        if ending == ")":
            return Group(((),))
        opener = f"(?{lookaround or ending}" if lookaround or ending else "("
        self._captures += opener == "("
        number, group = self._captures, Group(self.branches(depth), opener)
        self._next("a `(` is never closed")
        if opener == "(":
            self._closed[str(number)] = self._closed[name] = Backreference(number, group)
        self._flags = outer
        return group

    def _class(self) -> Class:
        inverted, members = self._take("^"), []
        while not self._take("]"):
            posix = self._match(_POSIX)
            member = self._property(f"(?a:[{posix[0]}])") if posix else self._character()
            if (
                isinstance(member, int)
                and not self.source.startswith("-]", self.position)
                and self._take("-")
            ):
                last = self._character()
                if isinstance(last, Class):
                    members += [_single(ord("-")), last]
                elif last < member:
                    raise self.error("a range is out of order")
                else:
                    member = Class(((member, last),), ((member, last),))
            members.append(self._folded(member))
        standard = union(span for member in members for span in member.standard)
        joined = Class(standard, union(span for member in members for span in member.python))
        return joined.inverted() if inverted else joined

    def _folded(self, member: Class | int) -> Class:
        member = _single(member) if isinstance(member, int) else member
        if "i" not in self._flags:
            return member
        return Class(_either_case(member.standard), _either_case(member.python))

    def _character(self) -> Class | int:
        if self.source.startswith("\\", self.position):
            self._refuse_other_dialects()
        char = self._next("a `[` is never closed")
        if char != "\\":
            return ord(char)
        if found := self._match(_CODE):
            point = int(found[found.lastindex or 0], 16)
            if point > 0x10FFFF:
                raise self.error("there is no such code point")
            low = self._match(_LOW_SURROGATE) if 0xD800 <= point < 0xDC00 else None
            return 0x10000 + ((point & 0x3FF) << 10) + (int(low[1], 16) & 0x3FF) if low else point
        if found := self._match(_PROPERTY):
            members = self._property(f"\\p{found[2]}")
            return members if found[1] == "p" else members.inverted()
        if found := self._match(_NUMBERED):
            return ord(found[1]) % 32 if found[1] else int(found[2], 8)
        char = self._next("a `\\` ends the pattern")
        if char in "dDwWsS":
            members = Class(_SHORTHANDS[char.lower()], _members(f"\\{char.lower()}"))
            return members if char.islower() else members.inverted()
        if char.isascii() and char.isalnum() and char not in _SINGLES:
            raise self.error(f"`\\{char}` is not a known escape")
        return ord(_SINGLES.get(char, char))

    def _property(self, syntax: str) -> Class:
        try:
            members = _members(syntax, properties=True)
        except regex.error:
            raise self.error("there is no such class of characters") from None
        return Class(members, members)
