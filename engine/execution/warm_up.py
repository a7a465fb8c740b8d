"""Runs every kind of launch before the first request, so that none compiles later, and then captures the graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from torch import Tensor
from tqdm import tqdm

from thinkgate.engine.execution.buffers import BufferLimits
from thinkgate.engine.execution.cuda_graphs import GraphConfig, bucket_sizes
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.state.batch import RowBatch

_LARGEST_EAGER_SIZE = 512


class Launcher(Protocol):
    """Something that launches one graph for each of its sizes."""

    @property
    def graph_config(self) -> GraphConfig: ...

    def dummy_run(self, size: int, *, eager: bool = False) -> list[Tensor]:
        """Launches on row 0 at place 0, and returns what that leaves on the device."""

    def capture(self, size: int) -> None: ...


@dataclass(frozen=True)
class Forwards:
    """A model's forward passes as a launcher. Until the cache is sized, they all write to the padding block."""

    runner: ModelRunner
    limits: BufferLimits

    @property
    def graph_config(self) -> GraphConfig:
        return self.runner.graph_config

    def dummy_run(self, size: int, *, eager: bool = False) -> list[Tensor]:
        """A model with no paged cache skips padding, and runs one request at a time."""
        paged = self.runner.model.traits.paged
        count = 1 if paged else min(size, self.limits.prefill_tokens, self.limits.max_model_len)
        batch, tokens = RowBatch.single(0, 0, count), np.zeros(count, np.int32)
        self.runner.forward(batch, tokens, eager=eager, size=size if paged else 0)
        self.runner.model.release(0)
        return [self.runner.hidden[:count]]

    def capture(self, size: int) -> None:
        self.runner.graphs.capture(size)


def warm_up(
    launchers: Sequence[Launcher], ungraphed: Sequence[Callable[[], object]], platform: Platform
) -> int:
    """Returns the scratch memory that serving needs. `ungraphed` is the largest work that no graph holds.

    Graphs keep their scratch memory in a pool, so it comes on top of that of the other launches.
    """
    graph_bytes, eager_bytes = 0, 0
    for launcher in launchers:
        config = launcher.graph_config
        *smaller, largest = config.sizes or _eager_sizes(config.largest)
        for size in smaller:
            launcher.dummy_run(size)
        scratch = platform.scratch_bytes(partial(launcher.dummy_run, largest))
        graph_bytes = max(graph_bytes, scratch * config.graphs)
        eager_bytes = max(eager_bytes, scratch * (not config.graphs))
    return graph_bytes + max([eager_bytes, *map(platform.scratch_bytes, ungraphed)])


def capture_graphs(launchers: Sequence[Launcher]) -> None:
    """Each one's largest goes first, so that the others fit into the memory that it leaves in the pool."""
    graphed = [launcher for launcher in launchers if launcher.graph_config.graphs]
    jobs = [(size, launcher) for launcher in graphed for size in reversed(launcher.graph_config.sizes)]
    for size, launcher in tqdm(jobs, "Capturing CUDA graphs", disable=not jobs):
        launcher.capture(size)


def _eager_sizes(largest: int) -> list[int]:
    return sorted({min(size, largest) for size in bucket_sizes(_LARGEST_EAGER_SIZE)})
