"""Finds where a sequence's latest tokens occurred before, in its prompt or its reply.

Tokens are kept as the characters of a string, which C searches quickly.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import cycle, islice
from typing import NamedTuple

from thinkgate.engine.core.sequence import Sequence

_REACH = 32_768  # Tokens to look back, so that a step's cost is bounded.


class Match(NamedTuple):
    sizes: tuple[int, ...]
    """The lengths to search for, in rising order."""
    text: str = ""
    length: int = 0
    """Of the text's longest end that occurred before, or 0."""
    distance: int = 0
    """How many tokens before."""

    def continuation(self, count: int) -> list[int]:
        """What followed then. A match close to the end is a repetition, which is likely to go on."""
        start = len(self.text) - self.distance
        return list(islice(cycle(map(ord, self.text[start : start + count])), count))

    def extended(self, tokens: list[int]) -> Match:
        if not tokens:
            return self
        text = (self.text + "".join(map(chr, tokens[-_REACH:])))[-_REACH:]
        if self.length and tokens == self.continuation(len(tokens)):
            return Match(self.sizes, text, self.length + len(tokens), self.distance)
        length, end = 0, len(text) - 1
        for size in self.sizes:
            if (found := text.rfind(text[-size:], 0, end)) < 0:
                break
            length, end = size, found + size
        return Match(self.sizes, text, length, len(text) - end if length else 0)


class Matches:
    """Each running sequence's match, which is brought up to date when it is asked for."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._empty = Match(tuple(sizes))
        self._known: dict[int, tuple[int, int, Match]] = {}
        """By request index: the attempt, and how many of its tokens the match has seen."""

    def last(self, sequence: Sequence) -> tuple[Match, list[int]]:
        """As it was last asked for, and the tokens that have been committed since."""
        attempt, seen, match = self._known.get(sequence.req_index, (-1, 0, self._empty))
        return (
            (match, sequence.tokens[seen:]) if attempt == sequence.attempt else (self._empty, sequence.tokens)
        )

    def current(self, sequence: Sequence) -> Match:
        match, fresh = self.last(sequence)
        match = match.extended(fresh)
        self._known[sequence.req_index] = sequence.attempt, len(sequence.tokens), match
        return match

    def release(self, req_index: int) -> None:
        self._known.pop(req_index, None)
