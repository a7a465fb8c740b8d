"""Each running request's token counts and logit biases, on the device, where the sampler's graph reads them.

The counts are those of committed tokens. The kernel adds the drafts before each sample, so a token is
penalized as it would be with no drafts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.transfer import to_device
from thinkgate.engine.kernels.reference.penalties import IN_PROMPT, IN_REPLY

_MAX_COUNT = np.iinfo(np.int16).max


@dataclass
class _Counted:
    num_rewinds: int
    length: int
    counts: Counter[int]


class Penalties:
    def __init__(self, max_requests: int, vocab_size: int, platform: Platform) -> None:
        self._platform = platform
        self.counts = torch.empty((max_requests, vocab_size), dtype=torch.int16, device=platform.device)
        self.biases = torch.empty((max_requests, vocab_size), dtype=torch.float32, device=platform.device)
        self._counted: dict[int, _Counted] = {}

    def update(self, sequences: Iterable[Sequence]) -> None:
        """Bring these requests' rows up to their committed tokens, in one upload. A bias is sent once."""
        changed: dict[int, int] = {}
        for sequence in sequences:
            counted = self._counted.get(sequence.req_index)
            touched: list[int] = []
            if counted is None or counted.num_rewinds != sequence.num_rewinds:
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
        self._write(self.biases[sequence.req_index].zero_(), dict(sequence.logit_bias), np.float32)
        prompt = sequence.request.prompt_token_ids if sequence.has_penalties else []
        return _Counted(sequence.num_rewinds, len(prompt), Counter(dict.fromkeys(prompt, IN_PROMPT)))

    def _write(self, table: Tensor, values: dict[int, Any], dtype: type[np.generic]) -> None:
        if values:
            indices = to_device(list(values), np.int64, self._platform)
            table.view(-1).index_copy_(0, indices, to_device(list(values.values()), dtype, self._platform))
