"""Draws tokens from a runner's hidden states. The target and the drafter each have one, with the same noise.

The host receives samples as they were drawn. The sample table receives what a model should be fed, which
differs in one case: under a constraint an end of turn is fed as the end marker's first token. In reasoning
that is the token that the gate commits, and in an answer nothing follows it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.graphs import Launching, Replay
from engine.kernels.sampling_twin import SampleRows
from engine.kernels.suite import kernels_for
from engine.messages import Logprobs
from engine.penalties import Penalties
from engine.runner import Runner
from engine.sequence import SETTINGS, Sequence
from engine.tables import NO_MASK, Tables
from engine.transfer import Download, to_device
from reasoning.vocabulary import Vocabulary

MAX_ROWS = 512
"""Samples in one launch. Logits are the largest temporary, and this bounds them."""
_MAX_ADJUSTED_ROWS = 128  # Penalties make several float32 copies of them.
_COLUMNS = 4 + SETTINGS.size // 4
_LOWEST_LOGPROB = -9999.0


class Draw(NamedTuple):
    """Samples at consecutive places of one sequence's window."""

    sequence: Sequence
    line: int
    """The line of `Runner.hidden` that predicts the first."""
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
        runner: Runner,
        tables: Tables,
        penalties: Penalties,
        vocabulary: Vocabulary,
        launching: Launching,
    ) -> None:
        self._runner = runner
        self._tables = tables
        self._penalties = penalties
        self._device = device = launching.device
        self._sample = kernels_for(device).sample
        self._width = len(vocabulary)
        self._ends_turn = torch.zeros(self._width, dtype=torch.bool, device=device)
        self._ends_turn[list(vocabulary.end_of_turn)] = True
        self._drawn = torch.zeros(MAX_ROWS, dtype=torch.int32, device=device)
        self._replay = Replay(self._run, _COLUMNS * MAX_ROWS, launching)
        self._padding = np.array([0, 0, NO_MASK, tables.samples.spare_cell, 0, 0, 0, -1, 0, 0, 0], np.int32)

    @property
    def adjustment_bytes(self) -> int:
        """The float32 temporaries of penalties on a full launch."""
        return 6 * 4 * _MAX_ADJUSTED_ROWS * self._width

    def draw(self, draws: list[Draw], *, logprobs: bool = False) -> Samples:
        """Launch. The results come in the order of `draws`, end to end."""
        self._tables.masks.flush()
        columns = self._columns(draws)
        special = any(d.sequence.adjusted or (logprobs and d.sequence.logprobs is not None) for d in draws)
        rows = [(d.sequence, d.place + n) for d in draws for n in range(len(d.masks))] if special else []
        count, parts, found = columns.shape[1], [], list[_LogprobRows]()
        most = min(MAX_ROWS, _MAX_ADJUSTED_ROWS) if special else MAX_ROWS
        for first in range(0, count, most):
            chunk = columns[:, first : first + most]
            size = min(self._replay.padded(chunk.shape[1]), most)
            eager = partial(
                self._run_adjusted, rows[first : first + most], first, found if logprobs else None
            )
            self._replay.run(self._pad(chunk, size), size, eager if special else None)
            drawn = self._drawn[: chunk.shape[1]]
            parts.append(drawn.clone() if count > most else drawn)
        return Samples(Download(torch.cat(parts) if count > most else parts[0]), found)

    def warm_up(self, size: int, *, capture: bool) -> None:
        packed = self._pad(self._padding[:, None], size)
        (self._replay.capture if capture else self._replay.run)(packed, size)

    def _columns(self, draws: list[Draw]) -> NDArray[np.int32]:
        """[columns, samples]: hidden line, position, mask line, table cell, then the sequence's settings."""
        cell = self._tables.samples.cell
        counts = np.array([len(draw.masks) for draw in draws])
        firsts = [(line, len(s.tokens) + place, 0, cell(s.seat, place)) for s, line, place, _ in draws]
        settings = np.frombuffer(b"".join([draw.sequence.settings for draw in draws]), np.int32)
        table = np.concatenate((np.array(firsts, np.int32), settings.reshape(len(draws), -1)), axis=1)
        columns = table.repeat(counts, axis=0).T
        columns[:4] += np.arange(columns.shape[1]) - (counts.cumsum() - counts).repeat(counts)
        columns[2] = [mask for draw in draws for mask in draw.masks]
        return columns

    def _pad(self, columns: NDArray[np.int32], size: int) -> NDArray[np.int32]:
        packed = self._padding.repeat(size)
        packed.reshape(_COLUMNS, size)[:, : columns.shape[1]] = columns
        return packed

    def _run(self, inputs: Tensor, size: int) -> None:
        self._pick(self._logits(inputs, size), inputs, size)

    def _run_adjusted(
        self,
        rows: list[tuple[Sequence, int]],
        first: int,
        found: list[_LogprobRows] | None,
        inputs: Tensor,
        size: int,
    ) -> None:
        """`_run` with penalties, biases and log-probabilities, whose shapes no graph can hold."""
        logits = self._logits(inputs, size)
        self._pick(self._penalties.apply(logits, rows), inputs, size)
        asked = {n: s.logprobs for n, (s, _) in enumerate(rows) if s.logprobs is not None}
        if found is not None and asked:
            lines = to_device(list(asked), np.int64, self._device)
            values = (
                logits[lines].float().log_softmax(-1).nan_to_num(_LOWEST_LOGPROB).clamp(min=_LOWEST_LOGPROB)
            )
            top = values.topk(min(max(asked.values()), values.shape[1]))
            both = torch.cat((values.gather(1, self._drawn[lines].long()[:, None]), top.values), dim=1)
            found.append(_LogprobRows([first + n for n in asked], Download(both), Download(top.indices)))

    def _logits(self, inputs: Tensor, size: int) -> Tensor:
        logits = self._runner.model.logits(self._runner.hidden.index_select(0, inputs[:size]))
        # A draft's vocabulary may be padded differently. A negative amount trims it.
        missing = self._width - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits

    def _pick(self, logits: Tensor, inputs: Tensor, size: int) -> None:
        columns = inputs[: _COLUMNS * size].view(_COLUMNS, size)
        _, positions, masks, cells, key_low, key_high, top_k, closer = columns[:-3]
        temperature, top_p, min_p = columns[-3:].view(torch.float32)
        table = self._tables.masks.device
        drawn = self._sample(
            logits, SampleRows(key_low, key_high, positions, top_k, masks, temperature, top_p, min_p, table)
        )
        self._drawn[:size] = drawn
        fed = torch.where(self._ends_turn.index_select(0, drawn) & (closer >= 0), closer, drawn)
        self._tables.samples.device.index_copy_(0, cells.long(), fed)
