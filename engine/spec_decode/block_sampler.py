"""Picks a block drafter's tokens, each with the target's noise at the position that it predicts.

One graph runs the blocks' forward and every pick, with no masks. A smaller one makes a single pick again, under
a mask or after another token. Picks lie by draft index and then by sequence, so that the token before a pick is
always one batch size back.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.buffers import NO_MASK, DeviceBuffers
from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner, bucket_sizes
from thinkgate.engine.execution.model_runner import ForwardRequest
from thinkgate.engine.execution.model_worker import ModelWorker
from thinkgate.engine.execution.sampler import MAX_SAMPLES, SampleRequest
from thinkgate.engine.execution.transfer import Download
from thinkgate.engine.models.heads.dflash import BlockModel


class Repick(NamedTuple):
    """The next draft of a sequence whose block has run."""

    sequence: Sequence
    column: int
    """Its place in that launch."""
    mask_index: int


@dataclass(frozen=True)
class Picks:
    """On their way to the host. The pick at draft index i of column c is at i * stride + c."""

    stride: int
    _token_ids: Download
    _confidence: Download | None

    def wait(self) -> list[int]:
        return self._token_ids.wait()

    def wait_confidence(self) -> list[float]:
        """Empty with no confidence head."""
        return self._confidence.wait() if self._confidence else []


class BlockSampler:
    def __init__(self, worker: ModelWorker, buffers: DeviceBuffers, num_drafts: int) -> None:
        self._runner, self._sampler, self._buffers = worker.runner, worker.sampler, buffers
        self._model, self._platform = cast(BlockModel, worker.runner.model), worker.graph_config.platform
        self.num_drafts, self._rows = num_drafts, self._model.block.first_draft_row + num_drafts
        most = buffers.limits.max_num_seqs
        self._sizes = (*bucket_sizes(most)[:-1], most)
        self._config = replace(worker.graph_config, sizes=self._sizes if worker.graph_config.sizes else ())
        # The length and the batch size of the last blocks. A graph's length is always `num_drafts`.
        self._length, self._size = num_drafts, 1
        self._first_states: list[int] = []
        """For each of them, the index of the hidden state that predicts its first draft."""

        device, picks = self._platform.device, most * num_drafts
        self._tokens = torch.zeros(most + picks, dtype=torch.int32, device=device)
        """The token before each sequence's first pick, and then the picks."""
        self._confidence = torch.zeros(picks, dtype=torch.float32, device=device)
        example = self._model.draft_logits(self._runner.hidden[:1])
        self._logits = example.new_empty(min(picks, MAX_SAMPLES), example.shape[1])
        """Of every pick, if they fit, so that a repick need not read the output matrix again."""

        words = self._sampler.num_fields + 3
        forward_words = len(self._pack_forward([ForwardRequest(0, 0, [0])], most))
        self._blocks = CudaGraphRunner(self._run_blocks, forward_words + words * picks, self._config)
        self._repicks = {
            stored: CudaGraphRunner(partial(self._run_repicks, stored), words * most, self._config)
            for stored in (False, True)
        }

    def launch(self, sequences: list[Sequence], length: int) -> Picks:
        """At least `length` picks for each. They also go to the sample table."""
        size = self._size = self._blocks.padded(len(sequences))
        length = self._length = self.num_drafts if self._config.sizes else length
        block, forwards, samples, start = self._model.block, [], [], 0
        for sequence in sequences:
            # Past a reply's limit it owns no blocks.
            tokens = [sequence.tokens[-1], *[block.mask_token] * min(self._rows - 1, sequence.max_drafts + 1)]
            forwards.append(ForwardRequest(sequence.req_index, len(sequence.tokens) - 1, tokens))
            samples.append(
                SampleRequest(sequence, sequence.window, start + block.first_draft_row, 0, [NO_MASK] * length)
            )
            start += len(tokens)
        self._first_states = [each.hidden_index for each in samples]
        self._launch_blocks(forwards, self._sampler.pack(samples, size * length), size)
        return self._download(size, size * length)

    def repick(self, repicks: list[Repick]) -> Picks:
        """One pick for each, which follows its window as that now stands."""
        stored = self._stores(self._size)
        size, samples = self._repicks[stored].padded(len(repicks)), []
        own = np.zeros((3, size), np.int32)
        for index, (sequence, column, mask_index) in enumerate(repicks):
            window = sequence.window
            hidden_index = self._first_states[column] + window.size
            samples.append(SampleRequest(sequence, window, hidden_index, window.size, [mask_index]))
            previous = (window.input_ids or sequence.tokens)[-1]
            own[:, index] = self._known(previous), window.size * self._size + column, mask_index
        self._buffers.masks.flush()
        self._repicks[stored].run(np.concatenate([own.ravel(), self._sampler.pack(samples, size)]), size)
        return self._download(size, size)

    def warm_up(self) -> tuple[int, int]:
        for size in self._sizes[:-1]:
            self.dummy_run(size)

        def largest() -> None:
            self.dummy_run(self._sizes[-1])

        scratch = self._platform.scratch_bytes(largest)
        return (scratch, 0) if self._config.graphs else (0, scratch)

    def capture(self) -> None:
        for size in reversed(self._sizes) if self._config.graphs else ():
            self._blocks.capture(size)
            self._repicks[False].capture(size)
            if self._stores(size):
                self._repicks[True].capture(size)

    def dummy_run(self, size: int = 1, *, eager: bool = False) -> list[Tensor]:
        self._length, count = self.num_drafts, size * self.num_drafts
        tokens = [self._model.block.mask_token] * min(self._rows, self._buffers.limits.max_model_len)
        self._launch_blocks([ForwardRequest(0, 0, tokens)], self._sampler.pack_dummies(count), size, eager)
        results = [self._runner.hidden[: len(tokens)].clone(), self._tokens[size : size + count].clone()]
        own = np.repeat(np.array([1, 0, NO_MASK], np.int32), size)
        for stored in dict.fromkeys((False, self._stores(size))):
            self._repicks[stored].run(np.concatenate([own, self._sampler.pack_dummies(size)]), size, eager)
            results.append(self._tokens[size : 2 * size].clone())
        return results

    def _launch_blocks(
        self, forwards: list[ForwardRequest], samples: NDArray[np.int32], size: int, eager: bool = False
    ) -> None:
        """`samples` is the sampler's upload, by sequence and then by draft index."""
        anchors = np.zeros(size, np.int32)
        anchors[: len(forwards)] = [self._known(each.token_ids[0]) for each in forwards]
        by_index = samples.reshape(-1, size, self._length).transpose(0, 2, 1).ravel()
        self._blocks.run(np.concatenate([anchors, by_index, self._pack_forward(forwards, size)]), size, eager)

    def _pack_forward(self, forwards: list[ForwardRequest], size: int) -> NDArray[np.int32]:
        return self._runner.pack(forwards, size * self._rows)

    def _known(self, token: int) -> int:
        """The target may sample a padding id that lies past the drafter's tables."""
        return min(token, self._model.traits.vocab_size - 1)

    def _stores(self, size: int) -> bool:
        return size * self._length <= len(self._logits)

    def _download(self, size: int, count: int) -> Picks:
        confidence = Download(self._confidence[:count], self._platform) if self._model.confidence else None
        return Picks(size, Download(self._tokens[size : size + count], self._platform), confidence)

    def _run_blocks(self, inputs: Tensor, size: int) -> None:
        """What the large graph holds."""
        model, tokens, count = self._model, self._tokens, size * self._length
        end = size + self._sampler.num_fields * count
        fields = inputs[size:end].view(-1, count)
        self._runner.graphs.function(inputs[end:], size * self._rows)
        states = self._sampler.states(fields)
        tokens[:size] = inputs[:size]
        # The output matrix is read once for as many draft indices as the bound on logits allows.
        at_once = max(MAX_SAMPLES // size, 1) * size
        for first in range(0, count, at_once):
            logits = model.draft_logits(states[first : first + at_once])
            if self._stores(size):
                self._logits[:count] = logits
            score = model.scorer(states[first : first + at_once], logits)
            step = size if model.sequential else len(logits)
            for row in range(0, len(logits), step):
                own = slice(first + row, first + row + step)
                scores = score(slice(row, row + step), tokens[own])
                tokens[size:][own] = self._sampler.sample_logits(scores, fields[:, own])
        self._sampler.publish(tokens[size : size + count], fields)
        if model.confidence:
            self._confidence[:count] = model.confidence(states, tokens[:count])

    def _run_repicks(self, stored: bool, inputs: Tensor, size: int) -> None:
        """What a small graph holds."""
        model, rows = self._model, inputs[: (3 + self._sampler.num_fields) * size].view(-1, size)
        (previous, stored_rows, mask_indices), fields = rows[:3], rows[3:]
        states = self._sampler.states(fields)
        logits = self._logits.index_select(0, stored_rows) if stored else model.draft_logits(states)
        if model.keeps_candidates:
            logits = _masked(logits, self._buffers.masks.device, mask_indices)
        scores = model.scorer(states, logits)(slice(None), previous)
        self._tokens[size : 2 * size] = self._sampler.sample_logits(scores, fields)
        if model.confidence:
            self._confidence[:size] = model.confidence(states, previous)


def _masked(logits: Tensor, masks: Tensor, mask_indices: Tensor) -> Tensor:
    """[rows, vocabulary], with -inf for what each row's bitmask forbids."""
    words = torch.where(mask_indices[:, None] < 0, -1, masks.index_select(0, mask_indices.clamp(min=0)))
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    forbidden = (words.view(torch.uint8)[:, :, None] & bits).flatten(1) == 0
    return logits.masked_fill(forbidden[:, : logits.shape[1]], -torch.inf)
