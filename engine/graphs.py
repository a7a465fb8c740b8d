"""Runs a function of static buffers, through a CUDA graph where there is one for its size.

A CPU runs the same function on the same buffers, padded if asked, so all that is left untested without a GPU
is the capture itself.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.transfer import upload

Launch = Callable[[], None]


@dataclass(frozen=True)
class Launching:
    """How work is handed to the device."""

    device: torch.device
    sizes: tuple[int, ...] = ()
    """Batches are padded up to one of these. Larger ones run as they are."""
    graph_pool: Any = None
    """The memory that all CUDA graphs share. None: no graphs."""
    overlap: bool = True
    """False waits for the device after every launch."""
    announce: Callable[[Launch], Launch] | None = None
    """Wraps the replay of the graph just captured, so that other ranks replay theirs with it."""


def bucket_sizes(largest: int) -> tuple[int, ...]:
    """Fine where weights bound the time and padding is free, then about four sizes to each doubling."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128]
    while sizes[-1] < largest:
        sizes.append(sizes[-1] + (1 << sizes[-1].bit_length() - 3))
    return tuple(sizes[: bisect_left(sizes, largest) + 1])


class Replay:
    """`function(inputs, size)` must leave its results in buffers that were allocated beforehand.

    Graphs share one pool, so whatever a graph allocates is scratch that the next one may overwrite.
    """

    def __init__(self, function: Callable[[Tensor, int], None], words: int, launching: Launching) -> None:
        self._function = function
        self._launching = launching
        self._inputs = torch.zeros(words, dtype=torch.int32, device=launching.device)
        self._graphs: dict[int, Launch] = {}

    def padded(self, count: int) -> int:
        sizes = self._launching.sizes
        return sizes[bisect_left(sizes, count)] if sizes and count <= sizes[-1] else count

    def run(
        self, packed: NDArray[np.int32], size: int, eager: Callable[[Tensor, int], None] | None = None
    ) -> None:
        """One upload and one launch. `eager` stands in for the function, for work that no graph holds."""
        upload(packed, self._inputs[: len(packed)])
        if eager is None and size in self._graphs:
            self._graphs[size]()
        else:
            (eager or self._function)(self._inputs, size)
        if not self._launching.overlap and self._inputs.is_cuda:
            torch.cuda.synchronize()

    def capture(self, packed: NDArray[np.int32], size: int) -> None:
        # Kernels are compiled and libraries set up by a plain run, since neither may happen in a capture.
        self.run(packed, size)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._launching.graph_pool, capture_error_mode="thread_local"):
            self._function(self._inputs, size)
        announce = self._launching.announce
        self._graphs[size] = announce(graph.replay) if announce else graph.replay
