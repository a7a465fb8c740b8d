"""Each row's window: the tree of drafts that the target is about to verify. A chain is a tree with no branches.

Node 0 is the last committed token, and node i takes the i-th place after it. A parent comes before its children.
A draft that only the device has yet is pending: its place holds `~entry`, a reference into the draft table.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.state.batch import Flags, Ints, RowBatch
from thinkgate.engine.state.masks import NO_MASK
from thinkgate.engine.state.requests import RequestTable

NO_TOKEN = -1


class Source(IntEnum):
    """Where a draft came from. The drafter's have one value for each band of its confidence, from `DRAFTER` on."""

    FORCED = 0
    LOOKUP = 1
    DRAFTER = 2


@dataclass(frozen=True)
class Paths:
    """What the target's samples made of a batch's windows. Entries past a row's count mean nothing."""

    rows: Ints
    counts: Ints
    """The tokens to commit: the accepted drafts, and the target's sample after them."""
    drafted: Ints
    accepted: Ints
    nodes: Ints
    """[rows, depth]: the node at which each token was sampled."""
    samples: Ints
    """[rows, depth]: each token's index among the batch's samples."""
    is_void: Flags
    """The row has been given up since it was sampled, so it commits nothing."""

    def select(self, kept: Flags) -> Paths:
        return self if kept.all() else Paths(*(column[kept] for column in vars(self).values()))


class Windows:
    def __init__(self, table: RequestTable, max_nodes: int) -> None:
        num_rows, self._table = len(table.lengths), table
        self.sizes = np.zeros(num_rows, np.intp)
        """The places that the window takes."""
        self.known = np.zeros(num_rows, np.intp)
        """How many of its first drafts the host has. The others are pending."""
        self.is_open = np.ones(num_rows, np.bool_)
        """The window can still grow."""
        self.is_tree = np.zeros(num_rows, np.bool_)
        self.rounds = np.zeros(num_rows, np.intp)
        """The rounds that the drafter has spent on it."""

        shape, self._chain = (num_rows, max_nodes + 2), np.arange(max_nodes + 2)
        self.drafts = np.full(shape, NO_TOKEN, np.int32)
        """This and the arrays below have a column for each node."""
        self.parents = np.tile(np.maximum(self._chain - 1, 0), (num_rows, 1))
        self.depths = np.tile(self._chain, (num_rows, 1))
        self.sources = np.zeros(shape, np.intp)
        self.masks = np.full(shape, NO_MASK, np.int32)
        """The index of the mask under which the token after the node is sampled. The gates write it."""

    def add_pending(self, rows: Ints, entries: Ints, counts: Ints | int) -> None:
        """Appends the first `counts` of [rows, count] entries of the draft table."""
        sizes = self.sizes[rows]
        self._table.write_after(rows, sizes, ~entries)
        self.sizes[rows] = sizes + counts

    def add_known(self, rows: Ints, tokens: NDArray[np.integer], counts: Ints, sources: Ints | int) -> None:
        """Takes the first `counts` of [rows, count] tokens as a chain's next drafts, pending or new."""
        known = self.known[rows]
        lines, nodes = rows[:, None], known[:, None] + self._chain[1 : tokens.shape[1] + 1]
        nodes = np.minimum(nodes, self._chain[-1])
        self.drafts[lines, nodes], self.sources[lines, nodes] = tokens, sources
        self._table.write_after(rows, known, tokens)
        self.known[rows] = known = known + counts
        self.sizes[rows] = np.maximum(self.sizes[rows], known)

    def close(self, rows: Ints) -> None:
        """Drops the pending drafts, and lets no more be added."""
        self.sizes[rows], self.is_open[rows] = self.known[rows], False

    def plant_trees(self, rows: Ints, entries: Ints) -> None:
        """Replaces the windows by [rows, nodes] entries of the draft table, whose shape the host learns later."""
        self.sizes[rows], self.is_tree[rows], self.is_open[rows] = 0, True, False
        self.add_pending(rows, entries, entries.shape[1])

    def learn_trees(self, rows: Ints, drafts: Ints, parents: Ints, depths: Ints, counts: Ints) -> None:
        """Each of those is [rows, 1 + nodes]. The places keep their references, which give a model the shape."""
        nodes = slice(drafts.shape[1])
        self.drafts[rows, nodes], self.parents[rows, nodes], self.depths[rows, nodes] = (
            drafts,
            parents,
            depths,
        )
        self.sizes[rows] = self.known[rows] = counts

    def ancestors(self, rows: Ints, nodes: Ints) -> NDArray[np.int32]:
        """Returns [depth, nodes]: the known drafts from each node up to its root, padded with NO_TOKEN."""
        nodes, found = np.minimum(nodes, self.known[rows]), []
        while nodes.any():
            found.append(np.where(nodes > 0, self.drafts[rows, nodes], NO_TOKEN))
            nodes = self.parents[rows, nodes]
        return np.array(found, np.int32).reshape(len(found), len(rows))

    def walk(self, sampled: RowBatch, samples: NDArray[np.int32], is_void: Flags) -> Paths:
        """Follows each window from its root for as long as a child equals the target's sample at its parent.

        `sampled` lists the nodes that have a sample. No path reaches past its reply's limit.
        """
        rows, (sample_rows, nodes) = sampled.rows, sampled.flat
        if not nodes.size:
            blank = np.zeros((len(rows), 1), np.intp)
            return Paths(rows, sampled.counts, sampled.counts, sampled.counts, blank, blank, is_void)
        cells, own = sample_rows * self.drafts.shape[1] + nodes, np.arange(len(nodes))
        parents, depths = own - nodes + self.parents.take(cells), self.depths.take(cells)
        reached: Flags = (self.drafts.take(cells) == samples.take(parents)) & (nodes > 0)
        # A parent keeps one matching child, so that no drafter's mistake can make a path fork.
        heirs = np.zeros(len(nodes), np.intp)
        heirs[parents[reached]] = own[reached]
        reached = (heirs.take(parents) == own) | (nodes == 0)
        deepest = int(depths.max())
        for _ in range(max(deepest - 1, 0).bit_length()):
            reached &= reached.take(parents)
            parents = parents.take(parents)

        owners = np.arange(len(rows)).repeat(sampled.counts)[reached]
        path = np.zeros((len(rows), deepest + 1), np.intp)
        path[owners, depths[reached]] = own[reached]
        room = (self._table.max_lengths[rows] - self._table.lengths[rows]) * ~is_void
        counts = np.minimum(np.bincount(owners, minlength=len(rows)), room)
        accepted = self._count_accepted(rows, counts, path, samples)
        return Paths(rows, counts, self.known[rows], accepted, nodes.take(path), path, is_void)

    def count_along_chain(self, paths: Paths) -> Ints:
        """Returns how many of each path's accepted drafts were first children, up to the first that was not."""
        parents, nodes = self.parents[paths.rows, 1:], paths.nodes
        first_children = 1 + (parents[:, None] == nodes[:, :-1, None]).argmax(2)
        return np.minimum((first_children == nodes[:, 1:]).cumprod(1).sum(1), paths.accepted)

    def clear(self, rows: Ints | int) -> None:
        self.sizes[rows] = self.known[rows] = self.rounds[rows] = 0
        self.is_open[rows], self.masks[rows] = True, NO_MASK
        if self.is_tree[rows].any():
            self.is_tree[rows] = False
            self.parents[rows], self.depths[rows] = np.maximum(self._chain - 1, 0), self._chain

    def _count_accepted(self, rows: Ints, counts: Ints, path: Ints, samples: NDArray[np.int32]) -> Ints:
        """A chain's last draft counts too where nothing was sampled after it, as after an end of turn."""
        last = samples.take(path[np.arange(len(rows)), counts - 1])
        was_drafted = (counts <= self.known[rows]) & (self.drafts[rows, counts] == last) & ~self.is_tree[rows]
        return np.maximum(counts - 1 + was_drafted, 0)
