"""One reply in progress. While it has a row, its tokens and lengths are in the request table."""

from __future__ import annotations

import time
from concurrent.futures import Future
from dataclasses import replace
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.core.reply import Reply
from thinkgate.engine.protocol import EngineCoreOutput, EngineCoreRequest, Logprobs
from thinkgate.engine.state.requests import NO_LOGPROBS, RequestTable, pack_params
from thinkgate.grammar.gate import Gate
from thinkgate.grammar.matcher import Grammar

RESAMPLE_TEMPERATURE = 0.7
NO_ROW = -1


class SequenceStatus(Enum):
    WAITING_FOR_GRAMMAR = auto()
    WAITING = auto()
    RUNNING = auto()
    PREEMPTED = auto()
    VALIDATING = auto()
    """Its answer is complete. It keeps its blocks in case final validation fails and it must resample."""
    VALIDATING_PREEMPTED = auto()
    FINISHED = auto()


class Sequence:
    def __init__(
        self,
        request: EngineCoreRequest,
        gate: Gate,
        reasoning_end_token_id: int = -1,
        banned: tuple[int, ...] = (),
    ) -> None:
        """`reasoning_end_token_id` is fed in place of an end of turn, and `banned` tokens are never sampled."""
        self.request = request
        self.arrival_time = time.monotonic()
        self.gate = gate
        """It may lag behind the tokens while the row is quiet. `RequestManager.commit` brings it up to date."""
        self.banned = banned
        self._reasoning_end_token_id = reasoning_end_token_id

        # The scheduler writes these.
        self.status = SequenceStatus.WAITING
        self.row = NO_ROW
        self.block_ids: list[int] = []
        self.block_hashes: list[bytes] = []
        """The hashes of the blocks that have been offered to the prefix cache."""
        self.num_cached_tokens = 0
        self._table: RequestTable | None = None
        self._tokens = np.array(request.prompt_token_ids, np.int32)
        self._draft_totals = [0, 0]

        # The request manager writes these. A change to the first three takes effect at `Scheduler.rewind`.
        self.max_length = len(request.prompt_token_ids) + request.max_tokens
        self.logprobs = request.sampling.logprobs
        self.attempt = 0
        self.reply = Reply(request, gate)
        self.compiling: Future[Grammar] | None = None
        self.grammar: Grammar | None = None
        self.held_output: EngineCoreOutput | None = None
        """All of its output so far, while its constraint is compiling and may still be refused."""
        self.prompt_logprobs: list[Logprobs] | None = None if request.sampling.prompt_logprobs is None else []
        """Those that have been gathered so far, until all are sent."""

    @property
    def is_running(self) -> bool:
        return self.status is SequenceStatus.RUNNING

    @property
    def length(self) -> int:
        return self._table.lengths.item(self.row) if self._table else len(self._tokens)

    @property
    def tokens(self) -> NDArray[np.int32]:
        """The prompt and every committed token."""
        return self._table.tokens[self.row, : self.length] if self._table else self._tokens

    @property
    def num_computed_tokens(self) -> int:
        return self._table.computed.item(self.row) if self._table else 0

    @property
    def draft_totals(self) -> list[int]:
        """How many drafts were verified, and how many of them were accepted."""
        return self._table.draft_totals[self.row].tolist() if self._table else self._draft_totals

    @property
    def adjusts_logits(self) -> bool:
        sampling = self.request.sampling
        return sampling.has_penalties or bool(sampling.logit_bias or self.banned)

    def take_row(self, table: RequestTable, row: int) -> None:
        self._table, self.row, sampling = table, row, self.request.sampling
        table.tokens[row, : len(self._tokens)], table.lengths[row] = self._tokens, len(self._tokens)
        table.max_lengths[row], table.draft_totals[row] = self.max_length, self._draft_totals
        if self.attempt:
            sampling = replace(sampling, temperature=max(sampling.temperature, RESAMPLE_TEMPERATURE))
        table.params[row] = pack_params(sampling, self.attempt, self._reasoning_end_token_id)
        table.adjusts_logits[row] = self.adjusts_logits
        table.logprobs[row] = NO_LOGPROBS if self.logprobs is None else self.logprobs

    def leave_row(self, length: int | None = None) -> None:
        """Keeps its tokens, or the first `length` of them."""
        self._tokens, self._draft_totals = self.tokens[:length].copy(), self.draft_totals
        self._table, self.row = None, NO_ROW
