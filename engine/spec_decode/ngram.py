"""Guesses that the text goes on as it did the last time that its latest tokens occurred, at any batch size."""

from __future__ import annotations

from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.spec_decode.base import DraftContext, Drafter
from thinkgate.engine.spec_decode.matching import Matches


class NgramDrafter(Drafter):
    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._matches = Matches(range(self._config.prompt_lookup_min, self._config.prompt_lookup_max + 1))

    def release(self, req_index: int) -> None:
        self._matches.release(req_index)

    def guess(self, sequence: Sequence, count: int) -> list[int]:
        return self._matches.current(sequence).extended(sequence.window.input_ids).continuation(count)
