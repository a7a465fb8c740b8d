"""Runs a function of static buffers, through a CUDA graph where there is one for its size."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.execution.platform import Launch, Platform
from thinkgate.engine.execution.transfer import upload


@dataclass(frozen=True)
class GraphConfig:
    """How work is handed to the device."""

    platform: Platform
    largest: int
    """The largest batch that is ever launched."""
    sizes: tuple[int, ...] = ()
    """Batches are padded up to one of these. Larger ones run as they are."""
    graphs: bool = False
    overlap: bool = True
    """False waits for the device after every launch."""
    announce: Callable[[Launch], Launch] | None = None
    """Wraps the replay of the graph just captured, so that other ranks replay theirs with it."""

    def up_to(self, largest: int) -> GraphConfig:
        """Returns the same for launches that are never larger than this."""
        largest = min(largest, self.largest)
        sizes = (*(size for size in self.sizes if size < largest), largest) if self.sizes else ()
        return replace(self, largest=largest, sizes=sizes)


def bucket_sizes(largest: int) -> tuple[int, ...]:
    """Fine where weights bound the time and padding is free, then about four sizes to each doubling."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128]
    while sizes[-1] < largest:
        sizes.append(sizes[-1] + (1 << sizes[-1].bit_length() - 3))
    return tuple(sizes[: bisect_left(sizes, largest) + 1])


class CudaGraphRunner:
    """`function(inputs, size)` must leave its results in buffers that were allocated beforehand."""

    def __init__(
        self, function: Callable[[Tensor, int], None], words: int, graph_config: GraphConfig
    ) -> None:
        self.function = function
        self._graph_config = graph_config
        self.inputs = torch.zeros(words, dtype=torch.int32, device=graph_config.platform.device)
        self._graphs: dict[int, Launch] = {}

    def padded(self, count: int) -> int:
        sizes = self._graph_config.sizes
        return sizes[bisect_left(sizes, count)] if sizes and count <= sizes[-1] else count

    def run(self, packed: NDArray[np.int32], size: int, eager: bool = False) -> None:
        """One upload and one launch."""
        upload(packed, self.inputs[: len(packed)], self._graph_config.platform)
        self.launch(size, eager)

    def launch(self, size: int, eager: bool = False) -> None:
        if size in self._graphs and not eager:
            self._graphs[size]()
        else:
            self.function(self.inputs, size)
        if not self._graph_config.overlap:
            self._graph_config.platform.record_event()()

    def capture(self, size: int) -> None:
        """Only after a plain run of this size, since no kernel may compile in a capture."""
        replay = self._graph_config.platform.capture(lambda: self.function(self.inputs, size))
        announce = self._graph_config.announce
        self._graphs[size] = announce(replay) if announce else replay
