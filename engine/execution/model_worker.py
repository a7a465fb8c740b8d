"""One model with what launches it, and its start-up: warming up, then capturing graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor
from tqdm import tqdm

from thinkgate.engine.execution.buffers import BufferLimits
from thinkgate.engine.execution.cuda_graphs import GraphConfig, bucket_sizes
from thinkgate.engine.execution.model_runner import ForwardRequest, ModelRunner
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.sampler import MAX_SAMPLES, Sampler


class OwnGraphs(Protocol):
    """A drafter's launches beside those of its runner and its sampler."""

    def warm_up(self) -> tuple[int, int]:
        """Returns the scratch memory of its graphs, and that of its other launches."""

    def capture(self) -> None: ...

    def dummy_run(self, *, eager: bool = False) -> list[Tensor]:
        """Every kind of launch, for request index 0 at position 0. Returns what each left on the device."""


@dataclass(frozen=True)
class ModelWorker:
    runner: ModelRunner
    sampler: Sampler
    graph_config: GraphConfig
    own_graphs: OwnGraphs | None = None

    def forward(self, tokens: int, limits: BufferLimits) -> None:
        """All in the padding block. A model with no paged cache skips padding, and runs one request at a time."""
        if self.runner.model.traits.paged:
            self.runner.forward([ForwardRequest(0, 0, [0], state_indices=[0])], size=tokens)
        else:
            count = min(tokens, limits.prefill_tokens, limits.max_model_len)
            self.runner.forward([ForwardRequest(0, 0, [0] * count, state_indices=[0] * count)])
        self.runner.model.release(0)


def warm_up(workers: Sequence[ModelWorker], limits: BufferLimits, platform: Platform) -> int:
    """Run every kind of launch, so that none compiles later. Returns the scratch memory that serving needs.

    Graphs keep theirs in a pool, so it comes on top of that of the launches that no graph holds.
    """
    graph_bytes, eager_bytes = 0, 0
    for worker in workers:
        sizes = worker.graph_config.sizes or [
            size for size in bucket_sizes(2 * MAX_SAMPLES) if size <= limits.batch_tokens
        ]
        for size in sizes[:-1]:
            worker.forward(size, limits)
            worker.sampler.dummy_run(min(size, MAX_SAMPLES))
        bucketed = max(
            platform.scratch_bytes(partial(worker.forward, sizes[-1], limits)),
            platform.scratch_bytes(partial(_sample, worker.sampler, min(sizes[-1], MAX_SAMPLES))),
        )
        largest = platform.scratch_bytes(partial(worker.forward, limits.batch_tokens, limits))
        logprobs = platform.scratch_bytes(worker.sampler.warm_up_logprobs)
        own_graphs, own_eager = worker.own_graphs.warm_up() if worker.own_graphs else (0, 0)
        graph_bytes = max(graph_bytes, own_graphs, bucketed * worker.graph_config.graphs)
        eager_bytes = max(
            eager_bytes, own_eager, largest, logprobs, bucketed * (not worker.graph_config.graphs)
        )
    return graph_bytes + eager_bytes


def capture_graphs(workers: Sequence[ModelWorker]) -> None:
    graphed = [worker for worker in workers if worker.graph_config.graphs]
    sizes = sorted({size for worker in graphed for size in worker.graph_config.sizes}, reverse=True)
    jobs = [(w.sampler.graphs, size) for size in sizes if size <= MAX_SAMPLES for w in graphed]
    jobs += [(w.runner.graphs, size) for size in sizes for w in graphed]
    # The largest first, so that the others fit into the memory that it leaves in the pool.
    for own_graphs in filter(None, (worker.own_graphs for worker in workers)):
        own_graphs.capture()
    for graphs, size in tqdm(jobs, "Capturing CUDA graphs", disable=not jobs):
        graphs.capture(size)


def _sample(sampler: Sampler, count: int) -> None:
    sampler.dummy_run(count)
