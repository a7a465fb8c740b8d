"""The one state machine that decides where reasoning ends.

    OPENING --start marker--> THINKING --end marker--> GAP --> ANSWERING --stop token--> DONE
       |                       |    '--the server--> CLOSING --^      ^
       |                       '--------------call opener-------------|
       '--------------------------------anything else-----------------'

The server closes a thought at its budget, at an end of turn, and in a loop. A `TokenState` is
immutable, so taking a token back is going on from the state before it.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum, auto
from functools import cache, lru_cache
from typing import NamedTuple

from thinkgate.reasoning.closing import Closing, ForcedTokens, ends_sentence, silent
from thinkgate.reasoning.formats import Phase, ReasoningFormat
from thinkgate.reasoning.loops import CHECK_EVERY, THOUGHT_LOOP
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


class ReasoningEnd(StrEnum):
    MARKER = auto()
    TOOL_CALL = auto()
    BUDGET = auto()
    RESERVE = auto()
    END_OF_TURN = auto()
    LOOP = auto()
    EARLY_EXIT = auto()

    @property
    def is_cut(self) -> bool:
        """The server ended the thought: the model wrote neither its end marker nor a call."""
        return self not in (ReasoningEnd.MARKER, ReasoningEnd.TOOL_CALL)


class TokenState(NamedTuple):
    """The state after a token, and what that token did."""

    stage: Stage
    length: int
    """Tokens in the reply so far."""
    left: int = 0
    """THINKING: tokens of budget. OPENING and GAP: bytes of whitespace."""
    held: Symbols = ()
    """A partial marker."""
    token: int = -1
    """The token as committed: an end of turn that closes reasoning becomes the first token of the closing."""
    phase: Phase = Phase.UNDECIDED
    reasoning: bytes = b""
    answer: bytes = b""
    feed: tuple[int, ...] = ()
    """The answer's new tokens, for the grammar."""
    forced: ForcedTokens = ()
    """CLOSING: what is still to be written."""
    ending: ReasoningEnd | None = None
    """Set on the token that decides how the thought ends."""


# A named tuple's own constructor is Python code, and half the cost of the two paths that most tokens take.
_new = tuple.__new__


class Markers:
    """One format's markers in one vocabulary. Shared by every sequence."""

    def __init__(
        self, symbol_table: SymbolTable, reasoning_format: ReasoningFormat | None, call_opener: str = ""
    ) -> None:
        self.symbol_table = symbol_table
        self.start = symbol_table.of_text(reasoning_format.start) if reasoning_format else ()
        self.end = symbol_table.of_text(reasoning_format.end) if reasoning_format else ()
        self.headers = (
            tuple(map(symbol_table.of_text, reasoning_format.answer_headers)) if reasoning_format else ()
        )
        self.end_tokens = symbol_table.to_tokens(self.end)
        opener = (
            symbol_table.of_text(call_opener)
            if reasoning_format and reasoning_format.call_opener_ends_reasoning
            else ()
        )
        self.scanner = Scanner(symbol_table, tuple(marker for marker in (self.end, opener) if marker))
        self.continuing = cache(self._continuing)
        self.notable = lru_cache(64)(self.scanner.starters.union)
        """Given a reply's stop tokens: those, and the tokens that may begin a marker."""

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
class ThoughtLimit:
    budget: int = UNLIMITED
    """The most tokens between the markers."""
    deadline: int = UNLIMITED
    """The reply's length by which reasoning must be closed."""
    reason: ReasoningEnd = ReasoningEnd.BUDGET
    """Which of those comes first."""
    grace: int = 0
    """With this many tokens left, the thought is closed at the next end of a sentence."""


@dataclass(frozen=True, slots=True)
class Tracker:
    """The rules for one reply."""

    markers: Markers
    constrained: bool
    closing: Closing
    """For a thought that is cut short."""
    quiet_closing: Closing
    """The same with no message, for a thought in which the model ends its turn."""
    limit: ThoughtLimit
    stops: frozenset[int]
    """The tokens that can end the reply."""
    turn_ends: frozenset[int]
    """Of those, the ends of turn that close a thought instead."""
    turn_starts: frozenset[int]
    """Of those, the openers of another turn. They close a thought too."""
    closes_loops: bool
    _tokens: list[int] = field(default_factory=list)
    """The reply up to the thought's latest token. A token that was taken back is overwritten by the next."""

    def begin(self, phase: Phase, continues_text: bool = False) -> TokenState:
        if phase is Phase.REASONING and self.markers.end:
            return self._open(TokenState(THINKING, 0))
        if phase is Phase.UNDECIDED:
            return TokenState(OPENING, 0, MAX_GAP)
        return TokenState(ANSWERING, 0) if continues_text else TokenState(GAP, 0, MAX_GAP)

    def advance(self, state: TokenState, token: int) -> TokenState | None:
        """The state after `token`, or None where it cannot come."""
        stage, length, table = state.stage, state.length + 1, self.markers.symbol_table
        if stage is THINKING:
            self._tokens[length - 1 :] = (token,)
            if token in self.stops:
                return self._stop_thinking(state, token)
            left = state.left - 1
            if (
                left <= self.limit.grace
                or not length % CHECK_EVERY
                or state.held
                or token in self.markers.scanner.starters
            ):
                return self._think(state, token)
            text = table.visible[token]
            return _new(TokenState, (THINKING, length, left, (), token, _REASONING, text, b"", (), (), None))
        if stage is CLOSING:
            return self._force(state.length, state.forced) if token == state.forced[0][0] else None
        if stage is DONE:
            return None
        if token in self.stops and not (self.constrained and token in self.turn_starts):
            feed = (*table.to_tokens(state.held), token)
            return TokenState(DONE, length, 0, (), token, Phase.DONE, b"", table.to_bytes(state.held), feed)
        if stage is ANSWERING:
            text = (table.vocabulary.pieces if self.constrained else table.visible)[token]
            return _new(TokenState, (ANSWERING, length, 0, (), token, _ANSWER, b"", text, (token,), (), None))
        if stage is OPENING:
            self._tokens[length - 1 :] = (token,)
        return self._lead_in(state, stage, token, state.held + table.of_token(token))

    def plain_tokens(self, state: TokenState) -> int:
        """How many tokens can follow `state` before a limit or a check is due, if none of them is notable."""
        before_check = CHECK_EVERY - 1 - state.length % CHECK_EVERY if self.closes_loops else UNLIMITED
        if state.stage is THINKING and not state.held:
            return max(min(before_check, state.left - self.limit.grace - 1), 0)
        return before_check if state.stage is ANSWERING and not self.constrained else 0

    def skip(self, state: TokenState, tokens: list[int]) -> TokenState:
        """The state after `tokens`, which are among the `plain_tokens`."""
        self._tokens[state.length :] = tokens
        length, token = state.length + len(tokens), tokens[-1]
        text = self.markers.symbol_table.visible[token]
        if state.stage is THINKING:
            return TokenState(THINKING, length, state.left - len(tokens), (), token, _REASONING, text)
        return TokenState(ANSWERING, length, 0, (), token, _ANSWER, b"", text, (token,))

    def flush(self, state: TokenState) -> TokenState:
        """`state` as the last of a reply that is cut: a partial marker was only text."""
        text = self.markers.symbol_table.to_bytes(state.held)
        if state.stage is THINKING:
            return state._replace(reasoning=state.reasoning + text)
        return state._replace(answer=state.answer + text)

    def _think(self, state: TokenState, token: int) -> TokenState:
        text, marker, rest = self.markers.scanner.scan(state.held, token)
        if marker is None:
            return self._maybe_close(
                TokenState(THINKING, state.length + 1, state.left - 1, rest, token, _REASONING, text)
            )
        if marker != self.markers.end:
            after = self._answer(state, token, marker + rest)
            return after._replace(reasoning=text, ending=ReasoningEnd.TOOL_CALL)
        after = self._lead_in(TokenState(GAP, state.length, MAX_GAP), GAP, token, rest)
        return after._replace(phase=_REASONING, reasoning=text, ending=ReasoningEnd.MARKER)

    def _maybe_close(self, state: TokenState) -> TokenState:
        """Every reason that the server has to end a thought after this token."""
        if not state.left or (state.left <= self.limit.grace and ends_sentence(self._tail())):
            return self._close(state, self.closing, self.limit.reason)
        is_check_due = self.closes_loops and not state.length % CHECK_EVERY
        if is_check_due and THOUGHT_LOOP.matches(self._tokens, self.markers.symbol_table.visible):
            return self._close(state, self.closing, ReasoningEnd.LOOP)
        return state

    def _stop_thinking(self, state: TokenState, token: int) -> TokenState:
        length, text = state.length + 1, self.markers.symbol_table.to_bytes(state.held)
        if token in self.turn_ends:
            # Always the same first token, because the sampler makes this swap on the device.
            after = self._force(state.length, self.quiet_closing.mid_line)
            return after._replace(reasoning=text + after.reasoning, ending=ReasoningEnd.END_OF_TURN)
        if token in self.turn_starts:
            after = TokenState(THINKING, length, 0, (), token, _REASONING, text)
            return self._close(after, self.quiet_closing, ReasoningEnd.END_OF_TURN)
        return TokenState(DONE, length, 0, (), token, Phase.DONE, text)

    def _open(self, state: TokenState) -> TokenState:
        room = min(self.limit.budget, self.limit.deadline - state.length - len(self.markers.end_tokens))
        if room > self.closing.cost:
            return state._replace(left=room - self.closing.cost)
        return self._close(state, self.closing, self.limit.reason)

    def _close(self, state: TokenState, closing: Closing, ending: ReasoningEnd) -> TokenState:
        table, end, held = self.markers.symbol_table, self.markers.end, state.held
        if held and end[: len(held)] == held:  # The model has begun the marker by itself.
            return state._replace(
                stage=CLOSING, held=(), forced=silent(table, end[len(held) :]), ending=ending
            )
        text, forced = state.reasoning + table.to_bytes(held), closing.after(self._tail())
        return state._replace(stage=CLOSING, held=(), reasoning=text, forced=forced, ending=ending)

    def _force(self, length: int, forced: ForcedTokens) -> TokenState:
        (token, text), rest = forced[0], forced[1:]
        return TokenState(
            CLOSING if rest else GAP, length + 1, MAX_GAP, (), token, _REASONING, text, forced=rest
        )

    def _tail(self) -> bytes:
        visible = self.markers.symbol_table.visible
        return b"".join([visible[token] for token in self._tokens[-4:]])

    def _lead_in(self, state: TokenState, stage: Stage, token: int, symbols: Symbols) -> TokenState:
        """Before the answer's first byte: a little whitespace, then perhaps an expected marker."""
        left = state.left
        if not state.held:
            spaces = next((n for n, s in enumerate(symbols) if s > 255 or s not in WHITESPACE), len(symbols))
            if spaces <= left:
                symbols, left = symbols[spaces:], left - spaces
        waiting = TokenState(
            stage, state.length + 1, left, symbols, token, Phase.UNDECIDED if stage is OPENING else _ANSWER
        )
        for marker in self.markers.expected(stage):
            if symbols[: len(marker)] == marker:
                rest = symbols[len(marker) :]
                if marker in self.markers.headers:
                    return self._answer(state, token, rest)
                text = self.markers.symbol_table.to_bytes(rest)
                return self._open(TokenState(THINKING, state.length + 1, 0, (), token, _REASONING, text))
            if marker[: len(symbols)] == symbols:
                return waiting
        return self._answer(state, token, symbols) if symbols else waiting

    def _answer(self, state: TokenState, token: int, symbols: Symbols) -> TokenState:
        symbol_table = self.markers.symbol_table
        text = symbol_table.to_bytes(symbols, control=self.constrained)
        return TokenState(
            ANSWERING, state.length + 1, 0, (), token, _ANSWER, b"", text, symbol_table.to_tokens(symbols)
        )
