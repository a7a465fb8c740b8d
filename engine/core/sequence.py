"""One reply in progress: its tokens, its gate and its place in the cache."""

from __future__ import annotations

import hashlib
import math
import struct
import time

from thinkgate.engine.core.draft_window import DraftWindow
from thinkgate.engine.protocol import EngineCoreRequest, Token
from thinkgate.grammar.gate import Gate
from thinkgate.grammar.matcher import Grammar

SETTINGS = struct.Struct("=8s2i6f")
"""What the sampler reads for each row: the noise key, top_k, the closer, temperature, top_p, min_p and penalties."""
RESAMPLE_TEMPERATURE = 0.7
_GREEDY_BELOW = 1e-5
NO_INDEX = -1


class Sequence:
    def __init__(
        self,
        request: EngineCoreRequest,
        gate: Gate,
        reasoning_end_token_id: int = -1,
        banned: tuple[int, ...] = (),
    ) -> None:
        """`reasoning_end_token_id` is fed in place of an end of turn, and `banned` tokens are never drawn."""
        options = request.sampling
        self.request = request
        self.arrived: float | None = time.monotonic()
        """Until it is first admitted."""
        self.tokens = list(request.prompt_token_ids)
        """The prompt and every committed token."""
        self.limit = len(request.prompt_token_ids) + request.max_tokens
        self.gate = gate
        self.window = DraftWindow(gate)

        self.req_index = NO_INDEX
        self.block_ids: list[int] = []
        self.block_hashes: list[bytes] = []
        """Of the blocks that have been offered to the prefix cache."""
        self.num_computed_tokens = 0
        """Positions whose KV the target has, or has been launched to compute."""
        self.num_draft_computed_tokens = 0
        """The same for a draft model, which may rest and catch up later."""

        self.grammar: Grammar | None = None
        self.checking = False
        """Its answer is finished, and the verdict on it is awaited."""
        self.answer = bytearray()
        self.withheld: list[Token] = []
        self.attempt = 0
        self.cached_tokens = self.discarded_tokens = self.drafted_tokens = 0
        self.reasoning_cut = gate.last.cut

        self.logprobs = options.logprobs
        self.bias = options.logit_bias + tuple((token, -math.inf) for token in banned)
        self.penalized = (
            options.repetition_penalty,
            options.presence_penalty,
            options.frequency_penalty,
        ) != (1, 0, 0)
        self.adjusted = self.penalized or bool(self.bias)
        self._reasoning_end_token_id = reasoning_end_token_id
        self.settings = self._settings()

    @property
    def room(self) -> int:
        """How many drafts could still be committed, beside the target's own token."""
        return self.limit - len(self.tokens) - 1

    def drop_window(self) -> None:
        self.window.discard()
        error, self.window = self.window.error, DraftWindow(self.gate)
        self.window.error = error

    def resample(self) -> None:
        """Go back to the end of reasoning, with fresh noise."""
        dropped = self.gate.restart_answer()
        del self.tokens[-dropped:], self.withheld[-dropped:]
        self.answer = bytearray(self.gate.last.answer)
        self.discarded_tokens += dropped
        self.attempt += 1
        self.checking = False
        self.settings = self._settings()

    def _settings(self) -> bytes:
        options = self.request.sampling
        key = hashlib.blake2b(
            repr((options.seed, options.choice, self.attempt)).encode(), digest_size=8
        ).digest()
        temperature = max(options.temperature, RESAMPLE_TEMPERATURE if self.attempt else 0)
        temperature = 0 if temperature < _GREEDY_BELOW else temperature
        top_k = min(max(options.top_k, 0), 2**31 - 1)
        filters = temperature, options.top_p, options.min_p
        penalties = options.repetition_penalty, options.presence_penalty, options.frequency_penalty
        return SETTINGS.pack(key, top_k, self._reasoning_end_token_id, *filters, *penalties)
