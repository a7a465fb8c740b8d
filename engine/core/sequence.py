"""One reply in progress. Its fields are grouped by the one class that writes them."""

from __future__ import annotations

import hashlib
import struct
import time
from concurrent.futures import Future
from enum import Enum, auto

from thinkgate.engine.core.draft_window import DraftWindow
from thinkgate.engine.protocol import EngineCoreOutput, EngineCoreRequest, Logprobs, Token
from thinkgate.grammar.gate import Gate
from thinkgate.grammar.matcher import Grammar

PACKED_PARAMS = struct.Struct("=8s2i6f")
"""What the sampler reads: the noise key, top_k, the reasoning end token, temperature, top_p, min_p and penalties."""
RESAMPLE_TEMPERATURE = 0.7
_GREEDY_BELOW = 1e-5
NO_INDEX = -1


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
        params = request.sampling
        self.request = request
        self.arrival_time = time.monotonic()
        self.max_length = len(request.prompt_token_ids) + request.max_tokens
        self.gate = gate
        self.logprobs = params.logprobs
        self.banned = banned
        self._penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        self.has_penalties = self._penalties != (1, 0, 0)
        self.adjusts_logits = self.has_penalties or bool(params.logit_bias or banned)
        self._reasoning_end_token_id = reasoning_end_token_id

        # Written by the methods below.
        self.tokens = list(request.prompt_token_ids)
        """The prompt and every committed token."""
        self.window = DraftWindow(gate)
        self.attempt = 0
        self.num_drafted_tokens = self.num_accepted_tokens = self.num_discarded_tokens = 0
        self.packed_params = self._pack_params()

        # Written by the scheduler.
        self.status = SequenceStatus.WAITING
        self.req_index = NO_INDEX
        """Its row of the block table, and of every other table by request, while it holds blocks."""
        self.block_ids: list[int] = []
        self.block_hashes: list[bytes] = []
        """Of the blocks that have been offered to the prefix cache."""
        self.num_computed_tokens = 0
        """Committed tokens whose KV the target has, or has been launched to compute."""
        self.num_draft_computed_tokens = 0
        """The same for a draft model, which may rest and catch up later."""
        self.num_cached_tokens = 0

        # Written by the request manager.
        self.compiling: Future[Grammar] | None = None
        self.grammar: Grammar | None = None
        self.held_output: EngineCoreOutput | None = None
        """All of its output so far, while its constraint is compiling and may still be refused."""
        self.answer = bytearray()
        self.withheld: list[Token] = []
        """Committed, and not sent before final validation."""
        self.prompt_logprobs: list[Logprobs] | None = None if params.prompt_logprobs is None else []
        """Those gathered so far, until all are sent."""

    @property
    def is_running(self) -> bool:
        return self.status is SequenceStatus.RUNNING

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt_token_ids)

    @property
    def max_drafts(self) -> int:
        """How many could still be committed, beside the target's own token."""
        return self.max_length - len(self.tokens) - 1

    def append(self, token_ids: list[int]) -> None:
        """These are what its window committed."""
        self.tokens += token_ids
        self.num_drafted_tokens += self.window.num_drafts
        self.num_accepted_tokens += len(self.window.origins)
        self.window = DraftWindow(self.gate)

    def discard_window(self) -> None:
        self.window.discard()
        self.window = DraftWindow(self.gate, self.window.error)

    def restart_answer(self) -> int:
        """Go back to the end of reasoning, with fresh noise. Says how many tokens that drops."""
        dropped = self.gate.restart_answer()
        del self.tokens[-dropped:]
        self.num_discarded_tokens += dropped
        self.attempt += 1
        self.packed_params = self._pack_params()
        return dropped

    def _pack_params(self) -> bytes:
        params = self.request.sampling
        key = hashlib.blake2b(
            repr((params.seed, params.choice, self.attempt)).encode(), digest_size=8
        ).digest()
        temperature = max(params.temperature, RESAMPLE_TEMPERATURE if self.attempt else 0)
        temperature = 0 if temperature < _GREEDY_BELOW else temperature
        top_k = min(max(params.top_k, 0), 2**31 - 1)
        filters = temperature, params.top_p, params.min_p
        return PACKED_PARAMS.pack(key, top_k, self._reasoning_end_token_id, *filters, *self._penalties)
