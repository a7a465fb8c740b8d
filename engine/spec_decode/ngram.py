"""Guesses that the text goes on as it did the last time that its latest tokens occurred."""

from __future__ import annotations

from array import array
from itertools import cycle, islice

from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.spec_decode.base import DraftContext, Drafter

_ID_BYTES = array("i").itemsize
_REACH = 32_768 * _ID_BYTES  # How far back to look, so that a step's cost is bounded.


class NgramDrafter(Drafter):
    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._texts: dict[int, tuple[int, bytearray]] = {}
        """By request index: the attempt, and its committed tokens as bytes, which C searches quickly."""

    def release(self, req_index: int) -> None:
        self._texts.pop(req_index, None)

    def guess(self, sequence: Sequence, count: int) -> list[int]:
        attempt, text = self._texts.get(sequence.req_index, (None, bytearray()))
        if attempt != sequence.attempt:
            text = bytearray()
            self._texts[sequence.req_index] = (sequence.attempt, text)
        text += array("i", sequence.tokens[len(text) // _ID_BYTES :] + sequence.window.input_ids)
        follows = None
        for size in range(self._config.prompt_lookup_min, self._config.prompt_lookup_max + 1):
            found = text.rfind(text[-size * _ID_BYTES :], max(len(text) - _REACH, 0), len(text) - _ID_BYTES)
            if found < 0 or found % _ID_BYTES:
                break
            follows = found + size * _ID_BYTES
        tokens = array("i", b"" if follows is None else text[follows : follows + count * _ID_BYTES])
        del text[len(sequence.tokens) * _ID_BYTES :]
        # A match close to the end is a repetition, which is likely to go on.
        return list(islice(cycle(tokens), count))
