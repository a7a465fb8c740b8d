"""Asks llguidance, with a tokenizer of single bytes, what only its lexer and parser can say cheaply."""

from __future__ import annotations

from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer

from thinkgate.grammar.ir.emit import to_lark
from thinkgate.grammar.ir.expressions import NOTHING, Expression, Text, concat, is_plain
from thinkgate.grammar.ir.loading import new_matcher
from thinkgate.grammar.ir.rules import Rule, Symbol


class TooComplex(Exception):
    """llguidance ran out of fuel on an expression, and would do so while masking."""


def is_empty(expression: Expression) -> bool:
    if is_plain(expression):
        return expression is NOTHING
    return _is_empty(_lark(concat(Text("a"), expression, Text("a"))))


@lru_cache(maxsize=1024)
def _is_empty(lark: str) -> bool:
    # The lexer takes the first byte only if some text can follow it.
    matcher = _matcher(lark)
    taken = matcher.try_consume_tokens([ord("a")])
    if matcher.is_error():
        raise TooComplex
    return not taken


def compiles(symbol: Symbol) -> bool:
    return not _matcher(_lark(symbol)).is_error()


def captures(lark: str, text: bytes) -> list[tuple[str, bytes]] | None:
    """What the rules that have a capture matched, in order. None if `text` does not fit."""
    matcher = new_matcher(_bytes(), lark)
    # The end of turn closes a last lexeme that could have gone on.
    fits = matcher.consume_tokens(list(text)) and matcher.consume_token(_bytes().eos_token)
    return matcher.get_captures() if fits else None


def _lark(symbol: Symbol) -> str:
    return to_lark(Rule([(symbol,)]))


def _matcher(lark: str) -> LLMatcher:
    return new_matcher(_bytes(), lark, 2_000_000)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])
