"""Asks llguidance, with a tokenizer of single bytes, what only its lexer and parser can say cheaply."""

from __future__ import annotations

import re
from collections import deque
from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer

from thinkgate.grammar.ir.emit import to_lark
from thinkgate.grammar.ir.expressions import NOTHING, Expression, Text, concat, is_plain
from thinkgate.grammar.ir.loading import new_matcher
from thinkgate.grammar.ir.rules import Rule, Symbol

_MAX_PREFIXES = 20_000
_ALLOWED = re.compile(rb"[^\0]")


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


def count_texts(expression: Expression, limit: int) -> int:
    """How many texts the expression matches, or `limit` if there are at least so many. Raises TooComplex."""
    return _count_texts(_lark(concat(Text("a"), expression)), limit) if expression is not NOTHING else 0


@lru_cache(maxsize=1024)
def _count_texts(lark: str, limit: int) -> int:
    # Breadth first, since each prefix that is waiting leads to a text of its own.
    waiting, count = deque([(_matcher(lark), ord("a"))]), 0
    for _ in range(_MAX_PREFIXES):
        if not waiting or count + len(waiting) > limit:
            return min(count + len(waiting), limit)
        before, byte = waiting.popleft()
        matcher = before.deep_copy()
        if matcher.try_consume_tokens([byte]):
            count += matcher.is_accepting()
            waiting += (
                (matcher, found.start()) for found in _ALLOWED.finditer(matcher.compute_logit_bias(), 0, 256)
            )
        if matcher.is_error():
            break
    raise TooComplex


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
