"""Ends a thought once its answer is settled: when to try an answer, and whether to keep it.

A trial closes the thought at a paragraph's end and decodes the answer. If that equals the answers of the trials
before it, it is the reply's answer. Otherwise it is dropped, and the thought goes on from where it was closed.
Only committed tokens count here, so drafts cannot move a trial.
"""

from __future__ import annotations

from thinkgate.reasoning.tracker import DONE, THINKING, ReasoningEnd, TokenState

AGREEING_TRIALS = 3
MIN_SPACING = 48
"""Tokens of thought before the first trial, and between two."""
MAX_SHARE = 0.25
"""Tokens of dropped trials, for each token of thought."""
_SHORTEST_TRIAL = 12


class EarlyExit:
    def __init__(self, max_tokens: int) -> None:
        self.fork: TokenState | None = None
        """The thought's state where the open trial, or the one that was kept, began."""
        self.settled = self.failed = False
        """How that trial has ended."""
        self.num_dropped_tokens = 0
        self._max_tokens = max_tokens
        self._next_start = MIN_SPACING
        self._max_length = 0
        self._answer = self._last_answer = b""
        self._agreeing = 0

    def is_due(self, length: int) -> bool:
        return self._next_start <= length < self._max_tokens - _SHORTEST_TRIAL

    def observe(self, states: list[TokenState]) -> None:
        """These have been committed."""
        for state in states:
            if state.ending is ReasoningEnd.EARLY_EXIT:
                self.fork, self._answer = state._replace(stage=THINKING, forced=(), ending=None), b""
                allowance = int(state.length * MAX_SHARE) - self.num_dropped_tokens
                self._max_length = min(state.length + allowance, self._max_tokens)
            elif self.fork is not None and not self.settled and not self.failed:
                self._answer += state.answer
                if state.stage is DONE or state.length >= self._max_length:
                    self._judge(state, self.fork.length)

    def drop_trial(self) -> TokenState:
        """Returns the state to go on from."""
        assert self.fork is not None
        fork, self.fork, self.failed = self.fork, None, False
        return fork

    def _judge(self, last: TokenState, start: int) -> None:
        cost, complete = last.length - start, last.stage is DONE
        answer = b"".join(self._answer.split())  # The layout is no part of an answer.
        agrees = self._agreeing if answer == self._last_answer else 0
        self._agreeing, self._last_answer = agrees + 1 if complete else 0, answer
        self.settled = self._agreeing >= AGREEING_TRIALS
        if not self.settled:
            self.failed = True
            self.num_dropped_tokens += cost
            # Wait until the share would pay for a whole trial.
            expected = max(cost + cost // 4 if complete else 2 * cost, _SHORTEST_TRIAL)
            self._next_start = max(start + MIN_SPACING, int((self.num_dropped_tokens + expected) / MAX_SHARE))
