"""Each running request's token counts and logit biases, on the device, where the sampler's graph reads them.

The counts are those of committed tokens. The kernel adds the drafts before each sample, so a token is
penalized as it would be with no drafts.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.transfer import to_device
from thinkgate.engine.kernels.reference.penalties import IN_PROMPT, IN_REPLY

_MAX_COUNT = np.iinfo(np.int16).max


@dataclass
class _Counted:
    attempt: int
    length: int
    counts: Counter[int]


class Penalties:
    def __init__(self, max_requests: int, vocab_size: int, platform: Platform) -> None:
        self._platform = platform
        self.counts = torch.empty((max_requests, vocab_size), dtype=torch.int16, device=platform.device)
        self.biases = torch.empty((max_requests, vocab_size), dtype=torch.float32, device=platform.device)
        self._counted: dict[int, _Counted] = {}
        self._last_bias: tuple[object, NDArray[np.float64]] = None, np.empty((2, 0))
        """As it came, and as [token ids, values]. A request's choices share one, which may cover every token."""

    def update(self, sequences: Iterable[Sequence]) -> None:
        """Bring these requests' rows up to their committed tokens, in one upload. A bias is sent once."""
        changed: dict[int, int] = {}
        for sequence in sequences:
            counted = self._counted.get(sequence.req_index)
            touched: list[int] = []
            if counted is None or counted.attempt != sequence.attempt:
                counted = self._counted[sequence.req_index] = self._begin(sequence)
                touched += counted.counts
            fresh = sequence.tokens[counted.length :] if sequence.has_penalties else []
            counted.length += len(fresh)
            for token in fresh:
                counted.counts[token] += IN_REPLY
            first = sequence.req_index * self.counts.shape[1]
            changed |= {first + token: min(counted.counts[token], _MAX_COUNT) for token in touched + fresh}
        self._write(self.counts, changed, np.int16)

    def release(self, req_index: int) -> None:
        self._counted.pop(req_index, None)

    def warm_up(self) -> None:
        """CUDA loads each of torch's kernels at its first launch."""
        for table, dtype in ((self.counts, np.int16), (self.biases, np.float32)):
            self._write(table[0].zero_(), {0: 0}, dtype)

    def _begin(self, sequence: Sequence) -> _Counted:
        self.counts[sequence.req_index].zero_()
        biases, pairs = self.biases[sequence.req_index].zero_(), sequence.request.sampling.logit_bias
        if pairs:
            if pairs is not self._last_bias[0]:
                self._last_bias = pairs, np.fromiter(chain.from_iterable(pairs), np.float64).reshape(-1, 2).T
            token_ids, values = self._last_bias[1]
            self._upload(biases, token_ids, values, np.float32)
        self._write(biases, dict.fromkeys(sequence.banned, -math.inf), np.float32)
        prompt = sequence.request.prompt_token_ids if sequence.has_penalties else []
        return _Counted(sequence.attempt, len(prompt), Counter(dict.fromkeys(prompt, IN_PROMPT)))

    def _write(self, table: Tensor, values: dict[int, Any], dtype: type[np.generic]) -> None:
        if values:
            self._upload(table, list(values), list(values.values()), dtype)

    def _upload(self, table: Tensor, indices: ArrayLike, values: ArrayLike, dtype: type[np.generic]) -> None:
        platform = self._platform
        table.view(-1).index_copy_(
            0, to_device(indices, np.int64, platform), to_device(values, dtype, platform)
        )
