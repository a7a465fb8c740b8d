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
from thinkgate.engine.spec_decode.lookup import Lookup
from thinkgate.engine.spec_decode.policy import DraftPlan, DraftPolicy
from thinkgate.engine.spec_decode.step_cost import FIRST_DRAFTS, StepShape
from thinkgate.engine.spec_decode.trees import TreeBuilder
from thinkgate.engine.state.batch import NO_ROWS, Chances, Flags, Ints
from thinkgate.engine.state.masks import NO_MASK
from thinkgate.engine.state.windows import Paths

MAX_FORCED_TOKENS = 8
"""How far forced tokens may take a window past the draft length."""
FORCED, _LOOKED_UP, _DRAFTED = range(3)
"""A draft's source. The drafter's go on from the last, with one level for each band of its confidence."""
_CONFIDENCE_BANDS = np.array([0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97])
_PRIORS = (0.9, 0.5, 0.15, 0.3, 0.45, 0.6, 0.73, 0.85, 0.93, 0.97)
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
        self._lookup = Lookup(buffers) if config.looks_up else None
        self._by_source = Acceptance(_PRIORS, _MEMORY)
        self._max_sizes = np.zeros(buffers.limits.max_num_seqs, np.intp)
        self._wants_tree = np.zeros(buffers.limits.max_num_seqs, np.bool_)
        self._reach = np.ones(buffers.limits.max_num_seqs)
        """The probability that every known draft in a row's chain is accepted."""
        self._costs = np.zeros(2 * buffers.limits.window_size)
        """What it costs to verify a draft, by its index in the window."""
        self._ends_by_chance = False
        self._plan = DraftPlan(0)
        self._chains_in_flight: list[tuple[Ints, Ints, Candidates]] = []
        self._trees_in_flight: tuple[Ints, Download] | None = None

    def plan(self, rows: Ints) -> DraftPlan:
        return self._policy.choose(len(rows), len(rows) - int(self._gates.is_guided[rows].sum()))

    def build(self, rows: Ints, plan: DraftPlan, can_grow: bool) -> None:
        """Fills the windows of rows that have just committed, unless their next forward is already launched."""
        if self._lookup and rows.size:
            self._lookup.update(rows)
        if not (can_grow and rows.size and self._limits.max_drafts):
            return
        self._plan, self._reach[rows] = plan, 1.0
        self._update_costs()
        room = self._table.max_lengths[rows] - self._table.lengths[rows] - 1
        rows, room = rows[room > 0], room[room > 0]
        is_tree = self._choose_trees(rows, plan)
        spare = self._limits.batch_drafts - plan.nodes * int(is_tree.sum())
        self._max_sizes[rows] = np.minimum(room, min(self._limits.max_drafts, spare // max(len(rows), 1)))
        if plan.rounds and rows.size:
            self._wants_tree[rows] = is_tree
            self._draft(self._look_up_instead(rows, plan), plan)
        windows = self._windows
        # A drafter's model may hold a closed window's dropped draft, where another must not take its place.
        is_open = windows.is_open[rows] if self._drafter.is_autoregressive else ~windows.is_tree[rows]
        self._extend(rows[is_open & (windows.sizes[rows] == windows.known[rows])])

    def collect(self) -> None:
        """Waits for the drafts that are still on the device, and takes them into their windows."""
        windows = self._windows
        for rows, counts, candidates in self._chains_in_flight:
            tokens, chances = candidates.wait()
            # A window that was closed, or dropped by preemption, waits for nothing.
            if not (waiting := windows.sizes[rows] > windows.known[rows]).all():
                rows, counts, tokens, chances = (
                    rows[waiting],
                    counts[waiting],
                    tokens[waiting],
                    chances[waiting],
                )
            self._take_drafts(rows, counts, tokens, chances)
        self._chains_in_flight.clear()
        if self._trees_in_flight:
            (rows, download), self._trees_in_flight = self._trees_in_flight, None
            waiting = windows.is_tree[rows]
            tokens, parents, depths, has_chance = download.wait()[
                waiting, :, : 1 + self._plan.nodes
            ].swapaxes(0, 1)
            windows.learn_trees(rows[waiting], tokens, parents, depths, has_chance.sum(1) - 1)

    def observe(self, paths: Paths, tokens: NDArray[np.int32]) -> StepShape | None:
        """Learns from the windows that are about to be committed. Returns the step's shape, if it sampled any."""
        if not (paths := paths.select(paths.counts > 0)).rows.size:
            return None
        rows, windows = paths.rows, self._windows
        if self._lookup:
            self._lookup.observe(rows, tokens.take(paths.samples), paths.counts)
        rounds, is_tree, drafted = windows.rounds[rows], windows.is_tree[rows], paths.drafted
        if self._config.adaptive and (longest := int((drafted * ~is_tree).max())):
            self._by_source.record(windows.sources[rows, 1 : longest + 1], drafted * ~is_tree, paths.accepted)
        has_trees = bool(is_tree.any())
        along_chain = (
            np.where(is_tree, windows.count_along_chain(paths), -1) if has_trees else np.full(len(rows), -1)
        )
        self._policy.record_windows(rounds, paths.accepted, along_chain, self._plan if has_trees else None)
        most, late = int(rounds.max()), np.maximum(drafted - FIRST_DRAFTS, 0)
        return StepShape(
            most > 0, most, *(np.array([drafted, late, rounds * is_tree]).sum(1) / len(rows)).tolist()
        )

    def is_promising(self, rows: Ints) -> bool:
        """Returns whether the rows' next windows are likely to gain more than waiting for their samples costs."""
        if not self._lookup:
            return False
        self._update_costs()
        reach = self._lookup.propose(rows, self._limits.max_drafts)[1].cumprod(1)
        # The first token of each match is the one that is being sampled.
        expected = reach[:, 1:].sum(where=reach[:, 1:] > self._costs[: reach.shape[1] - 1])
        forced = _FORCED_TOKENS_A_STEP * self._config.forced_tokens * self._gates.is_guided[rows].sum()
        return bool(expected + forced > _WORTH_A_WAIT * len(rows))

    def release(self, row: int) -> None:
        self._drafter.release(row)
        if self._lookup:
            self._lookup.release(row)

    def _update_costs(self) -> None:
        self._costs[:] = self._policy.draft_cost
        self._costs[FIRST_DRAFTS:] += self._policy.late_draft_cost

    def _choose_trees(self, rows: Ints, plan: DraftPlan) -> Flags:
        """Returns the oldest rows that need no mask and have the places for a tree, as many as the batch holds."""
        if not plan.nodes:
            return np.zeros(len(rows), np.bool_)
        has_places = self._table.lengths[rows] + plan.places <= self._table.capacities[rows]
        is_able: Flags = has_places & ~self._gates.is_guided[rows]
        most = min(
            self._limits.tree_rows, (self._limits.batch_drafts - plan.rounds * len(rows)) // plan.nodes
        )
        return is_able & (is_able.cumsum() <= most)

    def _look_up_instead(self, rows: Ints, plan: DraftPlan) -> Ints:
        """Fills the windows where a lookup is worth more than the drafter. Returns the other rows."""
        if not self._lookup:
            return rows
        tokens, chances = self._lookup.propose(rows, self._limits.max_drafts)
        gains = np.maximum(chances.cumprod(1) - self._costs[: chances.shape[1]], 0)
        gains *= np.arange(chances.shape[1]) < self._max_sizes[rows, None]
        if (is_better := gains.sum(1) > max(self._policy.worth(plan), 0)).any():
            self._take_lookups(rows[is_better], tokens[is_better], chances[is_better])
        return rows[self._windows.sizes[rows] == 0]

    def _draft(self, rows: Ints, plan: DraftPlan) -> None:
        """Runs the drafter's rounds. A round adds a level to each tree, and forced tokens or a draft to each chain."""
        drafter, config = self._drafter, self._config
        is_tree, is_guided = self._wants_tree[rows], self._gates.is_guided[rows].any()
        waits = not self._overlap or (is_guided and config.mask_drafts)
        self._ends_by_chance = config.stops_when_unsure and (waits or drafter.has_confidence_head)
        rounds = config.num_speculative_tokens if self._ends_by_chance and not is_tree.any() else plan.rounds
        rows = drafter.begin(rows, rounds) if rows.size else rows
        trees, chains = rows[is_tree := self._wants_tree[rows]], rows[~is_tree]
        # A model's rounds can all be launched at once only where nothing has to happen between them.
        at_once = not drafter.is_autoregressive or not (
            waits or is_guided or trees.size or (self._max_sizes[rows] < rounds).any()
        )
        for depth in range(rounds):
            if not (chains.size or trees.size):
                break
            drafter.feed(np.concatenate([trees, chains]) if trees.size else chains)
            if waits:
                self.collect()
            if trees.size:
                self._grow_trees(trees, depth, plan)
            if chains.size:
                chains = self._grow_chains(chains, rounds - depth if at_once else 1, depth + 1 == rounds)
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
        windows, drafter, asking = self._windows, self._drafter, rows
        if self._gates.is_guided[rows].any() or self._ends_by_chance:
            asking = rows = rows[windows.is_open[rows]]
            was_forced = self._force(rows)
            if drafter.is_autoregressive:  # It must be fed the forced tokens first.
                windows.rounds[rows[was_forced]] += 1
                asking = rows[~was_forced]
            asking = asking[windows.sizes[asking] < self._max_sizes[asking]]
            is_stuck = self._gates.fill_masks(asking) <= windows.known[asking]
            windows.close(asking[is_stuck])
            asking = asking[~is_stuck]
        if (asking.size and self._ask(asking, most) > 1) or is_last:
            return NO_ROWS
        rows = rows[windows.is_open[rows] & (windows.sizes[rows] < self._max_sizes[rows])]
        return self._worth_a_round(rows) if self._ends_by_chance and drafter.is_autoregressive else rows

    def _ask(self, rows: Ints, most: int) -> int:
        """Adds the drafter's next candidates to the windows. Returns how many it gave each."""
        windows, sizes = self._windows, self._windows.sizes[rows]
        masks = (
            windows.masks[rows, sizes] if self._config.mask_drafts else np.full(len(rows), NO_MASK, np.int32)
        )
        candidates = self._drafter.propose(rows, masks, most)
        counts = np.minimum(self._max_sizes[rows] - sizes, candidates.count)
        entries = self._draft_table.chain_entries(rows, sizes)[:, None] + np.arange(candidates.count)
        windows.add_pending(rows, entries, counts)
        windows.rounds[rows] += candidates.count
        self._chains_in_flight.append((rows, counts, candidates))
        is_needed_now = self._ends_by_chance and not self._drafter.is_autoregressive
        if not candidates.on_device or not self._overlap or is_needed_now:
            self.collect()
        return candidates.count

    def _worth_a_round(self, rows: Ints) -> Ints:
        """Returns those whose next draft is worth verifying, if together they pay for the drafter's forward."""
        sizes = self._windows.sizes[rows]
        unknown = sizes - self._windows.known[rows] + 1
        gains = self._reach[rows] * self._by_source.overall**unknown - self._costs[sizes]
        return rows[gains > 0] if gains.sum(where=gains > 0) > self._policy.round_cost else NO_ROWS

    def _take_drafts(
        self, rows: Ints, counts: Ints, tokens: NDArray[np.integer], confidence: Chances
    ) -> None:
        """A window ends at the first draft that its gate forbids, or that is not worth verifying."""
        sources = _DRAFTED + _CONFIDENCE_BANDS.searchsorted(confidence) * self._config.stops_when_unsure
        chances = confidence if self._drafter.has_confidence_head else self._by_source.chances.take(sources)
        reach = self._reach[rows, None] * chances.cumprod(1)
        is_wanted = confidence > 0
        if self._ends_by_chance:
            indices = self._windows.known[rows, None] + np.arange(tokens.shape[1])
            # A block has no rounds, so what the policy puts down to them is the cost of verifying too.
            shared = 0 if self._drafter.is_autoregressive else self._policy.round_cost / max(len(rows), 1)
            is_wanted &= (reach > self._costs[indices] + shared) | (indices == 0)
        taken = self._take(rows, tokens, np.minimum(counts, is_wanted.cumprod(1).sum(1)), reach, sources)
        if (is_short := taken < counts).any():
            self._windows.close(rows := rows[is_short])
            if self._ends_by_chance and not self._drafter.is_autoregressive:
                self._windows.rounds[rows] = np.clip(self._windows.known[rows], 1, self._windows.rounds[rows])

    def _extend(self, rows: Ints) -> None:
        """Lengthens windows whose drafts are all known, by forced tokens and a lookup's in turns."""
        while (rows := rows[self._has_use_for_more(rows)]).size:
            has_grown = self._force(rows)
            if self._lookup:
                has_grown |= (
                    self._take_lookups(rows, *self._lookup.propose(rows, self._limits.max_drafts)) > 0
                )
            rows = rows[has_grown & self._gates.is_guided[rows]]

    def _has_use_for_more(self, rows: Ints) -> Flags:
        sizes = self._windows.sizes[rows]
        return (sizes < self._max_sizes[rows]) & (self._reach[rows] > self._costs[sizes])

    def _take_lookups(self, rows: Ints, tokens: NDArray[np.integer], chances: Chances) -> Ints:
        sizes, reach = self._windows.sizes[rows], self._reach[rows, None] * chances.cumprod(1)
        is_wanted = reach > self._costs[sizes[:, None] + np.arange(tokens.shape[1])]
        counts = np.minimum(is_wanted.sum(1), self._max_sizes[rows] - sizes)
        return self._take(rows, tokens, counts, reach, _LOOKED_UP) if counts.any() else counts

    def _force(self, rows: Ints) -> Flags:
        """Adds the tokens that the rows' gates force, after drafts that are all known. Returns who got any."""
        windows, got = self._windows, np.zeros(len(rows), np.bool_)
        if self._config.forced_tokens:
            lines = (self._gates.is_guided[rows] & (windows.sizes[rows] == windows.known[rows])).nonzero()[0]
            found = self._gates.forced_tokens(rows[lines].tolist())
            if width := min(max(map(len, found), default=0), self._limits.max_drafts):
                lines, runs = lines[list(map(bool, found))], [run[:width] for run in found if run]
                rows, tokens = rows[lines], np.array([run + [0] * (width - len(run)) for run in runs])
                counts = np.minimum(list(map(len, runs)), self._max_sizes[rows] - windows.sizes[rows])
                got[lines] = self._take(rows, tokens, counts, None, FORCED) > 0
        return got

    def _take(
        self,
        rows: Ints,
        tokens: NDArray[np.integer],
        counts: Ints,
        reach: Chances | None,
        sources: Ints | int,
    ) -> Ints:
        """Adds as many of the first `counts` tokens as the gates allow. Returns how many those are."""
        taken = self._gates.push(rows, tokens, counts)
        self._windows.add_known(rows, tokens, taken, sources)
        if reach is not None:
            self._reach[rows] = np.where(taken, reach[np.arange(len(rows)), taken - 1], self._reach[rows])
        return taken
