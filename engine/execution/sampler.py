"""Draws tokens from a runner's hidden states. The target and the drafter each have one, with the same noise.

Every option is data in one upload, so every batch replays the same graphs. Only log-probabilities are worked
out after the graph, for the rows that asked.

The host receives samples as they were drawn. The sample table receives what a model should be fed, which
differs in one case: under a constraint an end of turn is fed as the end marker's first token. In reasoning
that is the token that the gate commits, and in an answer nothing follows it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.core.sequence import SETTINGS, Sequence
from thinkgate.engine.execution.buffers import NO_MASK, DeviceBuffers
from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner, GraphConfig
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.penalties import Penalties
from thinkgate.engine.execution.transfer import Download, to_device
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.reference.penalties import PenaltyMetadata
from thinkgate.engine.kernels.reference.sampling import SamplingMetadata
from thinkgate.engine.protocol import Logprobs
from thinkgate.reasoning.vocabulary import Vocabulary

MAX_ROWS = 256
"""Samples in one launch. Logits are the largest temporary, and this bounds them."""
MAX_LOGPROB_ROWS = 64
"""Of those, how many may ask for log-probabilities. Their logits outlive the graph."""
_LOWEST_LOGPROB = -9999.0

# The fields of a launch's upload, each with a value for every sample. Then come settings, and earlier drafts.
_HIDDEN, _POSITION, _SAMPLE_INDEX, _MASK, _PENALTY_INDEX, _RAW_INDEX, _SETTINGS = range(7)
_DRAFTS = _SETTINGS + SETTINGS.size // 4


class SampleRequest(NamedTuple):
    """Samples at consecutive places of one sequence's window."""

    sequence: Sequence
    line: int
    """The line of `ModelRunner.hidden` that predicts the first."""
    place: int
    """The first one's place in the window: 0 follows the last committed token."""
    masks: list[int]
    """A line of the mask table for each."""


class _LogprobRows(NamedTuple):
    indices: list[int]
    values: Download
    """[rows, 1 + alternatives]: the sample's own, then the highest."""
    ids: Download
    """[rows, alternatives]"""


@dataclass(frozen=True)
class Samples:
    """One `draw`'s results, on their way to the host."""

    tokens: Download
    logprobs: list[_LogprobRows]

    def wait_logprobs(self) -> dict[int, Logprobs]:
        """By index into `tokens`, for the sequences that asked."""
        return {
            index: Logprobs(values[0], list(zip(ids, values[1:], strict=True)))
            for indices, all_values, all_ids in self.logprobs
            for index, values, ids in zip(indices, all_values.wait(), all_ids.wait(), strict=True)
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
    ) -> None:
        self._runner, self._buffers, self._penalties = runner, buffers, penalties
        self._platform, device = graph_config.platform, graph_config.platform.device
        self._kernels, self._reports_logprobs = kernels_for(device), logprobs
        ends_turn = np.isin(np.arange(len(vocabulary)), vocabulary.end_of_turn)
        self._ends_turn = to_device(ends_turn, np.int8, self._platform).bool()
        self._drawn = torch.zeros(MAX_ROWS, dtype=torch.int32, device=device)
        raw_shape = (MAX_LOGPROB_ROWS if logprobs else 1, len(vocabulary))
        self._raw_logits = torch.empty(raw_shape, dtype=torch.float32, device=device)
        self._padding = np.full(_DRAFTS + buffers.limits.window, -1, np.int32)
        self._padding[:_MASK] = 0, 0, buffers.samples.padding_index
        self._padding[_SETTINGS:_DRAFTS] = 0
        self.replay = CudaGraphRunner(self._run, len(self._padding) * MAX_ROWS, graph_config)

    def sample(self, draws: list[SampleRequest]) -> Samples:
        """Launch. The results come in the order of `draws`, end to end."""
        self._buffers.masks.flush()
        self._penalties.update([draw.sequence for draw in draws if draw.sequence.adjusted])
        fields, parts, found = self._fields(draws), [], list[_LogprobRows]()
        asking, alternatives = self._asking(draws)
        first, count = 0, fields.shape[1]
        while first < count:
            end = min([first + MAX_ROWS, count, *asking[MAX_LOGPROB_ROWS : MAX_LOGPROB_ROWS + 1]])
            own, asking = [row for row in asking if row < end], [row for row in asking if row >= end]
            fields[_RAW_INDEX, own] = range(len(own))
            drawn = self._launch(fields[:, first:end])
            if own:
                found.append(self._logprobs(own, first, alternatives))
            parts.append(drawn.clone() if end < count else drawn)
            first = end
        return Samples(Download(torch.cat(parts) if parts[1:] else parts[0], self._platform), found)

    def sample_rows(self, count: int, *, eager: bool = False) -> Tensor:
        """For start-up: a token from each of the first `count` hidden states, at temperature 1."""
        fields = np.repeat(self._padding[:, None], count, 1)
        fields[_HIDDEN] = fields[_POSITION] = np.arange(count) % len(self._runner.hidden)
        fields[_SETTINGS:_DRAFTS] = np.frombuffer(
            SETTINGS.pack(b"start-up", 0, -1, 1, 1, 0, 1, 0, 0), np.int32
        )[:, None]
        return self._launch(fields, eager)

    def warm_up_logprobs(self) -> None:
        self._raw_logits.zero_()
        self._logprobs(list(range(len(self._raw_logits))), 0, 20)

    def _fields(self, draws: list[SampleRequest]) -> NDArray[np.int32]:
        """[fields, samples]"""
        index_of = self._buffers.samples.index_of
        counts = np.array([len(draw.masks) for draw in draws])
        starts = counts.cumsum() - counts
        table = np.repeat(self._padding[None], len(draws), 0)
        table[:, :_RAW_INDEX] = [
            (
                line,
                len(s.tokens) + place,
                index_of(s.req_index, place),
                NO_MASK,
                s.req_index if s.adjusted else -1,
            )
            for s, line, place, _ in draws
        ]
        settings = np.frombuffer(b"".join([draw.sequence.settings for draw in draws]), np.int32)
        table[:, _SETTINGS:_DRAFTS] = settings.reshape(len(draws), -1)
        fields = table.repeat(counts, axis=0).T
        fields[:_MASK] += np.arange(fields.shape[1]) - starts.repeat(counts)
        fields[_MASK] = [mask for draw in draws for mask in draw.masks]
        for (sequence, _, place, masks), start in zip(draws, starts.tolist(), strict=True):
            for index, token in enumerate(sequence.window.fed if sequence.penalized else ()):
                fields[_DRAFTS + index, start + max(index + 1 - place, 0) : start + len(masks)] = token
        return fields

    def _asking(self, draws: list[SampleRequest]) -> tuple[list[int], int]:
        """The samples that want log-probabilities, and the most alternatives that one wants."""
        rows: list[int] = []
        first = max_drafts = 0
        for sequence, _, _, masks in draws if self._reports_logprobs else ():
            if sequence.logprobs is not None:
                rows += range(first, first + len(masks))
                max_drafts = max(max_drafts, sequence.logprobs)
            first += len(masks)
        return rows, max_drafts

    def _launch(self, fields: NDArray[np.int32], eager: bool = False) -> Tensor:
        count = fields.shape[1]
        size = min(self.replay.padded(count), MAX_ROWS)
        packed = self._padding.repeat(size)
        packed.reshape(-1, size)[:, :count] = fields
        self.replay.run(packed, size, eager)
        return self._drawn[:count]

    def _logprobs(self, rows: list[int], first: int, alternatives: int) -> _LogprobRows:
        """Of the launch just made, which began at sample `first`."""
        platform = self._platform
        values = self._raw_logits[: len(rows)].log_softmax(-1)
        values = values.nan_to_num_(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)
        top = values.topk(min(alternatives, values.shape[1]))
        drawn = self._drawn.index_select(0, to_device([row - first for row in rows], np.int64, platform))
        both = torch.cat((values.gather(1, drawn.long()[:, None]), top.values), dim=1)
        return _LogprobRows(rows, Download(both, platform), Download(top.indices, platform))

    def _run(self, inputs: Tensor, size: int) -> None:
        fields = inputs[: len(self._padding) * size].view(-1, size)
        key_low, key_high, top_k, reasoning_end_token_id = fields[_SETTINGS : _SETTINGS + 4]
        temperature, top_p, min_p, *weights = fields[_SETTINGS + 4 : _DRAFTS].view(torch.float32)
        repetition, presence, frequency = weights
        penalties = PenaltyMetadata(
            *(fields[_PENALTY_INDEX], fields[_DRAFTS:], repetition, presence, frequency),
            *(self._penalties.counts, self._penalties.biases, fields[_RAW_INDEX], self._raw_logits),
        )
        rows = SamplingMetadata(
            *(key_low, key_high, fields[_POSITION], top_k, fields[_MASK]),
            *(temperature, top_p, min_p, self._buffers.masks.device),
        )
        logits = self._runner.model.logits(self._runner.hidden.index_select(0, fields[_HIDDEN]))
        drawn = self._kernels.sample(self._kernels.apply_penalties(logits, penalties), rows)
        self._drawn[:size] = drawn
        fed = torch.where(
            self._ends_turn.index_select(0, drawn) & (reasoning_end_token_id >= 0),
            reasoning_end_token_id,
            drawn,
        )
        self._buffers.samples.device.index_copy_(0, fields[_SAMPLE_INDEX].long(), fed)
