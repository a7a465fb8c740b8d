"""Ends a thought once its answer is settled: when to try an answer, and whether to keep it.

A trial closes the thought at a paragraph's end and decodes the answer. If little doubt is left, that is the reply's
answer. Otherwise the trial is dropped, as early as possible, and the thought goes on from where it was closed.
Only committed tokens count here, so drafts cannot move a trial.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from thinkgate.reasoning.tracker import DONE, THINKING, ReasoningEnd, TokenState

MIN_CONFIDENCE = 0.7
"""The probability of the whole answer among those that the grammar allows, whatever its layout."""
MAX_DOUBT = 0.03
"""One minus that, multiplied over the trials in a row that gave this answer."""
MIN_SPACING = 48
"""Tokens of thought before the first trial, and between two."""
MAX_SHARE = 0.25
"""Tokens of dropped trials, for each token of thought."""
_MIN_TRIAL = 16  # Tokens.
_ATOM = re.compile(rb"\w+|\S")

Candidates = Iterable[tuple[int, float]]
"""The likeliest tokens at one position, with their probabilities under the mask."""


class EarlyExit:
    def __init__(self, pieces: tuple[bytes, ...], max_tokens: int) -> None:
        self.fork: TokenState | None = None
        """The thought's state where the open trial, or the one that was kept, began."""
        self.settled = self.failed = False
        """How that trial has ended."""
        self.num_dropped_tokens = 0
        self._pieces, self._max_tokens = pieces, max_tokens
        self._next_start = max(MIN_SPACING, int(_MIN_TRIAL / MAX_SHARE))
        self._max_length = 0
        self._confidence, self._answer = 1.0, b""
        self._doubt, self._last_answer = 1.0, b""

    def is_due(self, length: int) -> bool:
        return self._next_start <= length < self._max_tokens - _MIN_TRIAL

    def observe(self, state: TokenState, candidates: Candidates) -> None:
        """This token has been committed."""
        if state.ending is ReasoningEnd.EARLY_EXIT:
            self.fork = state._replace(stage=THINKING, forced=(), ending=None)
            allowance = int(state.length * MAX_SHARE) - self.num_dropped_tokens
            self._max_length = min(state.length + allowance, self._max_tokens)
            self._confidence, self._answer = 1.0, b""
        elif self.fork is not None and not self.settled and not self.failed:
            before = self._answer[-1:]
            self._answer += state.answer
            self._confidence *= sum(
                probability
                for token, probability in candidates
                if _says_the_same(before + self._pieces[state.token], before + self._pieces[token])
            )
            start, cost = self.fork.length, state.length - self.fork.length
            if self._confidence >= MIN_CONFIDENCE and state.stage is DONE:
                self._judge(start, cost)
            elif self._confidence < MIN_CONFIDENCE or state.length >= self._max_length:
                self._doubt = 1.0
                self._fail(start, cost, 2 * cost)

    def drop_trial(self) -> TokenState:
        """Returns the state to go on from."""
        assert self.fork is not None
        fork, self.fork, self.failed = self.fork, None, False
        return fork

    def _judge(self, start: int, cost: int) -> None:
        answer = b"".join(self._answer.split())
        self._doubt = (1 - self._confidence) * (self._doubt if answer == self._last_answer else 1)
        self._last_answer = answer
        self.settled = self._doubt <= MAX_DOUBT
        if not self.settled:
            self._fail(start, cost, cost + cost // 4)

    def _fail(self, start: int, cost: int, next_cost: int) -> None:
        """The next trial waits until the share would pay for it."""
        self.failed = True
        self.num_dropped_tokens += cost
        affordable = (self.num_dropped_tokens + max(next_cost, _MIN_TRIAL)) / MAX_SHARE
        self._next_start = max(start + MIN_SPACING, int(affordable))


def _says_the_same(first: bytes, second: bytes) -> bool:
    """They differ only in whitespace, or in how far they have got. No number begins another."""
    return all(
        a == b or (not a[-1:].isdigit() and not b[-1:].isdigit() and (a.startswith(b) or b.startswith(a)))
        for a, b in zip(_ATOM.findall(first), _ATOM.findall(second), strict=False)
    )
