"""Grows trees of drafts on the device, by the drafter's confidence, while the host only launches.

A node's chance is the product of the chances on its path. Each round keeps a level's best children, and the drafter
looks beyond the first few of them. At the end all nodes are sorted by chance. A parent is never less likely than its
child, so the first N nodes always form a tree, and the best one of that size.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from thinkgate.engine.execution.buffers import MAX_TREE_NODES, NODES_PER_LEVEL, Buffers
from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner, GraphConfig
from thinkgate.engine.execution.transfer import Download, to_device
from thinkgate.engine.kernels.reference.sampling import MAX_WIDTH
from thinkgate.engine.spec_decode.base import Ranking
from thinkgate.engine.state.batch import Ints

_NODES = 1 + MAX_TREE_NODES  # With the root.
_HEADER = 4  # An upload begins with a depth and a width. Its lines follow, aligned.


@dataclass(frozen=True)
class _Launcher:
    graphs: CudaGraphRunner
    graph_config: GraphConfig
    results: Callable[[int], Tensor]

    def run(self, size: int, depth: int, lines: Ints, eager: bool = False) -> None:
        size = self.graphs.padded(size)
        packed = np.zeros(_HEADER + size * MAX_WIDTH, np.int32)
        packed[:2] = depth, lines.shape[1]
        packed[_HEADER:].reshape(size, -1)[: len(lines), : lines.shape[1]] = lines
        self.graphs.run(packed, size, eager)

    def dummy_run(self, size: int, *, eager: bool = False) -> list[Tensor]:
        self.run(size, 0, np.zeros((size, 1), np.intp), eager)
        return [self.results(size)]

    def capture(self, size: int) -> None:
        self.graphs.capture(size)


class TreeBuilder:
    """The trees of one step are numbered by their order in its calls."""

    def __init__(self, buffers: Buffers, ranking: Ranking, graph_config: GraphConfig) -> None:
        table, trees, levels = buffers.drafts, buffers.limits.tree_rows, buffers.drafts.num_levels
        self._ranking, self._platform, self._depth = ranking, graph_config.platform, levels - 1
        growing = table.first_tree_entry + np.arange(trees * levels * NODES_PER_LEVEL)
        self._growing_entries = growing.reshape(trees, levels, -1)
        self._final_entries = growing[-1] + 1 + np.arange(trees * _NODES).reshape(trees, -1)
        columns = table.tokens, table.skips, table.num_skipped, table.parent_ranks
        self._growing = [each[growing[0] : growing[-1] + 1].view(trees, levels, -1) for each in columns]
        self._final = [each[growing[-1] + 1 :].view(trees, -1) for each in columns[:3]]
        self._chances = torch.zeros(self._growing_entries.shape, device=self._platform.device)
        self._chances[:, 0, 0] = 1  # Level 0 holds the root alone.
        self._shapes = torch.zeros((trees, 4, _NODES), dtype=torch.int32, device=self._platform.device)

        self._indices = to_device(np.arange(levels * NODES_PER_LEVEL), np.int64, self._platform)
        self._levels = self._indices // NODES_PER_LEVEL
        self._ones = to_device([(1 << count) - 1 for count in range(_NODES)], np.int64, self._platform)
        """A word with so many of its lowest bits set."""
        config, words = graph_config.up_to(trees), _HEADER + trees * MAX_WIDTH
        self._grower = _Launcher(
            CudaGraphRunner(self._grow, words, config), config, lambda n: self._chances[:n, 1]
        )
        self._pruner = _Launcher(
            CudaGraphRunner(self._prune, words, config), config, lambda n: self._shapes[:n]
        )
        self.launchers = self._grower, self._pruner

    def grow(self, depth: int, lines: Ints) -> Ints:
        """Adds the children of the best nodes at `depth`, whose candidates are in [trees, width] lines of the ranking.

        Returns the new level's entries of the draft table, the best first.
        """
        self._grower.run(len(lines), depth, lines)
        return self._growing_entries[: len(lines), depth + 1]

    def prune(self, num_trees: int, depth: int) -> tuple[Ints, Download]:
        """Returns the entries of each tree's drafts, the best first, and its shape on the way to the host.

        That is [trees, 4, nodes] with the root: tokens, parents, depths, and 1 for a node that has a chance.
        """
        self._pruner.run(num_trees, depth, np.zeros((0, 0), np.intp))
        return self._final_entries[:num_trees, 1:], Download(self._shapes[:num_trees], self._platform)

    def _grow(self, inputs: Tensor, size: int) -> None:
        """A level takes the places right after the `width` nodes of the level before it."""
        (depth, width), lines = inputs[:2].long().split(1), inputs[_HEADER : _HEADER + size * MAX_WIDTH]
        tokens, skips, num_skipped, parent_ranks = (each[:size] for each in self._growing)
        chances, ranks = self._chances[:size], self._indices[:NODES_PER_LEVEL]
        of_parents = (chances.index_select(1, depth)[:, 0] * (ranks < width))[:, :MAX_WIDTH, None]
        given_parents = self._ranking.chances.index_select(0, lines).view(size, MAX_WIDTH, -1)
        best, order = (of_parents * given_parents.nan_to_num().clamp(0, 1)).flatten(1).topk(NODES_PER_LEVEL)
        parents = torch.minimum(order // MAX_WIDTH, width - 1)
        between = width + ranks - parents - 1

        def inherited(column: Tensor) -> Tensor:
            return column.index_select(1, depth)[:, 0].gather(1, parents)

        level = (
            (chances, best),
            (tokens, self._ranking.tokens.index_select(0, lines).view(size, -1).gather(1, order)),
            (skips, (inherited(skips) << (between + 1)) | self._ones[between]),
            (num_skipped, (inherited(num_skipped) + between).int()),
            (parent_ranks, parents.int()),
        )
        child_depth = depth + 1
        for column, values in level:
            column.index_copy_(1, child_depth, values[:, None])

    def _prune(self, inputs: Tensor, size: int) -> None:
        tokens, _, _, parent_ranks = (each[:size].flatten(1) for each in self._growing)
        chances, order = (self._chances[:size].flatten(1) * (self._levels <= inputs[:1])).sort(
            dim=1, descending=True, stable=True
        )
        nodes = torch.empty_like(order).scatter_(1, order, self._indices.expand_as(order))
        order, own = order[:, :_NODES], self._indices[:_NODES]
        levels = self._levels[order]
        parents = nodes.gather(1, (levels - 1).clamp(min=0) * NODES_PER_LEVEL + parent_ranks.gather(1, order))
        depths = torch.maximum(levels, own.clamp(max=1))  # The filler of level 0 hangs from the root.

        # Each pass doubles how many of its ancestors a node sees, as bits that count back from its own place.
        reached, distances = parents, own - parents
        visible = self._ones[distances] ^ self._ones[(distances - 1).clamp(min=0)]
        for _ in range((self._depth - 1).bit_length()):
            visible = visible | (visible.gather(1, reached) << (own - reached))
            reached = reached.gather(1, reached)

        final_tokens, skips, num_skipped = (each[:size] for each in self._final)
        final_tokens[:], skips[:], num_skipped[:] = (
            tokens.gather(1, order),
            self._ones ^ visible,
            own - depths,
        )
        for line, values in enumerate((final_tokens, parents, depths, chances[:, :_NODES] > 0)):
            self._shapes[:size, line] = values
