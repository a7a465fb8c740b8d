"""Each running request's tokens, lengths and sampling parameters. Only the scheduler writes them.

For every row in use, `computed <= lengths <= max_lengths`, and `lengths <= capacities` once its prompt has run.
"""

from __future__ import annotations

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.protocol import SamplingParams
from thinkgate.engine.state.batch import Ints, RowBatch

PACKED_PARAMS = struct.Struct("=8s2i6f")
"""What the sampler reads: the noise key, top_k, the reasoning end token, temperature, top_p, min_p and penalties."""
NUM_PARAMS = PACKED_PARAMS.size // 4
NO_LOGPROBS = -1
_GREEDY_BELOW = 1e-5


def pack_params(
    params: SamplingParams, attempt: int = 0, reasoning_end_token_id: int = -1
) -> NDArray[np.int32]:
    """Each attempt has noise of its own. The given token is fed in place of an end of turn."""
    key = hashlib.blake2b(repr((params.seed, params.choice, attempt)).encode(), digest_size=8).digest()
    temperature = 0 if params.temperature < _GREEDY_BELOW else params.temperature
    top_k = min(max(params.top_k, 0), 2**31 - 1)
    packed = PACKED_PARAMS.pack(
        key, top_k, reasoning_end_token_id, temperature, params.top_p, params.min_p, *params.penalties
    )
    return np.frombuffer(packed, np.int32)


class RequestTable:
    def __init__(self, num_rows: int, num_places: int) -> None:
        self.tokens = np.zeros((num_rows, num_places), np.int32)
        """The prompt and the committed tokens. The places after them belong to the row's window."""
        self.lengths = np.zeros(num_rows, np.intp)
        self.max_lengths = np.zeros(num_rows, np.intp)
        self.computed = np.zeros(num_rows, np.intp)
        """The committed tokens whose KV the target has, or has been launched to compute."""
        self.draft_computed = np.zeros(num_rows, np.intp)
        """The same for a draft model, which may rest and catch up later."""
        self.capacities = np.zeros(num_rows, np.intp)
        """The places that the row's KV blocks cover."""
        self.is_running = np.zeros(num_rows, np.bool_)
        self.epochs = np.zeros(num_rows, np.intp)
        """An epoch ends when its row is freed or cut back. Work that was launched in an earlier one is void."""
        self.params = np.zeros((num_rows, NUM_PARAMS), np.int32)
        self.adjusts_logits = np.zeros(num_rows, np.bool_)
        """The row has penalties, biases or banned tokens."""
        self.logprobs = np.full(num_rows, NO_LOGPROBS)
        """How many alternatives the row wants beside each token's log-probability."""
        self.draft_totals = np.zeros((num_rows, 2), np.intp)
        """How many of the row's drafts were verified, and how many were accepted."""
        self._cells = self.tokens.reshape(-1)

    def gather(self, batch: RowBatch, ahead: int = 0) -> NDArray[np.int32]:
        """Returns the tokens at a batch's places, or so many places `ahead` of them, end to end."""
        rows, places = batch.flat
        return self._cells.take(rows * self.tokens.shape[1] + (places + ahead))

    def read(self, rows: Ints, places: Ints) -> NDArray[np.int32]:
        """`places` has one line, of any shape, for each row."""
        return self._cells.take((places.T + rows * self.tokens.shape[1]).T)

    def write_after(self, rows: Ints, skipped: Ints | int, tokens: NDArray[np.integer]) -> None:
        """Puts [rows, count] tokens after the committed ones and `skipped` more, and commits nothing."""
        firsts = rows * self.tokens.shape[1] + self.lengths[rows] + skipped
        self._cells[firsts[:, None] + np.arange(tokens.shape[1])] = tokens
