"""Drafts with a quantized copy of the target, which reads the target's KV cache and has none of its own.

It never runs a prompt. It writes KV only from the last committed token on, and the target overwrites all of
that when it verifies the window, so the cache that stays, and the prefix cache, hold the target's values alone.
"""

from __future__ import annotations

from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.model_runner import ForwardRequest
from thinkgate.engine.spec_decode.autoregressive import AutoregressiveDrafter
from thinkgate.engine.spec_decode.base import TargetOutput


class SelfDrafter(AutoregressiveDrafter):
    def catch_up(self, rows: list[TargetOutput], length: int) -> bool:
        """Nothing can run before the samples are known: a rejected one would spoil the KV of an accepted draft."""
        return True

    def propose(self, committed: dict[Sequence, int], length: int) -> None:
        rows = {
            s: ForwardRequest(s.req_index, len(s.tokens) - 1, s.tokens[-1:])
            for s in committed
            if length and s.room > 0
        }
        ones = dict.fromkeys(rows, 1)
        self._launch(rows, ones)
        super().propose(ones, length)
