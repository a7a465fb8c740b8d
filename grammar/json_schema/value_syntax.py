"""How values are written down: JSON, and the styles that some models use for a call's arguments."""

from __future__ import annotations

import json
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from thinkgate.grammar.ir.expressions import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Alternation,
    Chars,
    Concat,
    Expression,
    Intersection,
    Ranges,
    Repeat,
    Text,
    both,
    chars,
    complement,
    concat,
    either,
    intersection,
    optional,
    ranges_of,
    repeat,
    text,
    without,
)
from thinkgate.grammar.tools.formats import GEMMA_QUOTE, MARKUPS, PYTHON_LITERALS, Markup

MAX_WHITESPACE = 24
STYLES = ("json", "gemma", "python", *MARKUPS)

Literal = Callable[[str], Expression]
"""Gives the expression for a marker, which may hold control tokens."""


def _set(characters: str) -> Expression:
    return Chars(ranges_of(characters))


_QUOTE, _SPACE = Text('"'), Text(" ")
_ESCAPED = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
_HEX = _set("0123456789abcdefABCDEF")
_BASIC_PLANE = either(
    concat(_set("0123456789abcefABCEF"), repeat(_HEX, 3, 3)),
    concat(_set("dD"), _set("01234567"), _HEX, _HEX),
)
_PAIR = concat(_set("dD"), _set("89abAB"), _HEX, _HEX, Text("\\u"), _set("dD"), _set("cdefCDEF"), _HEX, _HEX)
_ESCAPE = concat(Text("\\"), either(_set('"\\/bfnrt'), concat(Text("u"), either(_BASIC_PLANE, _PAIR))))
_ANY_STRING_CHAR = either(Chars(complement(_ESCAPED)), _ESCAPE)
_MARKUP_GAP = repeat(_set(" \n"), 0, 2)
BARE_KEY = repeat(Chars(complement(((0, 0x20), *ranges_of('"<>{}[]:,')))), 1)
_LETTER = _set(string.ascii_letters + "_")
IDENTIFIER = concat(_LETTER, repeat(either(_LETTER, _set(string.digits))))


@dataclass(frozen=True)
class Texts:
    """A set of strings, before any quoting."""

    expression: Expression
    only_lengths: tuple[int, int | None] | None = None
    """Set where nothing but length is asked, so that any escape will do."""


class Json:
    """Strings that must fit an expression have one serialization, so that no escape can disguise a key."""

    writable_keys: Expression = ANY_TEXT

    def __init__(self, whitespace: int | None) -> None:
        """`whitespace` is the longest gap. None fixes the separators as `", "` and `": "`."""
        gap = _gap(whitespace or 0)
        self.comma = concat(Text(","), _SPACE if whitespace is None else gap)
        self.colon = concat(
            Text(":"), _SPACE if whitespace is None else repeat(_SPACE, 0, min(whitespace, 1))
        )
        self.open_object, self.close_object = concat(Text("{"), gap), concat(gap, Text("}"))
        self.open_array, self.close_array = concat(Text("["), gap), concat(gap, Text("]"))

    def string(self, texts: Texts) -> Expression:
        inside = repeat(_ANY_STRING_CHAR, *texts.only_lengths) if texts.only_lengths else None
        return self._quoted(texts.expression) if inside is None else concat(_QUOTE, inside, _QUOTE)

    def key(self, keys: Expression) -> Expression:
        return concat(self._quoted(keys), self.colon)

    def _quoted(self, expression: Expression) -> Expression:
        # The quotes go inside an intersection: llguidance has a fast path for that form.
        match expression:
            case Text(value):
                return Text(json.dumps(value, ensure_ascii=False))
            case Alternation(options):
                return either(*map(self._quoted, options))
            case Intersection(include, exclude):
                return both(map(self._quoted, include), map(self._quoted, exclude))
        return concat(_QUOTE, _escaped(expression), _QUOTE)


def _gap(max_length: int) -> Expression:
    """Nothing, a space, or one new line that is indented with spaces or with tabs."""
    if not max_length:
        return EMPTY
    indent = either(repeat(_SPACE, 0, max_length - 1), repeat(Text("\t"), 0, max_length - 1))
    return optional(either(_SPACE, concat(Text("\n"), indent)))


def python_key(keys: Expression) -> Expression:
    """The start of a keyword argument, as in `f(a=1, b="x")`."""
    if isinstance(keys, Text):
        return NOTHING if "=" in keys.value else Text(f"{keys.value}=")
    return concat(both([keys, IDENTIFIER]), Text("="))


class Gemma(Json):
    """JSON with bare keys, and strings that stand raw between two markers."""

    writable_keys = BARE_KEY

    def __init__(self, literal: Literal) -> None:
        super().__init__(whitespace=0)
        self._quote = literal(GEMMA_QUOTE)

    def string(self, texts: Texts) -> Expression:
        return concat(self._quote, without([GEMMA_QUOTE], texts.expression), self._quote)

    def key(self, keys: Expression) -> Expression:
        if isinstance(keys, Text):
            return concat(NOTHING if ":" in keys.value else keys, self.colon)
        return concat(both([keys, BARE_KEY]), self.colon)


class Arguments:
    """One `Markup`: each argument stands between tags, a string raw and any other value as JSON."""

    gap = _MARKUP_GAP

    def __init__(self, markup: Markup, literal: Literal) -> None:
        self._markup, self._literal = markup, literal
        self.value_end = literal(markup.padding + markup.value_end)

    def key(self, keys: Expression, is_string: bool) -> Expression:
        markup, literal = self._markup, self._literal
        if not isinstance(keys, Text):
            keys = both([keys, BARE_KEY])
        elif markup.key_end in keys.value:
            keys = NOTHING
        begin = markup.string_begin if is_string and markup.string_begin else markup.value_begin
        between = self.gap if begin.startswith("<") else EMPTY
        opening = concat(self.gap, literal(markup.key_begin), keys, literal(markup.key_end))
        return concat(opening, between, literal(begin + markup.padding))

    def synonyms(self, values: Iterable[object]) -> Expression:
        """The ways other than JSON to write one of `values` as a whole argument."""
        written = (repr(value) for value in values if not isinstance(value, str))
        return either(
            *(Text(word) for word in written if self._markup.python_literals and word in PYTHON_LITERALS)
        )

    def string(self, texts: Texts) -> Expression:
        """With its closing tag, since only that tells the lexer where it ends."""
        return concat(without([self._markup.value_end], texts.expression), self.value_end)


def of_length(min_count: int, max_count: int | None) -> Expression:
    return repeat(ANY_CHAR, min_count, max_count)


@lru_cache(maxsize=8192)
def _escaped(expression: Expression) -> Expression:
    match expression:
        case Text(value):
            return text(json.dumps(value, ensure_ascii=False)[1:-1])
        case Chars(ranges):
            return _escaped_chars(ranges)
        case Concat(items):
            return concat(*map(_escaped, items))
        case Alternation(options):
            return either(*map(_escaped, options))
        case Repeat(item, min_count, max_count):
            return repeat(_escaped(item), min_count, max_count)
        case Intersection(include, exclude):
            return both(map(_escaped, include), map(_escaped, exclude))
    return expression


def _escaped_chars(ranges: Ranges) -> Expression:
    last_letters: dict[str, str] = {}
    for low, high in intersection(ranges, _ESCAPED):
        for point in range(low, high + 1):
            escape = json.dumps(chr(point))[1:-1]
            last_letters[escape[:-1]] = last_letters.get(escape[:-1], "") + escape[-1]
    escapes = (concat(Text(start), _set(letters)) for start, letters in last_letters.items())
    return either(chars(intersection(ranges, complement(_ESCAPED))), *escapes)
