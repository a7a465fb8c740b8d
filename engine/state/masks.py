"""The token masks of the current windows. A mask that is filled for a draft serves again when the target samples."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.state.batch import Flags
from thinkgate.grammar.matcher import Mask

NO_MASK = -1


class MaskTable:
    def __init__(self, words: NDArray[np.int32]) -> None:
        """`words` is [masks, words of a mask], in memory that the device can read."""
        self.words = words
        self.num_used = 0
        self._bitmasks: list[Mask] = list(words)
        self._num_sent = 0
        self._shared: dict[int, tuple[int, Mask]] = {}
        """The index of each shared mask in use, by its id. Holding the mask keeps that id its own."""

    def allocate(self) -> tuple[int, Mask]:
        """Returns a mask's index, and the bitmask to fill."""
        index = self.num_used
        self.num_used = index + 1
        return index, self._bitmasks[index]

    def share(self, mask: Mask) -> int:
        """Returns the index of a mask that many matchers give out, which is copied and uploaded once a step."""
        if (found := self._shared.get(id(mask))) is None:
            index, bitmask = self.allocate()
            bitmask[:], found = mask, self._shared.setdefault(id(mask), (index, mask))
        return found[0]

    def allows(self, indices: NDArray[np.integer], tokens: NDArray[np.integer]) -> Flags:
        return (indices == NO_MASK) | (self.words[indices, tokens >> 5] >> (tokens & 31) & 1).astype(bool)

    def take_unsent(self) -> slice:
        unsent, self._num_sent = slice(self._num_sent, self.num_used), self.num_used
        return unsent

    def clear(self) -> None:
        """Call this only once the samples that read these masks have arrived, so that no upload is in flight."""
        self.num_used = self._num_sent = 0
        self._shared.clear()
