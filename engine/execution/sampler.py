"""Samples tokens from a runner's hidden states. The target and the drafter each have one, with the same noise.

Every option is data in one upload, so every batch replays the same graphs. Only log-probabilities are worked
out after the graph, for the samples that asked.

The host receives tokens as they were sampled. The sample table receives what a model should be fed, which
differs in one case: where an end of turn closes a thought, it is fed as the first token of the closing. In
reasoning that is the token that the gate commits, and in an answer nothing follows it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.core.draft_window import DraftWindow
from thinkgate.engine.core.sequence import PACKED_PARAMS, Sequence
from thinkgate.engine.execution.buffers import NO_MASK, DeviceBuffers
from thinkgate.engine.execution.confidence import rate
from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner, GraphConfig
from thinkgate.engine.execution.logprobs import LogprobBatch
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.penalties import Penalties
from thinkgate.engine.execution.transfer import Download, to_device
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.reference.penalties import PenaltyMetadata
from thinkgate.engine.kernels.reference.sampling import SamplingMetadata
from thinkgate.engine.protocol import Logprobs
from thinkgate.reasoning.vocabulary import Vocabulary

MAX_SAMPLES = 256
"""In one launch. Logits are the largest temporary, and this bounds them."""
MAX_LOGPROB_SAMPLES = 64
"""Of those, how many may ask for log-probabilities. Their logits outlive the graph."""

# The fields of a launch's upload, each with a value for every sample. Then come its params, and earlier drafts.
_HIDDEN, _POSITION, _SAMPLE_INDEX, _MASK, _PENALTY_INDEX, _RAW_INDEX, _PARAMS = range(7)
_DRAFTS = _PARAMS + PACKED_PARAMS.size // 4


class SampleRequest(NamedTuple):
    """Samples at consecutive draft indices of one window."""

    sequence: Sequence
    window: DraftWindow
    """The sequence has another by the time that they arrive, if it was preempted or aborted."""
    hidden_index: int
    """Of the state in `ModelRunner.hidden` that predicts the first."""
    draft_index: int
    """Of the first."""
    mask_indices: list[int]
    """One for each sample."""


@dataclass(frozen=True)
class Samples:
    """The results of one call of `sample`, on their way to the host."""

    _token_ids: Download | None
    _logprobs: list[tuple[list[int], LogprobBatch]] = field(default_factory=list)
    _confidence: Download | None = None

    def wait(self) -> list[int]:
        """In the order of the requests, end to end."""
        return self._token_ids.wait() if self._token_ids else []

    def wait_confidence(self) -> list[int]:
        """Of each, where the sampler rated them."""
        return self._confidence.wait() if self._confidence else []

    def wait_logprobs(self) -> dict[int, Logprobs]:
        """By index into those, for the samples that asked."""
        return {
            index: each
            for indices, batch in self._logprobs
            for index, each in zip(indices, batch.wait(), strict=True)
        }


class Sampler:
    def __init__(
        self,
        runner: ModelRunner,
        buffers: DeviceBuffers,
        penalties: Penalties,
        vocabulary: Vocabulary,
        graph_config: GraphConfig,
        *,
        logprobs: bool,
        max_rated: int = 0,
    ) -> None:
        """It reports its confidence in a launch of up to `max_rated` samples."""
        self._runner, self._buffers, self._penalties = runner, buffers, penalties
        self._platform, device = graph_config.platform, graph_config.platform.device
        self._kernels, self._reports_logprobs = kernels_for(device), logprobs
        ends_turn = np.isin(np.arange(len(vocabulary)), vocabulary.end_of_turn)
        self._ends_turn = to_device(ends_turn, np.int8, self._platform).bool()
        self._sampled = torch.zeros(MAX_SAMPLES, dtype=torch.int32, device=device)
        self._confidence = torch.zeros(max_rated, dtype=torch.uint8, device=device)
        raw_shape = (MAX_LOGPROB_SAMPLES if logprobs else 1, len(vocabulary))
        self._raw_logits = torch.empty(raw_shape, dtype=torch.float32, device=device)
        self.num_fields = _DRAFTS + buffers.limits.window_size
        self._padding = np.full(self.num_fields, -1, np.int32)
        self._padding[:_MASK] = 0, 0, buffers.samples.padding_index
        self._padding[_PARAMS:_DRAFTS] = 0
        self.graphs = CudaGraphRunner(self._run, self.num_fields * MAX_SAMPLES, graph_config)

    def sample(self, requests: list[SampleRequest]) -> Samples:
        """Launch, in as many parts as the limits ask for."""
        if not any(request.mask_indices for request in requests):
            return Samples(None)
        self._buffers.masks.flush()
        fields, parts, logprobs = self._pack(requests), [], []
        asking, alternatives = self._asking_logprobs(requests)
        first, count = 0, fields.shape[1]
        while first < count:
            end = min([first + MAX_SAMPLES, count, *asking[MAX_LOGPROB_SAMPLES : MAX_LOGPROB_SAMPLES + 1]])
            own, asking = [at for at in asking if at < end], [at for at in asking if at >= end]
            fields[_RAW_INDEX, own] = range(len(own))
            sampled = self._launch(fields[:, first:end])
            if own:
                chosen = self._select(sampled, [at - first for at in own])
                logprobs.append((own, self._logprobs(chosen, alternatives)))
            parts.append(sampled.clone() if end < count else sampled)
            first = end
        rated = Download(self._confidence[:count], self._platform) if count <= len(self._confidence) else None
        return Samples(Download(torch.cat(parts) if parts[1:] else parts[0], self._platform), logprobs, rated)

    def pack(self, requests: list[SampleRequest], size: int) -> NDArray[np.int32]:
        """The inputs of `sample_packed`, for a larger graph that holds it."""
        return self._pad(self._pack(requests), size)

    def score(self, hidden_index: int, token_ids: list[int], alternatives: int) -> list[Logprobs]:
        """Wait for the log-probabilities of given tokens, which the hidden states from `hidden_index` on predict."""
        batches = []
        for first in range(0, len(token_ids), MAX_LOGPROB_SAMPLES):
            chosen = token_ids[first : first + MAX_LOGPROB_SAMPLES]
            fields = np.repeat(self._padding[:, None], len(chosen), 1)
            fields[_RAW_INDEX] = np.arange(len(chosen))
            fields[_HIDDEN] = hidden_index + first + fields[_RAW_INDEX]
            self._launch(fields)
            batches.append(self._logprobs(to_device(chosen, np.int32, self._platform), alternatives))
        return [each for batch in batches for each in batch.wait()]

    def dummy_run(self, count: int, *, eager: bool = False) -> Tensor:
        return self._launch(self.pack_dummies(count).reshape(-1, count), eager)

    def pack_dummies(self, count: int) -> NDArray[np.int32]:
        """For start-up: a token from each of the first `count` hidden states, at temperature 1."""
        fields = np.repeat(self._padding[:, None], count, 1)
        fields[_HIDDEN] = fields[_POSITION] = np.arange(count) % len(self._runner.hidden)
        params = PACKED_PARAMS.pack(b"start-up", 0, -1, 1, 1, 0, 1, 0, 0)
        fields[_PARAMS:_DRAFTS] = np.frombuffer(params, np.int32)[:, None]
        return fields.ravel()

    def warm_up_logprobs(self) -> None:
        self._raw_logits.zero_()
        zeros = [0] * len(self._raw_logits)
        self._logprobs(self._select(self._sampled, zeros), 20)

    def _pack(self, requests: list[SampleRequest]) -> NDArray[np.int32]:
        """[fields, samples]"""
        self._penalties.update([each.sequence for each in requests if each.sequence.adjusts_logits])
        index_of = self._buffers.samples.index_of
        counts = np.array([len(request.mask_indices) for request in requests])
        starts = counts.cumsum() - counts
        firsts = np.repeat(self._padding[None], len(requests), 0)
        firsts[:, :_RAW_INDEX] = [
            (
                hidden,
                len(s.tokens) + at,
                index_of(s.req_index, at),
                NO_MASK,
                s.req_index if s.adjusts_logits else -1,
            )
            for s, _, hidden, at, _ in requests
        ]
        params = np.frombuffer(b"".join([request.sequence.packed_params for request in requests]), np.int32)
        firsts[:, _PARAMS:_DRAFTS] = params.reshape(len(requests), -1)
        fields = firsts.repeat(counts, axis=0).T
        fields[:_MASK] += np.arange(fields.shape[1]) - starts.repeat(counts)
        fields[_MASK] = [index for request in requests for index in request.mask_indices]
        for (sequence, window, _, at, masks), start in zip(requests, starts.tolist(), strict=True):
            # Each sample is penalized for the drafts before it.
            for index, token in enumerate(window.input_ids if sequence.has_penalties else ()):
                fields[_DRAFTS + index, start + max(index + 1 - at, 0) : start + len(masks)] = token
        return fields

    def _asking_logprobs(self, requests: list[SampleRequest]) -> tuple[list[int], int]:
        """The samples that want log-probabilities, and the most alternatives that one wants."""
        indices: list[int] = []
        first = alternatives = 0
        for sequence, _, _, _, masks in requests if self._reports_logprobs else ():
            if sequence.logprobs is not None:
                indices += range(first, first + len(masks))
                alternatives = max(alternatives, sequence.logprobs)
            first += len(masks)
        return indices, alternatives

    def _launch(self, fields: NDArray[np.int32], eager: bool = False) -> Tensor:
        size = min(self.graphs.padded(fields.shape[1]), MAX_SAMPLES)
        self.graphs.run(self._pad(fields, size), size, eager)
        return self._sampled[: fields.shape[1]]

    def _pad(self, fields: NDArray[np.int32], size: int) -> NDArray[np.int32]:
        packed = self._padding.repeat(size)
        packed.reshape(-1, size)[:, : fields.shape[1]] = fields
        return packed

    def _logprobs(self, chosen: Tensor, alternatives: int) -> LogprobBatch:
        """From the raw logits of the launch just made. `chosen` is [samples]."""
        return LogprobBatch(self._raw_logits[: len(chosen)], chosen, alternatives, self._platform)

    def _select(self, tensor: Tensor, indices: list[int]) -> Tensor:
        return tensor.index_select(0, to_device(indices, np.int64, self._platform))

    def _run(self, inputs: Tensor, size: int) -> None:
        """What a graph holds."""
        self._sampled[:size] = self.sample_packed(inputs, size, rated=size <= len(self._confidence))

    def sample_packed(self, inputs: Tensor, size: int, rated: bool = False) -> Tensor:
        fields = inputs[: self.num_fields * size].view(-1, size)
        sampled = self.sample_logits(self._runner.model.logits(self.states(fields)), fields, rated)
        self.publish(sampled, fields)
        return sampled

    def states(self, fields: Tensor) -> Tensor:
        """Here and below, `fields` is [fields, samples] of an upload."""
        return self._runner.hidden.index_select(0, fields[_HIDDEN])

    def sample_logits(self, logits: Tensor, fields: Tensor, rated: bool = False) -> Tensor:
        key_low, key_high, top_k = fields[_PARAMS : _PARAMS + 3]
        temperature, top_p, min_p, repetition, presence, frequency = fields[_PARAMS + 4 : _DRAFTS].view(
            torch.float32
        )
        penalties = PenaltyMetadata(
            *(fields[_PENALTY_INDEX], fields[_DRAFTS:], repetition, presence, frequency),
            *(self._penalties.counts, self._penalties.biases, fields[_RAW_INDEX], self._raw_logits),
        )
        sampling = SamplingMetadata(
            *(key_low, key_high, fields[_POSITION], top_k, fields[_MASK]),
            *(temperature, top_p, min_p, self._buffers.masks.device),
        )
        logits = self._kernels.apply_penalties(logits, penalties)
        sampled = self._kernels.sample(logits, sampling)
        if rated:
            self._confidence[: len(logits)] = rate(
                logits, sampled, lambda rival: self._kernels.sample(rival, sampling)
            )
        return sampled

    def publish(self, sampled: Tensor, fields: Tensor) -> None:
        """To the sample table, as a model should be fed them."""
        reasoning_end = fields[_PARAMS + 3]
        input_ids = torch.where(
            self._ends_turn.index_select(0, sampled) & (reasoning_end >= 0), reasoning_end, sampled
        )
        self._buffers.samples.device.index_copy_(0, fields[_SAMPLE_INDEX].long(), input_ids)
