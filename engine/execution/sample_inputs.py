"""Packs what the sampling kernels read into one upload, and unpacks it on the device.

The target and the drafter share this, and so their noise. Every option is data, so every batch replays the same graphs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.execution.buffers import Buffers, DraftTable
from thinkgate.engine.execution.penalties import Penalties
from thinkgate.engine.kernels.reference.penalties import PenaltyMetadata
from thinkgate.engine.kernels.reference.sampling import MaskReport, SamplingMetadata
from thinkgate.engine.protocol import SamplingParams
from thinkgate.engine.state.batch import Ints
from thinkgate.engine.state.masks import NO_MASK
from thinkgate.engine.state.requests import NUM_PARAMS, pack_params

MAX_SAMPLES = 256
"""The most samples in one launch. Logits are the largest temporary, and this bounds them."""
MAX_LOGPROB_SAMPLES = 64
"""How many of those may ask for log-probabilities. Their logits outlive the graph."""

# The fields of an upload, each with a value for every sample. The drafts before a sample come last.
HIDDEN, POSITION, ENTRY, MASK, PENALTY_ROW, RAW_INDEX, PARAMS = range(7)
REASONING_END, _DRAFTS = PARAMS + 3, PARAMS + NUM_PARAMS
Fields = NDArray[np.int32]


class SamplePoints(NamedTuple):
    """Where to sample. Each array has one entry for each sample."""

    rows: Ints
    nodes: Ints
    """The node of the row's window that the sample follows. Penalties count the drafts up to it."""
    depths: Ints | int
    """How many drafts precede the sample, which decides its noise."""
    hidden: Ints
    """The index of the hidden state that predicts it."""
    masks: NDArray[np.integer] | int = NO_MASK
    entries: Ints | int = DraftTable.PADDING
    """Where in the draft table it goes."""


class SampleInputs:
    def __init__(self, buffers: Buffers, penalties: Penalties) -> None:
        self._buffers, self._penalties = buffers, penalties
        shape = (MAX_LOGPROB_SAMPLES, penalties.counts.shape[1])
        self.raw_logits = torch.empty(shape, dtype=torch.float32, device=penalties.counts.device)
        """The logits of the last launch's samples that asked for log-probabilities."""
        self.num_fields = _DRAFTS + buffers.limits.window_size
        self._padding = np.full((self.num_fields, 1), -1, np.int32)
        self._padding[:MASK, 0] = 0, 0, DraftTable.PADDING
        self._padding[PARAMS:_DRAFTS] = 0

    def pack(self, points: SamplePoints) -> Fields:
        """Returns [fields, samples]. The fields of drafts are left out if no penalty reads them."""
        table, rows = self._buffers.requests, points.rows
        self._buffers.flush_masks()
        adjusted = table.adjusts_logits[rows].nonzero()[0]
        fields = self.blank(len(rows), self.num_fields if adjusted.size else _DRAFTS)
        fields[HIDDEN], fields[POSITION] = points.hidden, table.lengths[rows] + points.depths
        fields[ENTRY], fields[MASK] = points.entries, points.masks
        fields[PARAMS:_DRAFTS] = table.params.take(rows, 0).T
        if adjusted.size:
            fields[PENALTY_ROW, adjusted] = rows = rows[adjusted]
            self._penalties.update(np.unique(rows))
            drafts = self._buffers.windows.ancestors(rows, points.nodes[adjusted])
            fields[_DRAFTS : _DRAFTS + len(drafts), adjusted] = drafts
        return fields

    def blank(self, count: int, num_fields: int | None = None) -> Fields:
        """Returns the fields of samples that change nothing."""
        return self._padding[:num_fields].repeat(count, 1)

    def dummies(self, count: int, num_states: int) -> Fields:
        """For start-up: a token from each of the first hidden states, at temperature 1."""
        fields = self.blank(count)
        fields[HIDDEN] = fields[POSITION] = np.arange(count) % num_states
        fields[PARAMS:_DRAFTS] = pack_params(SamplingParams())[:, None]
        return fields

    def pad(self, fields: Fields, size: int, num_fields: int = 0) -> Fields:
        if fields.shape[1] == size and len(fields) >= num_fields:
            return fields
        padded = self.blank(size, max(num_fields, len(fields)))
        padded[: len(fields), : fields.shape[1]] = fields
        return padded

    def view(self, inputs: Tensor, size: int) -> Tensor:
        """Returns an upload on the device as [fields, samples]."""
        return inputs[: self.num_fields * size].view(-1, size)

    def unpack(self, fields: Tensor, report: MaskReport | None = None) -> SamplingMetadata:
        key_low, key_high, top_k = fields[PARAMS:REASONING_END]
        floats = fields[REASONING_END + 1 : _DRAFTS].view(torch.float32)
        temperature, top_p, min_p, repetition, presence, frequency = floats
        penalties = PenaltyMetadata(
            table_indices=fields[PENALTY_ROW],
            drafts=fields[_DRAFTS:],
            repetition=repetition,
            presence=presence,
            frequency=frequency,
            counts=self._penalties.counts,
            biases=self._penalties.biases,
            raw_indices=fields[RAW_INDEX],
            raw=self.raw_logits,
        )
        return SamplingMetadata(
            key_low=key_low,
            key_high=key_high,
            positions=fields[POSITION],
            top_k=top_k,
            mask_indices=fields[MASK],
            temperature=temperature,
            top_p=top_p,
            min_p=min_p,
            masks=self._buffers.device_masks,
            penalties=penalties,
            report=report,
        )

    def publish(self, tokens: Tensor, fields: Tensor) -> None:
        """Writes the samples into the draft table."""
        self._buffers.drafts.tokens.index_copy_(0, fields[ENTRY].long(), tokens)
