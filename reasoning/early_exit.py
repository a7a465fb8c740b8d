"""Ends a thought once its answer is settled: when to try an answer, and whether to keep it.

A trial closes the thought at a paragraph's end and decodes the answer. If the model is sure of all of it, that is
the reply's answer. At the first real doubt the trial is dropped, and the thought goes on from where it was closed.
Only committed tokens count here, so drafts cannot move a trial.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from thinkgate.reasoning.tracker import DONE, THINKING, ReasoningEnd, TokenState

MIN_CONFIDENCE = 0.95
"""The probability of the whole answer, among those that the grammar allows, whatever its layout."""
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
        self._confidence, self._last_byte = 1.0, b""

    def is_due(self, length: int) -> bool:
        return self._next_start <= length < self._max_tokens - _MIN_TRIAL

    def observe(self, state: TokenState, candidates: Candidates) -> None:
        """This token has been committed."""
        if state.ending is ReasoningEnd.EARLY_EXIT:
            self.fork = state._replace(stage=THINKING, forced=(), ending=None)
            allowance = int(state.length * MAX_SHARE) - self.num_dropped_tokens
            self._max_length = min(state.length + allowance, self._max_tokens)
            self._confidence, self._last_byte = 1.0, b""
        elif self.fork is not None and not self.settled and not self.failed:
            written = self._last_byte + self._pieces[state.token]
            self._confidence *= sum(
                probability
                for token, probability in candidates
                if _says_the_same(written, self._last_byte + self._pieces[token])
            )
            self._last_byte = state.answer[-1:]
            if self._confidence < MIN_CONFIDENCE:
                self._fail(self.fork.length, state.length - self.fork.length, 1.5)
            elif state.stage is DONE:
                self.settled = True
            elif state.length >= self._max_length:
                self._fail(self.fork.length, state.length - self.fork.length, 2)

    def drop_trial(self) -> TokenState:
        """Returns the state to go on from."""
        assert self.fork is not None
        fork, self.fork, self.failed = self.fork, None, False
        return fork

    def _fail(self, start: int, cost: int, growth: float) -> None:
        """The next trial waits until the share would pay for one `growth` times as long."""
        self.failed = True
        self.num_dropped_tokens += cost
        affordable = (self.num_dropped_tokens + max(growth * cost, _MIN_TRIAL)) / MAX_SHARE
        self._next_start = max(start + MIN_SPACING, int(affordable))


def _says_the_same(first: bytes, second: bytes) -> bool:
    """They differ only in whitespace, or in how far they have got. No number begins another."""
    return all(
        a == b or (not a[-1:].isdigit() and not b[-1:].isdigit() and (a.startswith(b) or b.startswith(a)))
        for a, b in zip(_ATOM.findall(first), _ATOM.findall(second), strict=False)
    )
