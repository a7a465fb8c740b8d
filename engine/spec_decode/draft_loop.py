"""All the rounds of an autoregressive drafter in one upload and one CUDA graph, for windows that need no mask."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner
from thinkgate.engine.execution.model_runner import ForwardRequest
from thinkgate.engine.execution.model_worker import ModelWorker
from thinkgate.engine.execution.sampler import SampleRequest, Samples
from thinkgate.engine.execution.transfer import Download

# Each pair of a size and a length is a graph of many forwards. In a larger batch, a round's launches are hidden
# behind the round before it.
_MAX_SEQUENCES = 32
_MAX_LENGTH = 8


class DraftLoop:
    def __init__(self, worker: ModelWorker, lengths: Iterable[int]) -> None:
        """Only after the worker's own graphs have been captured, since it runs the same kernels."""
        self._runner, self._sampler, graph_config = worker.runner, worker.sampler, worker.graph_config
        self._platform = graph_config.platform
        self._sizes = [size for size in graph_config.sizes if size <= _MAX_SEQUENCES and graph_config.graphs]
        self._sampled = torch.zeros(
            _MAX_LENGTH, _MAX_SEQUENCES, dtype=torch.int32, device=self._platform.device
        )
        self._graphs: dict[int, CudaGraphRunner] = {}
        for length in lengths:
            if self._sizes and 1 < length <= _MAX_LENGTH:
                words = (2 * length - 1) * self._stride(_MAX_SEQUENCES)
                self._graphs[length] = CudaGraphRunner(partial(self._run, length), words, graph_config)
                for size in reversed(self._sizes):
                    self._graphs[length].capture(size)

    def serves(self, sequences: int, length: int) -> bool:
        return length in self._graphs and 0 < sequences <= self._sizes[-1]

    def launch(self, rounds: list[list[SampleRequest]], forwards: list[list[ForwardRequest]]) -> Samples:
        """Every round has one sample for each sequence, and a forward comes between two rounds."""
        graphs, count = self._graphs[len(rounds)], len(rounds[0])
        size = graphs.padded(count)
        parts = [self._sampler.pack(rounds[0], size)]
        for forward, samples in zip(forwards, rounds[1:], strict=True):
            parts += self._runner.pack(forward, size), self._sampler.pack(samples, size)
        packed = np.zeros((len(parts), self._stride(size)), np.int32)
        for row, part in zip(packed, parts, strict=True):
            row[: len(part)] = part
        graphs.run(packed.reshape(-1), size)
        return Samples(Download(self._sampled[: len(rounds), :count].flatten(), self._platform))

    def _stride(self, size: int) -> int:
        """The sampler's inputs are the longer. A kernel is compiled for the alignment of its pointers."""
        return -(-self._sampler.num_fields * size // 4) * 4

    def _run(self, length: int, inputs: Tensor, size: int) -> None:
        """What a graph holds."""
        stride = self._stride(size)
        for index in range(length):
            if index:
                self._runner.graphs.function(inputs[(2 * index - 1) * stride :], size)
            self._sampled[index, :size] = self._sampler.sample_packed(inputs[2 * index * stride :], size)
