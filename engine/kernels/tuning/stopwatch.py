"""Times launches as serving runs them: replayed from a CUDA graph, with nothing of theirs in the GPU's L2 cache."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence

import torch

_MOST_COPIES = 16
_MOST_REPLAYS = 7
_ENOUGH_MICROSECONDS = 20_000  # Of one graph's replays. Longer launches vary less.


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cold_bytes = 2 * torch.cuda.get_device_properties(device).L2_cache_size
        self._filler = torch.zeros(self._cold_bytes // 4, dtype=torch.float32, device=device)

    def copies(self, bytes_read: int) -> int:
        """How many sets of operands a graph needs, so that it reads none of them from the cache."""
        return min(math.ceil(self._cold_bytes / max(bytes_read, 1)), _MOST_COPIES)

    def capture(self, launch: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """`launch` must have run once, since nothing may compile in a capture. The graph has a pool of its own."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            launch()
        return graph

    def microseconds(self, graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
        """The median of each. They take turns, so that a change in the GPU's clock affects them alike."""
        slowest = max(self._round(graphs))  # A first replay also uploads the graph.
        replays = min(math.ceil(_ENOUGH_MICROSECONDS / max(slowest, 1)), _MOST_REPLAYS)
        rounds = [self._round(graphs) for _ in range(replays)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def _round(self, graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in graphs]
        for graph, (start, end) in zip(graphs, events, strict=True):
            # Reading evicts the operands without leaving writes to be flushed, and the host gets ahead meanwhile.
            self._filler.sum()
            start.record()
            graph.replay()
            end.record()
        self.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in events]
