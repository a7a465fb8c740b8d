"""The one state machine that decides where reasoning ends.

    OPENING --start marker--> THINKING --end marker--> GAP --> ANSWERING --stop token--> DONE
       |                       |    '--the server--> CLOSING --^      ^
       |                       '--------------call opener-------------|
       '--------------------------------anything else-----------------'

The server closes a thought at its budget, at an end of turn, in a loop, and to try an answer. Whatever the server
writes is CLOSING. That includes the opening of a thought and the start of a second thought, which lead on to THINKING.
A `TokenState` is immutable, so taking a token back is going on from the state before it.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum, auto
from functools import cache, lru_cache
from typing import NamedTuple

from thinkgate.reasoning.closing import Closing, ForcedTokens, ends_sentence, silent, written
from thinkgate.reasoning.formats import Phase, ReasoningFormat
from thinkgate.reasoning.loops import CHECK_EVERY, LoopRule
from thinkgate.reasoning.markers import Scanner, Symbols, SymbolTable

MAX_GAP = 8
"""Bytes of whitespace that may stand before the answer. They are not returned."""
WHITESPACE = b" \t\r\n"
UNLIMITED = sys.maxsize
_PARAGRAPH = b"\n\n"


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
    """Set on the token that decides how the thought ends. DONE: the answer was ended because it loops."""
    resumes: int = 0
    """CLOSING: the budget of the thought that follows the forced tokens, if one does."""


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
        self.notable = lru_cache(64)(self._notable)

    def _notable(self, stops: frozenset[int], has_trials: bool) -> frozenset[int]:
        """A reply's stop tokens, those that may begin a marker and, for trials, those that may end a paragraph."""
        pieces = enumerate(self.symbol_table.visible if has_trials else ())
        breaks = (token for token, piece in pieces if piece == b"\n" or piece.endswith(_PARAGRAPH))
        return self.scanner.starters.union(stops, breaks)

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
    notable: frozenset[int]
    """The tokens that may be more than plain text."""
    thought_loop: LoopRule | None
    answer_loop: LoopRule | None
    opening: ForcedTokens
    """The start marker, with the whitespace that the chat template puts after it."""
    trials: range = range(0)
    """The reply's lengths at which the end of a paragraph starts a trial answer."""
    _tokens: list[int] = field(default_factory=list)
    """The reply up to its latest token. A token that was taken back is overwritten by the next."""

    def begin(self, phase: Phase, continues_text: bool = False, must_think: bool = False) -> TokenState:
        if phase is Phase.UNDECIDED and must_think and self.opening:
            padding = sum(bool(text) for _, text in self.opening)
            if (budget := self._room(len(self.opening) - padding) - padding) > 0:
                return TokenState(CLOSING, 0, forced=self.opening, resumes=budget)
        if phase is Phase.REASONING and self.markers.end:
            return self._open(TokenState(THINKING, 0))
        if phase is Phase.UNDECIDED:
            return TokenState(OPENING, 0, MAX_GAP)
        return TokenState(ANSWERING, 0) if continues_text else TokenState(GAP, 0, MAX_GAP)

    def advance(self, state: TokenState, token: int) -> TokenState | None:
        """The state after `token`, or None where it cannot come."""
        stage, length, table = state.stage, state.length + 1, self.markers.symbol_table
        self._tokens[length - 1 :] = (token,)
        if stage is THINKING:
            if token in self.stops:
                return self._stop_thinking(state, token)
            left = state.left - 1
            if left <= self.limit.grace or not length % CHECK_EVERY or state.held or token in self.notable:
                return self._think(state, token)
            text = table.visible[token]
            return _new(
                TokenState, (THINKING, length, left, (), token, _REASONING, text, b"", (), (), None, 0)
            )
        if stage is CLOSING:
            return (
                self._force(state.length, state.forced, state.resumes)
                if token == state.forced[0][0]
                else None
            )
        if stage is DONE:
            return None
        if token in self.stops and not (self.constrained and token in self.turn_starts):
            feed = (*table.to_tokens(state.held), token)
            return TokenState(DONE, length, 0, (), token, Phase.DONE, b"", table.to_bytes(state.held), feed)
        if stage is ANSWERING:
            text = (table.vocabulary.pieces if self.constrained else table.visible)[token]
            if not length % CHECK_EVERY and self._loops(self.answer_loop):
                return TokenState(
                    DONE, length, 0, (), token, _ANSWER, b"", text, (token,), (), ReasoningEnd.LOOP
                )
            return _new(
                TokenState, (ANSWERING, length, 0, (), token, _ANSWER, b"", text, (token,), (), None, 0)
            )
        return self._lead_in(state, stage, token, state.held + table.of_token(token))

    def plain_tokens(self, state: TokenState) -> int:
        """How many tokens can follow `state` before a limit or a check is due, if none of them is notable."""
        before_check = CHECK_EVERY - 1 - state.length % CHECK_EVERY if self.thought_loop else UNLIMITED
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

    def interject(self, state: TokenState, text: str, budget: int) -> TokenState:
        """Goes on from `state` with `text` as a paragraph of thought, and then `budget` tokens of the model's own."""
        table = self.markers.symbol_table
        if state.stage is OPENING:
            opening, gap = self.opening, ""
        else:
            tail = self._tail(state.length)[-2:] or _PARAGRAPH
            opening, gap = (), "\n" * (2 - len(tail) + len(tail.rstrip(b"\n")))
        for marker in (self.markers.start, *self.markers.scanner.markers):
            spelled = table.to_bytes(marker, control=True).decode(errors="replace").rstrip()
            text = text.replace(spelled, f"{spelled[:1]} {spelled[1:]}")
        forced = (*opening, *written(table, gap + text))
        return TokenState(CLOSING, state.length, forced=forced, resumes=budget)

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
        if not state.left or (state.left <= self.limit.grace and ends_sentence(self._tail(state.length))):
            return self._close(state, self.closing, self.limit.reason)
        if not state.length % CHECK_EVERY and self._loops(self.thought_loop):
            return self._close(state, self.closing, ReasoningEnd.LOOP)
        may_try = state.length in self.trials and state.token in self.notable and not state.held
        if may_try and self._tail(state.length).endswith(_PARAGRAPH):
            return self._close(state, self.quiet_closing, ReasoningEnd.EARLY_EXIT)
        return state

    def _loops(self, rule: LoopRule | None) -> bool:
        return rule is not None and rule.matches(self._tokens, self.markers.symbol_table.visible)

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
        if (room := self._room(state.length)) > 0:
            return state._replace(left=room)
        return self._close(state, self.closing, self.limit.reason)

    def _room(self, length: int) -> int:
        """The tokens that the model may write in a thought that opens at `length`."""
        before_deadline = self.limit.deadline - length - len(self.markers.end_tokens)
        return min(self.limit.budget, before_deadline) - self.closing.cost

    def _close(self, state: TokenState, closing: Closing, ending: ReasoningEnd) -> TokenState:
        table, end, held = self.markers.symbol_table, self.markers.end, state.held
        if held and end[: len(held)] == held:  # The model has begun the marker by itself.
            return state._replace(
                stage=CLOSING, held=(), forced=silent(table, end[len(held) :]), ending=ending
            )
        text, forced = state.reasoning + table.to_bytes(held), closing.after(self._tail(state.length))
        return state._replace(stage=CLOSING, held=(), reasoning=text, forced=forced, ending=ending)

    def _force(self, length: int, forced: ForcedTokens, resumes: int = 0) -> TokenState:
        (token, text), rest = forced[0], forced[1:]
        if resumes and not rest:
            return TokenState(THINKING, length + 1, resumes, (), token, _REASONING, text)
        stage = CLOSING if rest else GAP
        return TokenState(
            stage, length + 1, MAX_GAP, (), token, _REASONING, text, forced=rest, resumes=resumes
        )

    def _tail(self, length: int) -> bytes:
        visible = self.markers.symbol_table.visible
        return b"".join([visible[token] for token in self._tokens[max(length - 4, 0) : length]])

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
