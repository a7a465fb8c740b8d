"""All that is particular to CUDA, behind one interface: graphs, events, pinned memory and memory queries.

Nothing else in a step calls `torch.cuda`, so tests can run the engine on a platform of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

Launch = Callable[[], None]


@dataclass(frozen=True)
class Memory:
    free: int
    total: int
    reserved: int
    """By torch, in this process."""


class Platform:
    """On its own, a CPU, where work is done by the time that its launch returns."""

    asynchronous = False
    """Launches are queued on a stream, and can be captured in graphs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def name(self) -> str:
        return str(self.device)

    @property
    def capturing(self) -> bool:
        return False

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Host memory for a copy that the host does not wait for. It is not reused while a copy is queued."""
        return torch.empty(shape, dtype=dtype)

    def record_event(self) -> Callable[[], None]:
        """Returns a wait for all that has been launched so far."""
        return lambda: None

    def capture(self, function: Launch) -> Launch:
        """Record what `function` launches, without running it, and return the replay.

        Graphs share one pool, so whatever a graph allocates is scratch that the next one may overwrite.
        """
        raise NotImplementedError("A CPU has no graphs.")

    def empty_cache(self) -> None:
        """Give back the memory that torch keeps for reuse, so that a lasting tensor pins no larger block."""

    def memory(self) -> Memory:
        host = psutil.virtual_memory()
        free = host.available
        with suppress(OSError, ValueError):  # A container's limit, if there is one.
            limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
        return Memory(int(free), host.total, 0)

    def scratch_bytes(self, work: Callable[[], object]) -> int:
        """Run `work`, and say how much memory it took for the while. A CPU plans for none."""
        work()
        return 0


class CudaPlatform(Platform):
    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._graph_pool: Any = None

    @property
    def name(self) -> str:
        return f"{self.device} ({torch.cuda.get_device_properties(self.device).name})"

    @property
    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def record_event(self) -> Callable[[], None]:
        return torch.cuda.current_stream(self.device).record_event().synchronize

    def capture(self, function: Launch) -> Launch:
        self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graph_pool, capture_error_mode="thread_local"):
            function()
        return graph.replay

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def memory(self) -> Memory:
        self.empty_cache()
        return Memory(*torch.cuda.mem_get_info(self.device), torch.cuda.memory_reserved(self.device))

    def scratch_bytes(self, work: Callable[[], object]) -> int:
        """As the allocator reserves it, with the gaps between tensors."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        peak = torch.cuda.max_memory_reserved(self.device)
        return peak - self.memory().reserved


def platform_for(device: torch.device) -> Platform:
    return Platform(device) if device.type == "cpu" else CudaPlatform(device)
