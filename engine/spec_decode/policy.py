"""Decides how much to draft, from measured step times and running acceptance.

The draft length is the one with the most expected tokens a second at this batch size. A length's cost can only
be learned by running it, so the lengths beside the best are tried now and then, within an allowance.

A price is a cost in tokens: those that the engine would otherwise commit in the same time. A draft is worth
verifying if the chance that it is accepted exceeds its price.
"""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import accumulate

from thinkgate.engine.spec_decode.step_cost import StepCost, StepShape

_BUCKET_RATIO = 1.25  # Batch sizes this close share their measurements.
_MEMORY = 400  # Windows over which acceptance is averaged.
_RATE_MEMORY = 16  # Steps over which tokens a second are.
_PRIOR_WINDOWS = 8  # How strongly a draft index with few trials leans on the one before it.
_FIRST_GUESS = 0.6
_LEAST_PRICE = 0.03  # A draft costs the host something, whatever the noise in the fit says.
_ALLOWANCE = 0.005  # The share of time that trials may lose.
_SAVED_STEPS = 4.0  # The most allowance that is saved up, in steps.
_STALE_STEPS = 100
_TRIAL_STEPS = 48  # A trial that sees no ordinary step in this time is given up.


class DraftPolicy:
    def __init__(self, max_drafts: int, adaptive: bool = True) -> None:
        self._max_drafts, self._adaptive = max_drafts, adaptive
        self._costs: defaultdict[int, StepCost] = defaultdict(StepCost)
        self._last_run: defaultdict[int, dict[int, int]] = defaultdict(dict)
        """By batch size and length: the step that last measured it."""
        self._trials, self._successes = [0.0] * max_drafts, [0.0] * max_drafts
        self._reach = self._estimate_reach()
        self._best = self._chosen = (max_drafts + 1) // 2
        self._trial: int | None = None
        self._trial_ends = self._step = self._steady_steps = self._bucket = 0
        self._credit = _SAVED_STEPS
        self._sequences = 1
        self._recent_tokens = self._recent_cost = 1.0
        """For each sequence and step, and in plain steps."""

    @property
    def draft_price(self) -> float:
        """Of verifying one more draft."""
        return max(self._price(self._costs[self._bucket].shares.drafts), _LEAST_PRICE)

    @property
    def late_surcharge(self) -> float:
        """What a draft after a window's first few costs more."""
        return max(self._price(self._costs[self._bucket].shares.late_drafts), 0)

    @property
    def round_price(self) -> float:
        """Of one more round of the drafter, for the whole batch."""
        return max(self._price(self._costs[self._bucket].shares.rounds), 0) * self._sequences

    def reach(self, length: int) -> float:
        """The chance that so many of the drafter's guesses are all accepted."""
        return self._reach[length]

    def worth(self, length: int) -> float:
        """The tokens that so many of its guesses gain a sequence, less what leaving it out would save."""
        shape = StepShape.of_length(length) if self._sequences == 1 else StepShape(0, 0, length)
        return sum(self._reach[1 : length + 1]) - self._price(self._costs[self._bucket].relative(shape) - 1)

    def choose(self, sequences: int) -> int:
        if not self._adaptive:
            return self._max_drafts
        if sequences:
            self._sequences, self._bucket = sequences, round(math.log(sequences, _BUCKET_RATIO))
            if self._costs[self._bucket].plain_seconds:
                rates = self._rates()
                self._best = rates.index(max(rates))
            if self._trial is None or self._step >= self._trial_ends:
                self._trial, self._trial_ends = self._next_trial(), self._step + _TRIAL_STEPS
            chosen = self._best if self._trial is None else self._trial
            if chosen != self._chosen:
                self._chosen, self._steady_steps = chosen, 0
        return self._chosen

    def record_windows(self, windows: list[tuple[int, int]]) -> None:
        """Each is (the drafter's length, the drafts that were accepted)."""
        if not self._adaptive or not windows:
            return
        kept = math.exp(-len(windows) / _MEMORY)
        for index in range(self._max_drafts):
            reached = [
                accepted > index for requested, accepted in windows if requested > index and accepted >= index
            ]
            self._trials[index] = self._trials[index] * kept + len(reached)
            self._successes[index] = self._successes[index] * kept + sum(reached)
        self._reach = self._estimate_reach()

    def record_step(self, shape: StepShape, tokens: float, seconds: float, ordinary: bool) -> None:
        """From one commit to the next, of `tokens` a sequence. It is `ordinary` if no prompt or backlog ran."""
        if not self._adaptive:
            return
        self._step += 1
        cost = self._costs[self._bucket]
        self._credit = min(self._credit + _ALLOWANCE - self._loss(cost, seconds, ordinary), _SAVED_STEPS)
        self._steady_steps += 1
        if not ordinary:
            return
        cost.record(shape, seconds)
        self._recent_tokens += (tokens - self._recent_tokens) / _RATE_MEMORY
        self._recent_cost += (cost.relative(shape) - self._recent_cost) / _RATE_MEMORY
        if self._steady_steps > 1:  # A step verifies the drafts of the choice before it.
            self._last_run[self._bucket][self._chosen], self._trial = self._step, None

    def _price(self, plain_steps: float) -> float:
        return plain_steps * self._recent_tokens / self._recent_cost

    def _estimate_reach(self) -> list[float]:
        reach, rate = [1.0], _FIRST_GUESS
        for trials, successes in zip(self._trials, self._successes, strict=True):
            rate = (successes + _PRIOR_WINDOWS * rate) / (trials + _PRIOR_WINDOWS)
            reach.append(reach[-1] * rate)
        return reach

    def _rates(self) -> list[float]:
        """A sequence's tokens in the time of a plain step, for each length."""
        cost, yields = self._costs[self._bucket], accumulate(self._reach)
        return [tokens / cost.relative(StepShape.of_length(length)) for length, tokens in enumerate(yields)]

    def _next_trial(self) -> int | None:
        last_run = self._last_run[self._bucket]
        if not last_run or self._credit <= 0 or not self._max_drafts:
            return None
        # Drafting has a fixed cost, so resting may beat length 1 and still lose to a longer one.
        beside = (self._best + 1, self._best - 1, 0) if self._best else (1, min(3, self._max_drafts))
        ages = {n: self._step - last_run.get(n, -math.inf) for n in beside if n <= self._max_drafts}
        stalest = max(ages, key=ages.__getitem__)
        return stalest if ages[stalest] > _STALE_STEPS else None

    def _loss(self, cost: StepCost, seconds: float, ordinary: bool) -> float:
        """What a trial's step lost against the best length, in steps."""
        if self._trial is None or not cost.plain_seconds or (ordinary and not self._steady_steps):
            return 0.0
        best_seconds = cost.plain_seconds * cost.relative(StepShape.of_length(self._best))
        share = sum(self._reach[: self._trial + 1]) / sum(self._reach[: self._best + 1])
        return min(max(seconds / best_seconds - share, 0.0), 2.0)
