"""Decides how much to draft, from measured step times and running acceptance.

The plan is the depth and the size of tree with the most expected tokens a second at this batch size. A plan's cost can
only be learned by running it, so the plans beside the best are tried now and then, within an allowance.

Costs are given out in tokens: those that the engine would otherwise commit in the same time. A draft is worth
verifying if the probability that it is accepted exceeds its cost.
"""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.execution.buffers import BufferLimits
from thinkgate.engine.kernels.reference.sampling import MAX_WIDTH
from thinkgate.engine.spec_decode.acceptance import Acceptance
from thinkgate.engine.spec_decode.step_cost import StepCost, StepShape
from thinkgate.engine.state.batch import Chances, Flags, Ints

_TREE_SIZES = (7, 15, 31, 63)
_MISS_EXPONENT = 0.35  # With n nodes at each depth, a real drafter misses about n ** -0.35 times as often.
_BUCKET_RATIO = 1.25  # Batch sizes this close share their measurements.
_MEMORY = 400  # Windows over which acceptance is averaged.
_RATE_MEMORY = 16  # Steps over which tokens a second are averaged.
_FIRST_GUESS = 0.6
_LEAST_COST = 0.03  # A draft costs the host something, whatever the noise in the fit says.
_ALLOWANCE = 0.005  # The share of time that trials may lose.
_SAVED_STEPS = 4.0  # The most allowance that is saved up, in steps.
_STALE_STEPS = 100
_TRIAL_STEPS = 48  # A trial that sees no ordinary step in this time is given up.


class DraftPlan(NamedTuple):
    rounds: int
    nodes: int = 0
    """The size of a tree, for the rows that need no mask. With 0, every window is a chain."""

    @property
    def width(self) -> int:
        """How many nodes of each level the drafter looks beyond."""
        return min(-(-self.nodes // self.rounds) + 1, MAX_WIDTH)

    @property
    def places(self) -> int:
        """The most places that a tree takes, while it grows or when it is verified."""
        return max(self.nodes, min(self.rounds, MAX_WIDTH) * self.width)


class DraftPolicy:
    def __init__(self, config: SpeculativeConfig, limits: BufferLimits) -> None:
        self._adaptive, self._limits, self._plans = config.adaptive, limits, _plans(config, limits)
        self._fewest_nodes = fewest = min((plan.nodes for plan in self._plans[1:]), default=0)
        self._beside = [
            [index for index, plan in enumerate(self._plans) if _is_beside(plan, best, fewest)]
            for best in self._plans
        ]
        self._rounds, self._nodes = np.array(self._plans).T
        self._chain_shapes = np.array([StepShape.of(plan.rounds) for plan in self._plans])
        self._added_shapes = np.array([StepShape.of(*plan) for plan in self._plans]) - self._chain_shapes
        self._miss_factors = np.maximum(self._nodes / np.maximum(self._rounds, 1), 1) ** -_MISS_EXPONENT
        self._depths = np.arange(max(config.num_speculative_tokens, 1))
        self._in_reach = self._depths < self._rounds[:, None]
        self._by_depth = Acceptance([_FIRST_GUESS] * len(self._depths), _MEMORY)
        self._tree_gains = np.ones(2)
        """The drafts that trees have lately added to their chains, and those that were expected."""
        self._estimate_yields()

        self._costs: defaultdict[int, StepCost] = defaultdict(StepCost)
        self._last_run: defaultdict[int, dict[int, int]] = defaultdict(dict)
        """By batch size and plan, the step that last measured it."""
        middle = (config.num_speculative_tokens + 1) // 2
        self._best = self._chosen = int(np.argmax(self._rounds >= middle)) if self._adaptive else -1
        self._trial: int | None = None
        self._trial_ends = self._step = self._steady_steps = self._bucket = 0
        self._credit = _SAVED_STEPS
        self._sequences, self._tree_share = 1, 0.0
        self._recent_tokens = self._recent_cost = self._last_tokens = 1.0
        """Tokens for each sequence and step, and the cost of a step in plain steps."""

    @property
    def draft_cost(self) -> float:
        """The cost of verifying one more draft."""
        return max(self._in_tokens(self._costs[self._bucket].shares.drafts), _LEAST_COST)

    @property
    def late_draft_cost(self) -> float:
        """What a draft after a window's first few costs more."""
        return max(self._in_tokens(self._costs[self._bucket].shares.late_drafts), 0)

    @property
    def round_cost(self) -> float:
        """The cost of one more round of the drafter, for the whole batch."""
        return max(self._in_tokens(self._costs[self._bucket].shares.rounds), 0) * self._sequences

    def worth(self, plan: DraftPlan) -> float:
        """Returns the tokens that the drafter gains a sequence, less what leaving that sequence out would save."""
        shape = StepShape.of(*plan)
        shape = shape if self._sequences == 1 else shape._replace(drafting=0, rounds=0)
        gain = float(self._yields(1.0)[self._plans.index(plan)]) - 1
        return gain - self._in_tokens(float(self._costs[self._bucket].relative(shape)) - 1)

    def choose(self, sequences: int, free: int) -> DraftPlan:
        """`free` of the sequences need no mask, and so could have trees."""
        if self._adaptive and sequences:
            self._sequences, self._bucket = sequences, round(math.log(sequences, _BUCKET_RATIO))
            self._tree_share = min(free, self._limits.tree_rows) / sequences
            if len(self._plans) > 1 and (chosen := self._choose_plan(sequences, free)) != self._chosen:
                self._chosen, self._steady_steps = chosen, 0
        return self._plans[self._chosen]

    def record_windows(
        self, plan: DraftPlan, rounds: Ints, accepted: Ints, is_tree: Flags, along_chain: Ints
    ) -> None:
        """Takes the windows that `plan` made, one for every sequence that was sampled.

        For each tree among them, `along_chain` counts the accepted drafts that a chain would have had too.
        """
        self._last_tokens = 1 + int(accepted.sum()) / len(accepted)
        if not (self._adaptive and rounds.any()):
            return
        if count := len(along_chain):
            gains = (
                (accepted[is_tree] - along_chain).sum(),
                count * self._tree_yields[self._plans.index(plan)],
            )
            self._tree_gains = (self._tree_gains - 1) * math.exp(-count / _MEMORY) + gains + 1
            accepted = accepted.copy()
            accepted[is_tree] = along_chain
        self._by_depth.record(self._depths, rounds, accepted, pooled=True)
        self._estimate_yields()

    def record_step(self, shape: StepShape, seconds: float, ordinary: bool) -> None:
        """`seconds` run from one commit to the next. A step is `ordinary` if it ran no prompt and no backlog."""
        if not self._adaptive:
            return
        self._step += 1
        cost = self._costs[self._bucket]
        self._credit = min(self._credit + _ALLOWANCE - self._loss(cost, seconds, ordinary), _SAVED_STEPS)
        self._steady_steps += 1
        if not ordinary:
            return
        cost.record(shape, seconds)
        self._recent_tokens += (self._last_tokens - self._recent_tokens) / _RATE_MEMORY
        self._recent_cost += (float(cost.relative(shape)) - self._recent_cost) / _RATE_MEMORY
        if self._steady_steps > 1:  # A step verifies the drafts of the choice before it.
            self._last_run[self._bucket][self._chosen], self._trial = self._step, None

    def _choose_plan(self, sequences: int, free: int) -> int:
        fits = (self._nodes * free + self._rounds * sequences <= self._limits.batch_drafts) & (free > 0)
        fits |= self._nodes <= self._fewest_nodes
        if self._costs[self._bucket].plain_seconds:
            # A large tree may cost many steps, so a size is not relied on before a trial has measured it.
            measured = max(
                [self._fewest_nodes, *(self._plans[each].nodes for each in self._last_run[self._bucket])]
            )
            rates = self._yields(self._tree_share) / self._relative_costs()
            self._best = int((rates * (fits & (self._nodes <= measured))).argmax())
        if self._trial is None or self._step >= self._trial_ends:
            self._trial, self._trial_ends = self._next_trial(fits.tolist()), self._step + _TRIAL_STEPS
        return self._best if self._trial is None else self._trial

    def _in_tokens(self, plain_steps: float) -> float:
        return plain_steps * self._recent_tokens / self._recent_cost

    def _estimate_yields(self) -> None:
        """Works out each plan's tokens a step as a chain, and what its tree is expected to add."""
        chances = self._by_depth.chances
        self._chain_yields = 1 + self._in_reach @ chances.cumprod()
        widened = 1 - self._miss_factors[:, None] * (1 - chances)
        self._tree_yields = 1 + (self._in_reach * widened.cumprod(1)).sum(1) - self._chain_yields

    def _yields(self, tree_share: float) -> Chances:
        observed, expected = self._tree_gains.tolist()
        yields: Chances = self._chain_yields + tree_share * observed / expected * self._tree_yields
        return yields

    def _relative_costs(self) -> Chances:
        return self._costs[self._bucket].relative(self._chain_shapes + self._tree_share * self._added_shapes)

    def _next_trial(self, allowed: list[bool]) -> int | None:
        last_run = self._last_run[self._bucket]
        if not last_run or self._credit <= 0:
            return None
        beside = [index for index in self._beside[self._best] if allowed[index]]
        ages = {index: self._step - last_run.get(index, -math.inf) for index in reversed(beside)}
        stalest = max(ages, key=ages.__getitem__, default=None)
        return stalest if stalest is not None and ages[stalest] > _STALE_STEPS else None

    def _loss(self, cost: StepCost, seconds: float, ordinary: bool) -> float:
        """Returns what a trial's step lost against the best plan, in steps."""
        if self._trial is None or not cost.plain_seconds or (ordinary and not self._steady_steps):
            return 0.0
        best_seconds, yields = (
            cost.plain_seconds * self._relative_costs()[self._best],
            self._yields(self._tree_share),
        )
        return float(min(max(seconds / best_seconds - yields[self._trial] / yields[self._best], 0.0), 2.0))


def _plans(config: SpeculativeConfig, limits: BufferLimits) -> list[DraftPlan]:
    """The first drafts nothing, and the last is the one to keep to if the plan is not adaptive."""
    depths = range(1, limits.tree_depth + 1)
    if limits.tree_rows and config.tree_nodes:
        return [DraftPlan(0), *(DraftPlan(rounds, config.tree_nodes) for rounds in depths)]
    trees = [DraftPlan(rounds, nodes) for nodes in _TREE_SIZES for rounds in depths if nodes > rounds + 1]
    return [*map(DraftPlan, range(config.num_speculative_tokens + 1)), *trees]


def _is_beside(plan: DraftPlan, best: DraftPlan, fewest_nodes: int) -> bool:
    if not best.rounds:  # Drafting has a fixed cost, so resting may beat one round and still lose to three.
        return plan.rounds in (1, 3) and plan.nodes == fewest_nodes
    if plan.nodes == best.nodes:
        return abs(plan.rounds - best.rounds) == 1 or not plan.rounds
    sizes = (0, *(size for size in _TREE_SIZES if size > best.rounds + 1))
    is_next_size = {plan.nodes, best.nodes} in [{*pair} for pair in pairwise(sizes)]
    return not plan.rounds or (plan.rounds == best.rounds and is_next_size)
