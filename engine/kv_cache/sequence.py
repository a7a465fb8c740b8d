"""What the cache needs of a sequence."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.protocol import EngineCoreRequest, Logprobs


class CachedSequence(Protocol):
    request: EngineCoreRequest
    row: int
    attempt: int
    prompt_logprobs: list[Logprobs] | None
    block_ids: list[int]
    """Of the full group. The cache writes this and `block_hashes`, and only reads the rest."""
    block_hashes: list[bytes]

    @property
    def length(self) -> int: ...

    @property
    def tokens(self) -> NDArray[np.int32]: ...

    @property
    def num_computed_tokens(self) -> int: ...
