"""The one state machine that decides where reasoning ends.

    OPENING --start marker--> THINKING --end marker--> GAP --> ANSWERING --stop token--> DONE
       |                       |    '--budget, end of turn--> CLOSING --^         ^
       |                       '--------------call opener-------------------------|
       '--------------------------------anything else-----------------------------'

A `TokenState` is immutable and holds the whole state, so taking a token back is dropping its step.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from thinkgate.reasoning.formats import Phase, ReasoningFormat
from thinkgate.reasoning.markers import Scanner, Symbols, SymbolTable

MAX_GAP = 8
"""Bytes of whitespace that may stand before the answer. They are not returned."""
WHITESPACE = b" \t\r\n"
UNLIMITED = sys.maxsize


class Stage(IntEnum):
    OPENING = 0
    THINKING = 1
    CLOSING = 2
    GAP = 3
    ANSWERING = 4
    DONE = 5


# Reading an enum's attribute costs as much as the rest of a reasoning token's work.
OPENING, THINKING, CLOSING, GAP, ANSWERING, DONE = Stage
_REASONING, _ANSWER = Phase.REASONING, Phase.ANSWER


class TokenState(NamedTuple):
    """The state after a token, and what that token did."""

    stage: Stage
    length: int
    """Tokens in the reply so far."""
    left: int = 0
    """THINKING: tokens of budget. OPENING and GAP: bytes of whitespace."""
    held: Symbols = ()
    """A partial marker. In CLOSING, the tokens still to be forced."""
    token: int = -1
    """The token as committed: an end of turn that closes reasoning becomes the marker's first token."""
    phase: Phase = Phase.UNDECIDED
    reasoning: bytes = b""
    answer: bytes = b""
    feed: tuple[int, ...] = ()
    """The answer's new tokens, for the grammar."""
    cut: bool = False
    """The budget ran out here."""


# A named tuple's own constructor is Python code, and half the cost of the two paths that most tokens take.
_new = tuple.__new__


class Markers:
    """One format's markers in one vocabulary. Shared by every sequence."""

    def __init__(
        self, symbol_table: SymbolTable, form: ReasoningFormat | None, call_opener: str = ""
    ) -> None:
        self.symbol_table = symbol_table
        self.start = symbol_table.of_text(form.start) if form else ()
        self.end = symbol_table.of_text(form.end) if form else ()
        self.headers = tuple(map(symbol_table.of_text, form.answer_headers)) if form else ()
        self.closing = symbol_table.to_tokens(self.end)
        opener = symbol_table.of_text(call_opener) if form and form.call_opener_ends_reasoning else ()
        self.scanner = Scanner(symbol_table, tuple(marker for marker in (self.end, opener) if marker))
        self.continuing = cache(self._continuing)

    def expected(self, stage: Stage) -> tuple[Symbols, ...]:
        """The markers that may stand at the very start of a reply (OPENING) or of its answer (GAP)."""
        return (self.start, *self.headers) if stage is OPENING and self.start else self.headers

    def _continuing(self, stage: Stage, held: Symbols) -> list[int]:
        """The tokens that take a partial match of an expected marker further."""
        rests = {marker[len(held) :] for marker in self.expected(stage) if marker[: len(held)] == held}
        return [
            token
            for rest in rests
            for token in self.symbol_table.holding(rest[0])
            if all(a == b for a, b in zip(self.symbol_table.of_token(token), rest, strict=False))
        ]


@dataclass(frozen=True, slots=True)
class Tracker:
    """The rules for one reply."""

    markers: Markers
    stops: frozenset[int]
    constrained: bool
    budget: int = UNLIMITED
    """The most tokens between the markers."""
    deadline: int = UNLIMITED
    """The reply's length by which reasoning must be closed."""

    def begin(self, phase: Phase, continues_text: bool = False) -> TokenState:
        if phase is Phase.REASONING and self.markers.end:
            return self._open(TokenState(THINKING, 0))
        if phase is Phase.UNDECIDED:
            return TokenState(OPENING, 0, MAX_GAP)
        return TokenState(ANSWERING, 0) if continues_text else TokenState(GAP, 0, MAX_GAP)

    def advance(self, step: TokenState, token: int) -> TokenState | None:
        """The step after `token`, or None where it cannot come."""
        stage, markers = step.stage, self.markers
        if token in self.stops and stage is not CLOSING:
            return self._stop(step, token)
        if stage is THINKING:
            if step.left > 1 and not step.held and token not in markers.scanner.starters:
                text = markers.symbol_table.visible[token]
                return _new(
                    TokenState,
                    (THINKING, step.length + 1, step.left - 1, (), token, _REASONING, text, b"", (), False),
                )
            return self._think(step, token)
        if stage is ANSWERING:
            text = (
                markers.symbol_table.vocabulary.pieces if self.constrained else markers.symbol_table.visible
            )[token]
            return _new(
                TokenState, (ANSWERING, step.length + 1, 0, (), token, _ANSWER, b"", text, (token,), False)
            )
        if stage is CLOSING:
            return self._close(step.length, step.held) if token == step.held[0] else None
        if stage is DONE:
            return None
        return self._lead_in(step, stage, token, step.held + markers.symbol_table.of_token(token))

    def flush(self, step: TokenState) -> TokenState:
        """`step` as the last of a reply that is cut: a partial marker was only text."""
        text = b"" if step.stage is CLOSING else self.markers.symbol_table.to_bytes(step.held)
        if step.stage is THINKING:
            return step._replace(reasoning=step.reasoning + text)
        return step._replace(answer=step.answer + text)

    def _stop(self, step: TokenState, token: int) -> TokenState | None:
        if step.stage is DONE:
            return None
        held, done = (
            self.markers.symbol_table.to_bytes(step.held),
            TokenState(DONE, step.length + 1, 0, (), token, Phase.DONE),
        )
        if step.stage is not THINKING:
            return done._replace(answer=held, feed=(*self.markers.symbol_table.to_tokens(step.held), token))
        return (self._close(step.length, self.markers.closing) if self.constrained else done)._replace(
            reasoning=held
        )

    def _think(self, step: TokenState, token: int) -> TokenState:
        text, marker, rest = self.markers.scanner.scan(step.held, token)
        if marker is None:
            after = TokenState(THINKING, step.length + 1, step.left - 1, rest, token, _REASONING, text)
            return after if after.left else self._cut(after)
        if marker != self.markers.end:
            return self._answer(step, token, marker + rest)._replace(reasoning=text)
        after = self._lead_in(TokenState(GAP, step.length, MAX_GAP), GAP, token, rest)
        return after._replace(phase=_REASONING, reasoning=text)

    def _open(self, step: TokenState) -> TokenState:
        left = min(self.budget, self.deadline - step.length - len(self.markers.closing))
        return step._replace(left=left) if left > 0 else self._cut(step)

    def _cut(self, step: TokenState) -> TokenState:
        """The budget is spent: force the end marker, or what is missing of it."""
        symbol_table, end, held = self.markers.symbol_table, self.markers.end, step.held
        if end[: len(held)] == held:
            return step._replace(stage=CLOSING, held=symbol_table.to_tokens(end[len(held) :]), cut=True)
        text = step.reasoning + symbol_table.to_bytes(held)
        return step._replace(stage=CLOSING, held=self.markers.closing, reasoning=text, cut=True)

    def _close(self, length: int, tokens: tuple[int, ...]) -> TokenState:
        return TokenState(
            CLOSING if tokens[1:] else GAP, length + 1, MAX_GAP, tokens[1:], tokens[0], _REASONING
        )

    def _lead_in(self, step: TokenState, stage: Stage, token: int, symbols: Symbols) -> TokenState:
        """Before the answer's first byte: a little whitespace, then perhaps an expected marker."""
        left = step.left
        if not step.held:
            spaces = next((n for n, s in enumerate(symbols) if s > 255 or s not in WHITESPACE), len(symbols))
            if spaces <= left:
                symbols, left = symbols[spaces:], left - spaces
        waiting = TokenState(
            stage, step.length + 1, left, symbols, token, Phase.UNDECIDED if stage is OPENING else _ANSWER
        )
        for marker in self.markers.expected(stage):
            if symbols[: len(marker)] == marker:
                rest = symbols[len(marker) :]
                if marker in self.markers.headers:
                    return self._answer(step, token, rest)
                text = self.markers.symbol_table.to_bytes(rest)
                return self._open(TokenState(THINKING, step.length + 1, 0, (), token, _REASONING, text))
            if marker[: len(symbols)] == symbols:
                return waiting
        return self._answer(step, token, symbols) if symbols else waiting

    def _answer(self, step: TokenState, token: int, symbols: Symbols) -> TokenState:
        symbol_table = self.markers.symbol_table
        text = symbol_table.to_bytes(symbols, control=self.constrained)
        return TokenState(
            ANSWERING, step.length + 1, 0, (), token, _ANSWER, b"", text, symbol_table.to_tokens(symbols)
        )
