"""Ends a thought once its answer is settled: when to try an answer, and whether to keep it.

A trial closes the thought at a paragraph's end and decodes the answer. If little doubt is left, that is the reply's
answer. Otherwise the trial is dropped, as early as possible, and the thought goes on from where it was closed.
Only committed tokens count here, so drafts cannot move a trial.
"""

from __future__ import annotations

MIN_CONFIDENCE = 0.7
"""A trial is dropped once its probability among the answers that the grammar allows falls under this."""
MAX_DOUBT = 0.1
"""The doubt is one minus that probability, multiplied over the trials in a row that gave the same answer."""
MIN_SPACING = 48
"""The fewest tokens of thought between two trials."""
MAX_SHARE = 0.25
"""The most tokens of dropped trials for each token of thought."""
_MIN_TRIAL = 16  # Tokens.


def first_trials(max_tokens: int) -> range:
    """The lengths of a reply at which its first trial may start."""
    return range(int(_MIN_TRIAL / MAX_SHARE), max_tokens - _MIN_TRIAL)


class EarlyExit:
    def __init__(self, max_tokens: int) -> None:
        self.trials = first_trials(max_tokens)
        """The lengths of the reply at which the next trial may start."""
        self.is_open = False
        """A trial is under way, and may yet be dropped."""
        self.num_dropped_tokens = 0
        self._start = 0
        self._confidence = self._doubt = 1.0
        self._last_answer = b""

    def begin(self, length: int) -> None:
        self.is_open, self._start, self._confidence = True, length, 1.0

    def goes_on(self, length: int, probability: float, is_cut: bool) -> bool:
        """Takes a token of the open trial. Returns False if the trial is dropped there."""
        self._confidence *= probability
        cost = length - self._start
        if (
            self._confidence >= MIN_CONFIDENCE
            and self.num_dropped_tokens + cost < self._start * MAX_SHARE
            and not is_cut
        ):
            return True
        self._doubt = 1.0
        self._drop(cost, 2 * cost)
        return False

    def settles(self, length: int, probability: float, answer: bytes) -> bool:
        """Takes the open trial's last token. Returns whether the trial is the reply's answer."""
        self._confidence *= probability
        answer, cost = b"".join(answer.split()), length - self._start
        earlier = self._doubt if answer == self._last_answer else 1.0
        self._doubt = (1 - self._confidence) * earlier if self._confidence >= MIN_CONFIDENCE else 1.0
        self._last_answer, self.is_open = answer, False
        if self._doubt > MAX_DOUBT:
            self._drop(cost, cost + cost // 4)
        return self._doubt <= MAX_DOUBT

    def _drop(self, cost: int, next_cost: int) -> None:
        """The next trial waits until the thought is long enough to pay for it."""
        self.is_open = False
        self.num_dropped_tokens += cost
        affordable = (self.num_dropped_tokens + max(next_cost, _MIN_TRIAL)) / MAX_SHARE
        self.trials = range(max(self._start + MIN_SPACING, int(affordable)), self.trials.stop)
