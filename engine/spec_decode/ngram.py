"""Guesses that the text goes on as it did the last time that its latest tokens occurred."""

from __future__ import annotations

from array import array
from itertools import cycle, islice

from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.buffers import DeviceBuffers
from thinkgate.engine.protocol import Origin
from thinkgate.engine.spec_decode.base import FORCING_ROWS, Drafter

_WIDTH = array("i").itemsize
_REACH = 32_768 * _WIDTH  # How far back to look, so that a step's cost is bounded.


class NgramDrafter(Drafter):
    def __init__(self, config: SpeculativeConfig, buffers: DeviceBuffers) -> None:
        self._config = config
        self._buffers = buffers
        self._texts: dict[int, tuple[int, bytearray]] = {}
        """By seat: the attempt, and its committed tokens as bytes, which C searches quickly."""

    def propose(self, committed: dict[Sequence, int], length: int) -> None:
        masks = self._buffers.masks
        forcing = self._config.forced_tokens and len(committed) <= FORCING_ROWS
        for sequence in committed if length else ():
            window, max_drafts = sequence.window, min(self._buffers.limits.max_drafts, sequence.room)
            window.asked = length
            if forcing:
                window.push_forced(max_drafts, masks)
            for token in self._look_up(sequence, min(length, max_drafts - len(window.fed))):
                if not window.push(token, Origin.DRAFTED, masks):
                    break
            if forcing:
                window.push_forced(max_drafts - len(window.fed), masks)

    def release(self, req_index: int) -> None:
        self._texts.pop(req_index, None)

    def _look_up(self, sequence: Sequence, count: int) -> list[int]:
        attempt, text = self._texts.get(sequence.req_index, (None, bytearray()))
        if attempt != sequence.attempt:
            text = bytearray()
            self._texts[sequence.req_index] = (sequence.attempt, text)
        text += array("i", sequence.tokens[len(text) // _WIDTH :] + sequence.window.fed)
        follows = None
        for size in range(self._config.prompt_lookup_min, self._config.prompt_lookup_max + 1):
            found = text.rfind(text[-size * _WIDTH :], max(len(text) - _REACH, 0), len(text) - _WIDTH)
            if found < 0 or found % _WIDTH:
                break
            follows = found + size * _WIDTH
        tokens = array("i", b"" if follows is None else text[follows : follows + count * _WIDTH])
        del text[len(sequence.tokens) * _WIDTH :]
        # A match close to the end is a repetition, which is likely to go on.
        return list(islice(cycle(tokens), count))
