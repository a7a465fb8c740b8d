"""All the rounds of a chain from one upload, for windows whose drafts the host need not see.

After the first round, each is a replay of one graph, which finds its inputs through a counter on the device.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from thinkgate.engine.execution.buffers import DraftTable
from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.sample_inputs import (
    ENTRY,
    MASK,
    MAX_SAMPLES,
    POSITION,
    Fields,
    SampleInputs,
    SamplePoints,
)
from thinkgate.engine.execution.transfer import Download
from thinkgate.engine.spec_decode.base import Candidates, Drafts
from thinkgate.engine.spec_decode.ranker import Ranker
from thinkgate.engine.state.batch import Ints, RowBatch


class DraftLoop(Ranker):
    """An upload has the first round's fields, a 1 for each real row, the counter, and the forwards' inputs."""

    def __init__(self, runner: ModelRunner, inputs: SampleInputs, max_rounds: int, largest: int) -> None:
        largest, self._max_rounds = min(largest, MAX_SAMPLES), max_rounds
        super().__init__(runner, inputs, 1, largest, largest + 1 + max_rounds * runner.num_words(largest))
        self._rounds = self._results.new_zeros(max_rounds * largest * 2)
        self._next_round = CudaGraphRunner(self._run_next_round, 0, self.graph_config)

    def propose_all(self, points: SamplePoints, places: Ints, rounds: int) -> Candidates:
        """`points` are those of the first round, whose drafts are fed at `places`."""
        count, size = len(places), self._graphs.padded(len(places))
        later = np.arange(rounds - 1)[:, None]
        # A head reads the state that predicted the first draft, and then each that it has just made.
        states = np.where(later, np.arange(count), points.hidden)
        batch = RowBatch.of(points.rows, places, np.ones_like(places))
        forwards = self._runner.pack_rounds(batch, ~(points.entries + later), size, states)
        download = Download(self._launch_all(self._inputs.pack(points), forwards, size), self._platform)

        def wait() -> Drafts:
            results = download.wait().reshape(rounds, 2, size)[:, :, :count]
            return results[:, 0].T, results[:, 1].view(np.float32).T

        return Candidates(rounds, wait, on_device=True)

    def dummy_run(self, size: int, *, eager: bool = False) -> list[Tensor]:
        forwards = self._runner.pack(RowBatch.single(0, 0, 1), np.zeros(1, np.int32), size)[None]
        self._runner.hidden[:size] = (
            1  # The forward overwrites these, and a second run must start from the same.
        )
        results = self._launch_all(self._inputs.dummies(size, size), forwards, size, eager)
        self._runner.model.release(0)
        return [results.view(2, 2, size)[:, 0]]

    def capture(self, size: int) -> None:
        super().capture(size)
        self._next_round.capture(size)

    def _launch_all(self, fields: Fields, forwards: Fields, size: int, eager: bool = False) -> Tensor:
        steps = np.zeros(size + 1, np.int32)
        steps[: fields.shape[1]] = fields[ENTRY] != DraftTable.PADDING
        parts = self._inputs.pad(fields, size, self._inputs.num_fields), steps, forwards
        self._graphs.run(np.concatenate(parts, axis=None), size, eager)
        for _ in forwards:
            self._next_round.launch(size, eager)
        return self._rounds[: (1 + len(forwards)) * 2 * size]

    def _run(self, inputs: Tensor, size: int) -> None:
        super()._run(inputs, size)
        self._rounds[: 2 * size].view(2, size)[:] = self._results[:size, :, 0].T

    def _run_next_round(self, _: Tensor, size: int) -> None:
        fields = self._inputs.view(self._graphs.inputs, size)
        lengths = [size, 1, self._max_rounds * self._runner.num_words(size)]
        steps, counter, forwards = self._graphs.inputs[fields.numel() :][: sum(lengths)].split(lengths)
        self._runner.graphs.function(forwards.view(self._max_rounds, -1).index_select(0, counter)[0], size)
        counter += 1
        fields[POSITION:MASK] += steps  # The position of the sample, and its entry in the draft table.
        tokens, chances = self._rank(self._runner.hidden[:size], fields)
        results = torch.stack([tokens[:, 0], chances.view(torch.int32)[:, 0]])
        self._rounds[: self._max_rounds * 2 * size].view(-1, 2, size).index_copy_(
            0, counter.long(), results[None]
        )
