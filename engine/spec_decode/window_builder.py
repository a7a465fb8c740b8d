"""The one place that decides what the target verifies: the drafter's candidates, forced tokens and a lookup's.

Each of the drafter's forwards is launched before the host waits for the tokens that it is fed, and the next masks
are filled while it runs. While no row needs a mask, the host launches every round and waits for none.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.execution.transfer import Download
from thinkgate.engine.spec_decode.acceptance import Acceptance
from thinkgate.engine.spec_decode.base import Candidates, Drafter
from thinkgate.engine.spec_decode.chains import Chains
from thinkgate.engine.spec_decode.lookup import Lookup
from thinkgate.engine.spec_decode.policy import DraftPlan, DraftPolicy
from thinkgate.engine.spec_decode.step_cost import StepShape
from thinkgate.engine.spec_decode.trees import TreeBuilder
from thinkgate.engine.state.batch import NO_ROWS, Chances, Flags, Ints
from thinkgate.engine.state.masks import NO_MASK
from thinkgate.engine.state.windows import Paths, Source

MAX_FORCED_TOKENS = 8
"""How far forced tokens may take a window past the draft length."""
_CONFIDENCE_BANDS = np.array([0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97])
_PRIORS = (0.9, 0.5, 0.15, 0.3, 0.45, 0.6, 0.73, 0.85, 0.93, 0.97)  # Forced, looked up, and each band.
_MEMORY = 400  # Windows.
_FORCED_TOKENS_A_STEP = 0.3
_WORTH_A_WAIT = 0.2  # Tokens for each sequence.


class WindowBuilder:
    def __init__(
        self,
        config: SpeculativeConfig,
        buffers: Buffers,
        drafter: Drafter,
        trees: TreeBuilder | None,
        policy: DraftPolicy,
        overlap: bool,
    ) -> None:
        """Without `overlap`, the host has every draft as soon as it is launched."""
        self._config, self._drafter, self._trees, self._policy = config, drafter, trees, policy
        self._table, self._windows, self._gates = buffers.requests, buffers.windows, buffers.gates
        self._limits, self._draft_table, self._overlap = buffers.limits, buffers.drafts, overlap
        self._chains, self._lookup = Chains(buffers), Lookup(buffers) if config.looks_up else None
        self._by_source = Acceptance(_PRIORS, _MEMORY)
        self._wants_tree = np.zeros(buffers.limits.max_num_seqs, np.bool_)
        self._plan = DraftPlan(0)
        self._ends_by_chance = False
        """In this step the host sees the drafter's chances, and ends each chain where they no longer pay."""
        self._chains_in_flight: list[tuple[Ints, Ints, Candidates]] = []
        self._trees_in_flight: tuple[Ints, Download] | None = None

    def plan(self, rows: Ints) -> DraftPlan:
        return self._policy.choose(len(rows), len(rows) - int(np.count_nonzero(self._gates.is_guided[rows])))

    def build(self, rows: Ints, plan: DraftPlan, can_grow: bool) -> None:
        """Fills the windows of rows that have just committed, unless their next forward is already launched."""
        if self._lookup and rows.size:
            self._lookup.update(rows)
        room = self._table.max_lengths[rows] - self._table.lengths[rows] - 1
        rows, room, windows = rows[room > 0], room[room > 0], self._windows
        if not (can_grow and rows.size and self._limits.max_drafts):
            return
        spare = self._limits.batch_drafts - plan.nodes * self._choose_trees(rows, plan)
        self._chains.max_sizes[rows] = np.minimum(room, min(self._limits.max_drafts, spare // len(rows)))
        self._chains.set_costs(self._policy.draft_cost, self._policy.late_draft_cost)
        self._plan, self._chains.reach[rows] = plan, 1.0
        if plan.rounds:
            self._run_rounds(self._look_up_instead(rows), plan)
        # A drafter's model may hold a closed window's dropped draft, whose place no other may take.
        is_open = windows.is_open[rows] if self._drafter.is_autoregressive else ~windows.is_tree[rows]
        self._extend(rows[is_open & (windows.sizes[rows] == windows.known[rows])])

    def collect(self) -> None:
        """Waits for the drafts that are still on the device, and takes them into their windows."""
        windows = self._windows
        for rows, counts, candidates in self._chains_in_flight:
            # A window that was closed, or dropped by preemption, waits for nothing.
            waiting, (tokens, chances) = windows.sizes[rows] > windows.known[rows], candidates.wait()
            if not waiting.all():
                rows, counts, tokens, chances = (
                    rows[waiting],
                    counts[waiting],
                    tokens[waiting],
                    chances[waiting],
                )
            self._take_drafts(rows, counts, tokens, chances)
        self._chains_in_flight.clear()
        if self._trees_in_flight:
            (rows, shapes), self._trees_in_flight = self._trees_in_flight, None
            waiting, nodes = windows.is_tree[rows], slice(1 + self._plan.nodes)
            tokens, parents, depths, has_chance = shapes.wait()[waiting, :, nodes].swapaxes(0, 1)
            windows.learn_trees(rows[waiting], tokens, parents, depths, has_chance.sum(1) - 1)

    def observe(self, paths: Paths, tokens: NDArray[np.int32]) -> StepShape | None:
        """Learns from the windows that are about to be committed. Returns the step's shape, if it sampled any."""
        if not (paths := paths.select(paths.counts > 0)).rows.size:
            return None
        rows, windows = paths.rows, self._windows
        if self._lookup:
            self._lookup.observe(rows, tokens.take(paths.samples), paths.counts)
        rounds, is_tree = windows.rounds[rows], windows.is_tree[rows]
        if self._config.adaptive and (longest := int((drafted := paths.drafted * ~is_tree).max())):
            self._by_source.record(windows.sources[rows, 1 : longest + 1], drafted, paths.accepted)
        along_chain = windows.count_along_chain(paths)[is_tree] if is_tree.any() else NO_ROWS
        self._policy.record_windows(self._plan, rounds, paths.accepted, is_tree, along_chain)
        return StepShape.of_windows(rounds, paths.drafted, len(along_chain) * self._plan.rounds)

    def is_promising(self, rows: Ints) -> bool:
        """Returns whether the rows' next windows are likely to gain more than waiting for their samples costs."""
        if not self._lookup:
            return False
        # The first token of each match is the one that is being sampled.
        reach = self._lookup.propose(rows, self._limits.max_drafts)[1].cumprod(1)[:, 1:]
        forced = _FORCED_TOKENS_A_STEP * self._config.forced_tokens * self._gates.is_guided[rows].sum()
        return bool(reach.sum(where=reach > self._policy.draft_cost) + forced > _WORTH_A_WAIT * len(rows))

    def release(self, row: int) -> None:
        self._drafter.release(row)
        if self._lookup:
            self._lookup.release(row)

    def _choose_trees(self, rows: Ints, plan: DraftPlan) -> int:
        """Picks the oldest rows that need no mask and have the places for a tree. Returns how many there are."""
        if not plan.nodes:
            self._wants_tree[:] = False
            return 0
        has_places = self._table.lengths[rows] + plan.places <= self._table.capacities[rows]
        is_able = has_places & ~self._gates.is_guided[rows]
        most = min(
            self._limits.tree_rows, (self._limits.batch_drafts - plan.rounds * len(rows)) // plan.nodes
        )
        self._wants_tree[rows] = is_able & (is_able.cumsum() <= most)
        return int(self._wants_tree[rows].sum())

    def _look_up_instead(self, rows: Ints) -> Ints:
        """Fills the windows where a lookup is worth more than the drafter. Returns the other rows."""
        if not self._lookup:
            return rows
        tokens, chances = self._lookup.propose(rows, self._limits.max_drafts)
        gains = np.maximum(chances.cumprod(1) - self._chains.costs[: chances.shape[1]], 0)
        gain = gains.sum(1, where=np.arange(chances.shape[1]) < self._chains.max_sizes[rows, None])
        if (is_better := gain > max(self._policy.worth(self._plan), 0)).any():
            self._chains.add_lookups(rows[is_better], tokens[is_better], chances[is_better])
        return rows[self._windows.sizes[rows] == 0]

    def _run_rounds(self, rows: Ints, plan: DraftPlan) -> None:
        """A round adds a level to each tree, and forced tokens or a draft to each chain."""
        drafter, config = self._drafter, self._config
        has_trees, has_masks = self._wants_tree[rows].any(), self._gates.is_guided[rows].any()
        waits = not self._overlap or (has_masks and config.mask_drafts)
        self._ends_by_chance = bool(config.stops_when_unsure and (waits or drafter.has_confidence_head))
        rounds = config.num_speculative_tokens if self._ends_by_chance and not has_trees else plan.rounds
        rows = drafter.begin(rows, rounds) if rows.size else rows
        trees, chains = rows[is_tree := self._wants_tree[rows]], rows[~is_tree]
        # A model's rounds can all be launched at once only where nothing has to happen between them.
        is_stepwise = drafter.is_autoregressive and (
            waits or has_masks or has_trees or (self._chains.max_sizes[rows] < rounds).any()
        )
        for depth in range(rounds):
            if not (chains.size or trees.size):
                break
            drafter.feed(np.concatenate([trees, chains]))
            if waits:
                self.collect()
            if trees.size:
                self._grow_trees(trees, depth, plan)
            if chains.size:
                chains = self._grow_chains(chains, 1 if is_stepwise else rounds - depth, depth + 1 == rounds)
        if not self._overlap:
            self.collect()

    def _grow_trees(self, rows: Ints, depth: int, plan: DraftPlan) -> None:
        assert self._trees is not None
        entries = self._trees.grow(depth, self._drafter.rank(rows, depth, plan.width if depth else 1))
        if depth + 1 == plan.rounds:
            entries, shapes = self._trees.prune(len(rows), plan.rounds)
            self._windows.plant_trees(rows, entries[:, : plan.nodes])
            self._windows.rounds[rows], self._trees_in_flight = plan.rounds, (rows, shapes)
        elif self._drafter.is_autoregressive:
            self._windows.add_pending(rows, entries[:, : plan.width], plan.width)

    def _grow_chains(self, rows: Ints, most: int, is_last: bool) -> Ints:
        """Runs one round, or up to `most` at once. Returns the rows that are worth another."""
        windows, is_autoregressive = self._windows, self._drafter.is_autoregressive
        asking = rows = rows[windows.is_open[rows]]
        if self._gates.is_guided[rows].any():
            if self._config.forced_tokens:
                # A model must be fed the forced tokens before it can go on, which is their round.
                sits_out = self._chains.add_forced(rows) & is_autoregressive
                windows.rounds[rows] += sits_out
                asking = rows[~sits_out & (self._chains.room(rows) > 0)]
            if (is_stuck := self._gates.fill_masks(asking) <= windows.known[asking]).any():
                windows.close(asking[is_stuck])
                asking = asking[~is_stuck]
        if (asking.size and self._ask(asking, most) > 1) or is_last:
            return NO_ROWS
        rows = rows[windows.is_open[rows] & (self._chains.room(rows) > 0)]
        return self._worth_a_round(rows) if self._ends_by_chance and is_autoregressive else rows

    def _ask(self, rows: Ints, most: int) -> int:
        """Adds the drafter's next candidates to the windows. Returns how many it gave each."""
        windows, sizes = self._windows, self._windows.sizes[rows]
        masks = windows.masks[rows, sizes] if self._config.mask_drafts else np.full_like(rows, NO_MASK)
        candidates = self._drafter.propose(rows, masks, most)
        counts = np.minimum(self._chains.room(rows), candidates.length)
        entries = self._draft_table.chain_entries(rows, sizes)[:, None] + np.arange(candidates.length)
        windows.add_pending(rows, entries, counts)
        windows.rounds[rows] += candidates.length
        self._chains_in_flight.append((rows, counts, candidates))
        is_needed_now = self._ends_by_chance and not self._drafter.is_autoregressive
        if not candidates.on_device or not self._overlap or is_needed_now:
            self.collect()
        return candidates.length

    def _worth_a_round(self, rows: Ints) -> Ints:
        """Returns those whose next draft is worth verifying, if together they pay for the drafter's forward."""
        sizes = self._windows.sizes[rows]
        unknown = sizes - self._windows.known[rows] + 1
        gains = self._chains.reach[rows] * self._by_source.overall**unknown - self._chains.costs[sizes]
        return rows[gains > 0] if gains.sum(where=gains > 0) > self._policy.round_cost else NO_ROWS

    def _take_drafts(
        self, rows: Ints, counts: Ints, tokens: NDArray[np.integer], confidence: Chances
    ) -> None:
        """A window ends at the first draft that its gate forbids, or that is not worth verifying."""
        windows, drafter = self._windows, self._drafter
        sources = Source.DRAFTER + _CONFIDENCE_BANDS.searchsorted(confidence) * self._config.stops_when_unsure
        chances = confidence if drafter.has_confidence_head else self._by_source.chances.take(sources)
        wanted = np.minimum(counts, np.count_nonzero(confidence, 1))
        if self._ends_by_chance:
            # A block has no rounds, so what the policy puts down to them is the cost of verifying too.
            shared = 0 if drafter.is_autoregressive else self._policy.round_cost / max(len(rows), 1)
            worthwhile = self._chains.count_worthwhile(rows, chances, shared)
            wanted = np.minimum(wanted, np.maximum(worthwhile, windows.known[rows] == 0))
        if (is_short := self._chains.add(rows, tokens, wanted, chances, sources) < counts).any():
            windows.close(rows := rows[is_short])
            if self._ends_by_chance and not drafter.is_autoregressive:
                windows.rounds[rows] = np.clip(windows.known[rows], 1, windows.rounds[rows])

    def _extend(self, rows: Ints) -> None:
        """Lengthens windows whose drafts are all known, by forced tokens and a lookup's in turns."""
        chains = self._chains
        while rows.size:
            rows = rows[
                (chains.room(rows) > 0) & (chains.reach[rows] > chains.costs[self._windows.sizes[rows]])
            ]
            is_guided: Flags = self._gates.is_guided[rows]
            has_grown = chains.add_forced(rows) if self._config.forced_tokens and is_guided.any() else False
            if self._lookup and rows.size:
                has_grown |= chains.add_lookups(rows, *self._lookup.propose(rows, self._limits.max_drafts))
            rows = rows[is_guided & has_grown]
