"""One model with what launches it, and its start-up: warming up, then capturing graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tqdm import tqdm

from thinkgate.engine.execution.buffers import Shape
from thinkgate.engine.execution.cuda_graphs import Launching, bucket_sizes
from thinkgate.engine.execution.model_runner import Row, Runner
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.sampler import MAX_ROWS, Sampler


@dataclass(frozen=True)
class ModelWorker:
    runner: Runner
    sampler: Sampler
    launching: Launching

    def forward(self, tokens: int, shape: Shape) -> None:
        """All in the padding block. A model with no paged cache skips padding, and runs one request at a time."""
        if self.runner.model.traits.paged:
            self.runner.forward([Row(0, 0, [0], [0])], size=tokens)
        else:
            count = min(tokens, shape.prefill_tokens, shape.max_model_len)
            self.runner.forward([Row(0, 0, [0] * count, [0] * count)])
        self.runner.model.release(0)


def warm_up(workers: Sequence[ModelWorker], shape: Shape, platform: Platform) -> int:
    """Run every kind of launch, so that none compiles later. Returns the scratch memory that serving needs.

    Graphs keep theirs in a pool, so it comes on top of that of the launches that no graph holds.
    """
    graph_bytes, eager_bytes = 0, 0
    for worker in workers:
        sizes = worker.launching.sizes or [
            size for size in bucket_sizes(2 * MAX_ROWS) if size <= shape.batch_tokens
        ]
        for size in sizes[:-1]:
            worker.forward(size, shape)
            worker.sampler.sample_rows(min(size, MAX_ROWS))
        bucketed = max(
            platform.scratch_bytes(partial(worker.forward, sizes[-1], shape)),
            platform.scratch_bytes(partial(_sample, worker.sampler, min(sizes[-1], MAX_ROWS))),
        )
        largest = platform.scratch_bytes(partial(worker.forward, shape.batch_tokens, shape))
        logprobs = platform.scratch_bytes(worker.sampler.warm_up_logprobs)
        graph_bytes = max(graph_bytes, bucketed * worker.launching.graphs)
        eager_bytes = max(eager_bytes, largest, logprobs, bucketed * (not worker.launching.graphs))
    return graph_bytes + eager_bytes


def capture_graphs(workers: Sequence[ModelWorker]) -> None:
    graphed = [worker for worker in workers if worker.launching.graphs]
    sizes = sorted({size for worker in graphed for size in worker.launching.sizes}, reverse=True)
    jobs = [(w.sampler.replay, size) for size in sizes if size <= MAX_ROWS for w in graphed]
    jobs += [(w.runner.replay, size) for size in sizes for w in graphed]
    # The largest first, so that the others fit into the memory that it leaves in the pool.
    for replay, size in tqdm(jobs, "Capturing CUDA graphs", disable=not jobs):
        replay.capture(size)


def _sample(sampler: Sampler, count: int) -> None:
    sampler.sample_rows(count)
