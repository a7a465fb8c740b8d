"""What becomes of a reply's committed tokens: which are sent, which are held back, and which are dropped.

A trial, a redraw and a second thought all leave the end of the thought and may come back to it. So nothing past that
point is sent while one of them is possible. Tokens are read one at a time, and those after a decision are ignored,
so drafts change neither the reply nor its counts. Lengths count from the reply's first token.
"""

from __future__ import annotations

import math
import re
from enum import Enum, auto
from typing import NamedTuple

from thinkgate.engine.protocol import EngineCoreRequest, Logprobs, Token
from thinkgate.grammar.call_series import CallEnd, CallSeries
from thinkgate.grammar.constraints import ToolUse
from thinkgate.grammar.gate import Gate
from thinkgate.grammar.overruling import MIN_ALLOWED_LOGPROB, Objection, Wish
from thinkgate.reasoning.early_exit import EarlyExit
from thinkgate.reasoning.formats import Phase
from thinkgate.reasoning.second_thought import SECOND_THOUGHT
from thinkgate.reasoning.tracker import ANSWERING, DONE, GAP, THINKING, UNLIMITED, ReasoningEnd, TokenState

_LAYOUT = re.compile(rb'[][{}:,"`\s]*')
_BEFORE_FIRST_KEY = re.compile(rb'\s*\{\s*"?')


class Turn(Enum):
    """What a token can decide."""

    STOP = auto()
    LENGTH = auto()
    DROP_TRIAL = auto()


class MaskEffects(NamedTuple):
    """How far the masks overruled the model at each token of a commit. The lists may be longer than the commit."""

    allowed_logprobs: list[float]
    unmasked_tokens: list[int]


class _FirstThought(NamedTuple):
    """How the thought ended before a second one was added to it."""

    closing: list[Token]
    """Its tokens that were still held back."""
    length: int
    ending: ReasoningEnd | None


class Reply:
    def __init__(self, request: EngineCoreRequest, gate: Gate) -> None:
        self.held: list[Token] = []
        self.length = 0
        """The tokens that are sent or held."""
        self.max_length = request.max_tokens
        """The same at most. A second thought comes on top of the request's limit."""
        self.is_checked_afterwards = True
        """The grammar's masks are looser than the constraint, or it has not compiled yet."""
        self.early_exit = EarlyExit(request.max_tokens) if request.early_exit else None
        self.num_discarded_tokens = 0
        self.objections: list[Objection] = []
        self.second_reasoning = ""
        """The text of the second thoughts, once the reply has finished."""
        self._request, self._gate = request, gate
        self._was_tried = False
        """The answer began as a trial."""
        self._first: _FirstThought | None = None
        self._fallback: list[Token] = []
        self._thought_over: list[bool] = []
        """For each second thought, whether the answer before it was valid. There is at most one of each kind."""
        self._begin_answer()

    @property
    def num_second_thoughts(self) -> int:
        return len(self._thought_over)

    @property
    def in_trial(self) -> bool:
        return self.early_exit is not None and self.early_exit.is_open

    @property
    def ending(self) -> ReasoningEnd | None:
        """Why the thought that the client sees has ended."""
        if self._first:
            return self._first.ending
        return None if self.in_trial else self._gate.ending

    @property
    def holds_answer(self) -> bool:
        """Nothing of the answer is sent before it is final."""
        request = self._request
        if request.constraint is None:
            return False
        if not request.streamed or self.is_checked_afterwards or self._was_tried or self._first:
            return True
        # A client that is shown only whole calls loses little by waiting for the last.
        only_calls = self._calls is not None and not self._calls.has_content
        return request.second_thoughts and only_calls and not request.streams_calls

    @property
    def has_calls(self) -> bool:
        return self._calls is not None and self._calls.count > 0

    @property
    def has_fallback(self) -> bool:
        """An earlier answer was valid, though the mask overruled some of it."""
        return bool(self._fallback)

    def take(
        self, states: list[TokenState], tokens: list[Token], logprobs: list[Logprobs], effects: MaskEffects
    ) -> Turn | None:
        """Reads tokens up to the first that decides something. Only a trial needs their `logprobs`."""
        last = states[-1]
        if last.length < self._limit and self._is_uneventful(last, effects.allowed_logprobs[: len(states)]):
            self.held += tokens
            self.length = last.length
            if self.answer:
                self.answer += b"".join([state.answer for state in states])
            return None
        for index, (state, token, allowed, best) in enumerate(zip(states, tokens, *effects, strict=False)):
            self.held.append(token)
            self.length, wanted = state.length, self._gate.visible[best]
            if state.ending is ReasoningEnd.EARLY_EXIT and self.early_exit:
                self.early_exit.begin(state.length)
                self._was_tried = True
            turn = self._take_answer(state, wanted if allowed < MIN_ALLOWED_LOGPROB else None)
            if turn is None and state.length >= self._limit:
                turn = self._cut(state)
            if self.in_trial:
                logprob = logprobs[index].chosen - allowed if logprobs else -math.inf
                if not self._keeps_trial(state, wanted, logprob, turn):
                    return Turn.DROP_TRIAL
            if turn:
                return turn
        return None

    def release(self) -> list[Token]:
        """The held tokens that nothing can take back any more."""
        fork, safe = self._gate.fork, self.length
        if self._first:
            return []
        if self.holds_answer:
            returns = fork is not None and (self._request.second_thoughts or self._was_tried)
            safe = min(safe, fork.length if fork and returns else self._answer_start)
        elif self._calls and (end := self._calls.may_end_at):
            safe = end.length - 1
        released = self.held[: max(len(self.held) - (self.length - safe), 0)]
        del self.held[: len(released)]
        return released

    def finish(self, falls_back: bool) -> list[Token]:
        """The rest of the reply. `falls_back` gives up the last answer for the valid one before it.

        Second thoughts are set apart, so that the reasoning is the same with and without a constraint, and the
        reply's tokens keep to its budget and limit.
        """
        rest = self.held
        if self._first:
            answer = self._fallback if falls_back else self._since(self._answer_start)
            rest = [*self._first.closing, *answer]
            self.num_discarded_tokens += len(self.held) - len(rest)
            text = b"".join(token.reasoning for token in self.held)
            self.second_reasoning = text.decode(errors="replace").strip()
        self.held = []
        return rest

    def drop_trial(self) -> None:
        assert self.early_exit is not None
        self._gate.resume_thought(self.early_exit.trials)
        self._was_tried = False
        self._follow_gate()

    def redraw(self) -> None:
        self._gate.restart_answer()
        self.num_discarded_tokens += self._follow_gate()

    def think_again(self, text: str, room: int, is_valid: bool) -> bool:
        """Goes back to the thought and adds `text`, if that and another answer fit a reply of `room` tokens."""
        if not (self._request.second_thoughts and self.holds_answer) or is_valid in self._thought_over:
            return False
        start = min(self._answer_start, self.length)
        answer = self._since(start)
        first = self._first or _FirstThought(self.held[: len(self.held) - len(answer)], start, self.ending)
        if not (latest := self._gate.think_again(text, SECOND_THOUGHT, room - len(answer))):
            return False
        self._first, self._fallback = first, answer if is_valid else []
        self.max_length = min(self._request.max_tokens + latest - first.length, room)
        self._thought_over.append(is_valid)
        self.num_discarded_tokens += self._follow_gate()
        return True

    @property
    def _limit(self) -> int:
        """An answer after a second thought has as much room as the first had."""
        if self._first is None:
            return self.max_length
        return min(self.max_length, self._request.max_tokens + self._answer_start - self._first.length)

    def _is_uneventful(self, last: TokenState, allowed_logprobs: list[float]) -> bool:
        """Whether tokens that end in `last` need only be kept. Most are such."""
        if last.stage is not ANSWERING:
            return last.stage is THINKING
        is_watched = self._calls is not None or self.in_trial or min(allowed_logprobs) < MIN_ALLOWED_LOGPROB
        return bool(self.answer) and not is_watched

    def _begin_answer(self) -> None:
        use = self._request.constraint
        self.answer = bytearray()
        self.wishes: list[Wish] = []
        self._answer_start = UNLIMITED
        """The reply's length before the answer's first token, once that has come."""
        self._calls: CallSeries | None = None
        if isinstance(use, ToolUse) and use.choice != "none":
            self._calls = CallSeries(use, self._request.max_tool_calls)

    def _follow_gate(self) -> int:
        """Goes back to where the gate now is. Returns how many tokens that drops."""
        state = self._gate.last
        dropped = self._drop_after(state.length)
        self._begin_answer()
        if state.answer:  # The token that ended the thought also began the answer.
            self._take_answer(state, None)
        return dropped

    def _take_answer(self, state: TokenState, wanted: bytes | None) -> Turn | None:
        """`wanted` is the model's best token, if the mask overruled it."""
        if state.stage < GAP:
            return None
        if state.answer or state.phase is not Phase.REASONING:
            self._answer_start = min(self._answer_start, state.length - 1)
        start = len(self.answer)
        self.answer += state.answer
        if wanted is not None and state.stage >= ANSWERING and not _LAYOUT.fullmatch(wanted + state.answer):
            self.wishes.append(Wish(start, len(self.answer), wanted))
        if self._calls and (end := self._calls.take(self.answer, start, state.length)):
            self._end_calls(end, self._calls.closing)
            return Turn.STOP
        if state.stage is DONE:
            return Turn.LENGTH if state.ending is ReasoningEnd.LOOP else Turn.STOP
        return None

    def _end_calls(self, end: CallEnd, closing: bytes) -> None:
        """Makes a call the turn's last. The token that completes it may hold the start of the next."""
        offset = len(self.answer) - sum(len(token.answer) for token in self._since(end.length - 1))
        self.num_discarded_tokens += self._drop_after(end.length)
        self.answer[end.offset :] = closing
        self.held[-1] = self.held[-1]._replace(answer=bytes(self.answer[offset:]))
        self.wishes = [wish for wish in self.wishes if wish.start < end.offset]

    def _cut(self, state: TokenState) -> Turn:
        flushed = self._gate.flush(state)
        self.answer += flushed.answer[len(state.answer) :]
        self.held[-1] = self.held[-1]._replace(reasoning=flushed.reasoning, answer=flushed.answer)
        return Turn.LENGTH

    def _keeps_trial(self, state: TokenState, wanted: bytes, logprob: float, turn: Turn | None) -> bool:
        """`logprob` is the token's among those that the mask allowed."""
        assert self.early_exit is not None
        # The choice between two layouts is no doubt about the answer. That holds for the opening of an object even
        # where the model wanted prose, as it does when it has not seen the schema.
        is_layout = (
            state.stage < ANSWERING
            or state.answer.isspace()
            or _LAYOUT.fullmatch(state.answer + wanted)
            or _BEFORE_FIRST_KEY.fullmatch(self.answer)
        )
        probability = 1.0 if is_layout else min(math.exp(logprob), 1.0)
        if turn is Turn.STOP:
            return self.early_exit.settles(self.length, probability, bytes(self.answer))
        return self.early_exit.goes_on(self.length, probability, is_cut=turn is Turn.LENGTH)

    def _since(self, length: int) -> list[Token]:
        return self.held[len(self.held) - (self.length - min(length, self.length)) :]

    def _drop_after(self, length: int) -> int:
        count, self.length = self.length - length, length
        del self.held[len(self.held) - count :]
        return count
