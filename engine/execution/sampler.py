"""Samples the target's tokens, which are the only ones ever committed.

A model is fed a token as it was sampled, but for one case: an end of turn that closes a thought is fed as the first
token of the closing. In reasoning that is the token that the gate commits, and in an answer nothing follows it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner
from thinkgate.engine.execution.logprobs import LogprobBatch
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.sample_inputs import (
    HIDDEN,
    MAX_LOGPROB_SAMPLES,
    MAX_SAMPLES,
    RAW_INDEX,
    REASONING_END,
    Fields,
    SampleInputs,
    SamplePoints,
)
from thinkgate.engine.execution.transfer import Download, to_device
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.reference.sampling import MaskReport
from thinkgate.engine.protocol import Logprobs
from thinkgate.engine.state.batch import Ints
from thinkgate.reasoning.vocabulary import Vocabulary

_SAMPLED, _FED, _UNMASKED, _ALLOWED, _NUM_RESULTS = range(5)


@dataclass(frozen=True)
class Samples:
    """The results of one call of `sample`, in the order of its points. Reading any of them waits for the device."""

    _parts: list[tuple[Download, int]]
    _logprobs: list[tuple[Ints, LogprobBatch]]

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self._results[_SAMPLED]

    @property
    def fed_tokens(self) -> NDArray[np.int32]:
        return self._results[_FED]

    @property
    def unmasked_tokens(self) -> NDArray[np.int32]:
        """Under a mask, the token that the model itself liked best."""
        return self._results[_UNMASKED]

    @property
    def allowed_logprobs(self) -> NDArray[np.float32]:
        """The model's own log-probability of all that the mask allowed, or 0 with no mask."""
        return self._results[_ALLOWED].view(np.float32)

    @cached_property
    def logprobs(self) -> dict[int, Logprobs]:
        """By index, for the samples that asked."""
        return {
            index: each
            for indices, batch in self._logprobs
            for index, each in zip(indices.tolist(), batch.wait(), strict=True)
        }

    @cached_property
    def _results(self) -> NDArray[np.int32]:
        parts = [part.wait().reshape(_NUM_RESULTS, -1)[:, :count] for part, count in self._parts]
        return np.concatenate(parts, 1) if parts else np.zeros((_NUM_RESULTS, 0), np.int32)


class Sampler:
    def __init__(
        self, runner: ModelRunner, buffers: Buffers, inputs: SampleInputs, vocabulary: Vocabulary
    ) -> None:
        self._runner, self._table, self._inputs = runner, buffers.requests, inputs
        self._platform, device = runner.graph_config.platform, runner.graph_config.platform.device
        self._kernels = kernels_for(device)
        ends_turn = np.isin(np.arange(len(vocabulary)), vocabulary.end_of_turn)
        self._ends_turn = to_device(ends_turn, np.int8, self._platform).bool()
        self._results = torch.zeros(_NUM_RESULTS * MAX_SAMPLES, dtype=torch.int32, device=device)
        self.graph_config = runner.graph_config.up_to(MAX_SAMPLES)
        self.graphs = CudaGraphRunner(self._run, inputs.num_fields * MAX_SAMPLES, self.graph_config)

    def sample(self, points: SamplePoints) -> Samples:
        """Launches the samples, in as many parts as the limits ask for."""
        count, parts, logprobs = len(points.rows), [], []
        fields, wanted = self._inputs.pack(points), self._table.logprobs[points.rows]
        first, asking = 0, (wanted >= 0).nonzero()[0]
        while first < count:
            end = min(
                [
                    first + self.graph_config.largest,
                    count,
                    *asking[MAX_LOGPROB_SAMPLES : MAX_LOGPROB_SAMPLES + 1],
                ]
            )
            if asking.size and asking[0] < end:
                own, asking = asking[asking < end], asking[asking >= end]
                fields[RAW_INDEX, own] = np.arange(len(own))
                results = self._launch(fields[:, first:end])
                chosen = results.index_select(0, to_device(own - first, np.int64, self._platform))
                logprobs.append((own, self._logprobs(chosen, int(wanted.max()))))
            else:
                results = self._launch(fields[:, first:end])
            parts.append((Download(results, self._platform), end - first))
            first = end
        return Samples(parts, logprobs)

    def score(self, hidden_index: int, token_ids: list[int], alternatives: int) -> list[Logprobs]:
        """Waits for the log-probabilities of given tokens, which the hidden states from `hidden_index` on predict."""
        batches = []
        size = min(MAX_LOGPROB_SAMPLES, self.graph_config.largest)
        for first in range(0, len(token_ids), size):
            chosen = token_ids[first : first + size]
            fields = self._inputs.blank(len(chosen))
            fields[RAW_INDEX] = np.arange(len(chosen))
            fields[HIDDEN] = hidden_index + first + fields[RAW_INDEX]
            self._launch(fields)
            batches.append(self._logprobs(to_device(chosen, np.int32, self._platform), alternatives))
        return [each for batch in batches for each in batch.wait()]

    def dummy_run(self, size: int, *, eager: bool = False) -> list[Tensor]:
        return [self._launch(self._inputs.dummies(size, len(self._runner.hidden)), eager)[:size]]

    def capture(self, size: int) -> None:
        self.graphs.capture(size)

    def warm_up_logprobs(self) -> None:
        self._inputs.raw_logits.zero_()
        zeros = to_device([0] * len(self._inputs.raw_logits), np.int64, self._platform)
        self._logprobs(self._results.index_select(0, zeros), 20)

    def _launch(self, fields: Fields, eager: bool = False) -> Tensor:
        size = self.graphs.padded(fields.shape[1])
        self.graphs.run(self._inputs.pad(fields, size).ravel(), size, eager)
        return self._results[: _NUM_RESULTS * size]

    def _logprobs(self, chosen: Tensor, alternatives: int) -> LogprobBatch:
        """Works from the raw logits of the launch just made. `chosen` is [samples]."""
        return LogprobBatch(self._inputs.raw_logits[: len(chosen)], chosen, alternatives, self._platform)

    def _run(self, inputs: Tensor, size: int) -> None:
        """This is what a graph holds."""
        fields, results = self._inputs.view(inputs, size), self._results[: _NUM_RESULTS * size].view(-1, size)
        logits = self._runner.model.logits(self._runner.hidden.index_select(0, fields[HIDDEN]))
        report = MaskReport(results[_ALLOWED].view(torch.float32), results[_UNMASKED])
        sampled = self._kernels.sample(logits, self._inputs.unpack(fields, report))
        reasoning_end = fields[REASONING_END]
        fed = torch.where(
            self._ends_turn.index_select(0, sampled) & (reasoning_end >= 0), reasoning_end, sampled
        )
        results[_SAMPLED], results[_FED] = sampled, fed
        self._inputs.publish(fed, fields)
