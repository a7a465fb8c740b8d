"""Chooses the draft length for each step, from measured step times and running acceptance.

The best length is the one with the most expected tokens a second at this batch size. A length's cost can only
be learned by running it, so the lengths beside the best are tried now and then, within an allowance.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

_BUCKET_RATIO = 1.25  # Batch sizes this close share their measurements.
_MEMORY = 400  # Windows over which acceptance is averaged.
_PRIOR_WINDOWS = 8  # How strongly a draft index with few trials leans on the one before it.
_FIRST_GUESS = 0.6
_ALLOWANCE = 0.005  # The share of time that trials may lose.
_SAVED_STEPS = 12.0  # The most allowance that is saved up, in steps.
_STALE_STEPS = 100
_TRIAL_STEPS = 48  # A trial that sees no ordinary step in this time is given up.


@dataclass
class _Cost:
    seconds: float
    step: int
    """When it was last measured."""


class LengthPolicy:
    def __init__(self, max_drafts: int, adaptive: bool = True) -> None:
        self._max_drafts = max_drafts
        self._adaptive = adaptive and max_drafts > 0
        self._costs: defaultdict[int, dict[int, _Cost]] = defaultdict(dict)
        self._trials, self._successes = [0.0] * max_drafts, [0.0] * max_drafts
        self._best = self._chosen = (max_drafts + 1) // 2
        self._trial: int | None = None
        self._trial_ends = self._step = self._steady_steps = 0
        self._credit = _SAVED_STEPS
        self._bucket = 0

    def choose(self, sequences: int) -> int:
        if not self._adaptive:
            return self._max_drafts
        if sequences:
            self._bucket = round(math.log(sequences, _BUCKET_RATIO))
            costs, yields = self._costs[self._bucket], self._yields()
            if costs:
                self._best = max(costs, key=lambda length: yields[length] / costs[length].seconds)
            if self._trial is None or self._step >= self._trial_ends:
                self._trial, self._trial_ends = self._next_trial(costs), self._step + _TRIAL_STEPS
            chosen = self._best if self._trial is None else self._trial
            if chosen != self._chosen:
                self._chosen, self._steady_steps = chosen, -1
        return self._chosen

    def record_windows(self, windows: list[tuple[int, int]]) -> None:
        """Each is (the length that was asked for, the drafts that were accepted)."""
        if not self._adaptive or not windows:
            return
        kept = math.exp(-len(windows) / _MEMORY)
        for index in range(self._max_drafts):
            reached = [
                accepted > index for requested, accepted in windows if requested > index and accepted >= index
            ]
            self._trials[index] = self._trials[index] * kept + len(reached)
            self._successes[index] = self._successes[index] * kept + sum(reached)

    def record_step(self, seconds: float, ordinary: bool) -> None:
        """A step is `ordinary` if it ran no prompt and no backlog."""
        if not self._adaptive:
            return
        self._step += 1
        costs, length = self._costs[self._bucket], self._chosen
        self._credit = min(self._credit + _ALLOWANCE - self._loss(costs, seconds), _SAVED_STEPS)
        # A step waits for work that the one before it launched, so that one must have been alike.
        self._steady_steps = self._steady_steps + 1 if ordinary else min(self._steady_steps, 0)
        if self._steady_steps < 2:
            return
        cost = costs.setdefault(length, _Cost(seconds, self._step))
        weight = min(0.1 * (self._step - cost.step), 0.7)
        # A hiccup is never a speed-up: it may raise an estimate only so far.
        cost.seconds += weight * (min(seconds, 1.5 * cost.seconds) - cost.seconds)
        cost.step, self._trial = self._step, None

    def _yields(self) -> list[float]:
        """The expected tokens of one window, for each length."""
        yields, reach, rate = [1.0], 1.0, _FIRST_GUESS
        for trials, successes in zip(self._trials, self._successes, strict=True):
            rate = (successes + _PRIOR_WINDOWS * rate) / (trials + _PRIOR_WINDOWS)
            reach *= rate
            yields.append(yields[-1] + reach)
        return yields

    def _next_trial(self, costs: dict[int, _Cost]) -> int | None:
        if not costs or self._credit <= 0:
            return None
        # Drafting has a fixed cost, so resting may beat length 1 and still lose to a longer one.
        beside = (self._best + 1, self._best - 1, 0) if self._best else (1, min(3, self._max_drafts))
        ages = {
            n: self._step - costs[n].step if n in costs else math.inf for n in beside if n <= self._max_drafts
        }
        stalest = max(ages, key=ages.__getitem__)
        return stalest if ages[stalest] > _STALE_STEPS else None

    def _loss(self, costs: dict[int, _Cost], seconds: float) -> float:
        """What a trial's step lost against the best length, in steps."""
        if self._trial is None or self._best not in costs:
            return 0.0
        yields = self._yields()
        return min(
            max(seconds / costs[self._best].seconds - yields[self._trial] / yields[self._best], 0.0), 2.0
        )
