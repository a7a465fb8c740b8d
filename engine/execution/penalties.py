"""Each running request's token counts and logit biases, on the device, where the sampler's graph reads them.

The counts are those of committed tokens. The kernel adds the drafts before each sample, so a token is
penalized as it would be with no drafts.
"""

from __future__ import annotations

import math
from itertools import chain

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.transfer import to_device
from thinkgate.engine.kernels.reference.penalties import IN_PROMPT, IN_REPLY
from thinkgate.engine.protocol import EngineCoreRequest
from thinkgate.engine.state.batch import Ints, RowBatch
from thinkgate.engine.state.requests import RequestTable

_MAX_COUNT = np.iinfo(np.int16).max


class Penalties:
    def __init__(self, table: RequestTable, vocab_size: int, platform: Platform) -> None:
        self._table, self._platform, shape = table, platform, (len(table.lengths), vocab_size)
        self.counts = torch.empty(shape, dtype=torch.int16, device=platform.device)
        self.biases = torch.empty(shape, dtype=torch.float32, device=platform.device)
        self._host_counts = np.zeros(shape, np.int32)
        self._counted = np.zeros(shape[0], np.intp)
        """How many of each row's tokens are in its counts."""
        self._last_bias: tuple[object, NDArray[np.float64]] = None, np.empty((2, 0))
        """As it came, and as [token ids, values]. A request's choices share one, which may cover every token."""

    @torch.inference_mode()  # A rewind calls this between steps.
    def admit(self, row: int, request: EngineCoreRequest, banned: tuple[int, ...]) -> None:
        """Starts the row afresh, with its biases and its prompt."""
        counts, biases, pairs = (
            self.counts[row].zero_(),
            self.biases[row].zero_(),
            request.sampling.logit_bias,
        )
        if pairs:
            if pairs is not self._last_bias[0]:
                self._last_bias = pairs, np.fromiter(chain.from_iterable(pairs), np.float64).reshape(-1, 2).T
            token_ids, values = self._last_bias[1]
            self._write(biases, token_ids, values, np.float32)
        if banned:
            self._write(biases, banned, [-math.inf] * len(banned), np.float32)
        self._counted[row] = self._table.max_lengths[row]
        if request.sampling.has_penalties:
            prompt, self._counted[row] = np.unique(request.prompt_token_ids), len(request.prompt_token_ids)
            self._host_counts[row] = 0
            self._host_counts[row, prompt] = IN_PROMPT
            self._write(counts, prompt, self._host_counts[row, prompt], np.int16)

    def update(self, rows: Ints) -> None:
        """Brings these rows' counts up to their committed tokens, in one upload."""
        counted = self._counted[rows]
        fresh = RowBatch.of(rows, counted, np.maximum(self._table.lengths[rows] - counted, 0))
        if fresh.counts.any():
            self._counted[rows] = fresh.ends
            cells = fresh.flat[0] * self.counts.shape[1] + self._table.gather(fresh)
            np.add.at(self._host_counts.reshape(-1), cells, IN_REPLY)
            self._write(self.counts, cells, np.minimum(self._host_counts.take(cells), _MAX_COUNT), np.int16)

    def warm_up(self) -> None:
        """CUDA loads each of torch's kernels at its first launch."""
        for table, dtype in ((self.counts, np.int16), (self.biases, np.float32)):
            self._write(table[0].zero_(), [0], [0], dtype)

    def _write(self, table: Tensor, indices: ArrayLike, values: ArrayLike, dtype: type[np.generic]) -> None:
        platform = self._platform
        table.view(-1).index_copy_(
            0, to_device(indices, np.int64, platform), to_device(values, dtype, platform)
        )
