"""Drafts that need no model: prompt lookup and forced tokens, in place of any drafter's guesses or after them.

Each commit shows whether a match would have been right, drafted or not. So its chances are known for free, by
its length, and apart for thoughts and answers. It is drafted as far as those chances exceed the price.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Collection

from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.buffers import DeviceBuffers
from thinkgate.engine.protocol import Origin
from thinkgate.engine.spec_decode.base import SMALL_BATCH
from thinkgate.engine.spec_decode.calibration import Calibration
from thinkgate.engine.spec_decode.matching import Match, Matches
from thinkgate.engine.spec_decode.policy import DraftPolicy
from thinkgate.engine.spec_decode.step_cost import FIRST_DRAFTS

MAX_LOOKUP_TOKENS = 15
"""How far a lookup may take a window past the draft length."""
_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_FORCED_TOKENS_A_STEP = 0.3
_WORTH_A_WAIT = 0.2  # Tokens for each sequence.


class Lookup:
    def __init__(self, config: SpeculativeConfig, buffers: DeviceBuffers, policy: DraftPolicy) -> None:
        self._enabled, self._forcing = config.looks_up, config.forced_tokens
        self._masks, self._max_drafts, self._policy = buffers.masks, buffers.limits.max_drafts, policy
        self._matches = Matches(_SIZES)
        self._calibrations = [Calibration(size / (size + 5) for size in _SIZES) for _answering in range(2)]

    def observe(self, committed: dict[Sequence, int]) -> None:
        for sequence, count in committed.items() if self._serves(committed) else ():
            match, fresh = self._matches.last(sequence)
            guesses = match.continuation(count) if len(fresh) == count else []
            for index, (guess, token) in enumerate(zip(guesses, fresh, strict=False)):
                self._calibration(sequence).record(_level(match.length + index), guess == token)
                if guess != token:
                    break
            self._matches.current(sequence)

    def is_promising(self, sequences: list[Sequence]) -> bool:
        """Their next windows are likely to gain more than waiting for their samples costs."""
        if not self._serves(sequences):
            return False
        expected = 0.0
        for sequence in sequences:
            match, _ = self._matches.last(sequence)
            expected += sum(chance for _, chance in self._guesses(sequence, match, 1.0, self._max_drafts)[1:])
            expected += _FORCED_TOKENS_A_STEP * (self._forcing and sequence.gate.needs_grammar)
        return expected > _WORTH_A_WAIT * len(sequences)

    def draft_instead(self, committed: dict[Sequence, int], draft_length: int) -> dict[Sequence, int]:
        """Fill the windows where that is worth more than the drafter's guesses. Returns the other sequences."""
        if not self._serves(committed):
            return committed
        rival, others = max(self._policy.worth(draft_length), 0), {}
        for sequence, count in committed.items():
            guesses = self._guesses(sequence, self._matches.current(sequence), 1.0, self._room(sequence))
            worth = sum(chance - self._price(index) for index, (_, chance) in enumerate(guesses))
            if worth > rival and sequence.window.allows(guesses[0][0], self._masks):
                self._fill(sequence, 1.0)
            else:
                others[sequence] = count
        return others

    def draft_after(self, sequences: Collection[Sequence], chance: Callable[[Sequence], float]) -> None:
        """Lengthen the windows whose drafts are all on the host. `chance` is that those are all accepted."""
        for sequence in sequences if self._serves(sequences) else ():
            if not sequence.window.pending:
                self._fill(sequence, chance(sequence))

    def release(self, req_index: int) -> None:
        self._matches.release(req_index)

    def _serves(self, sequences: Collection[Sequence]) -> bool:
        return self._enabled and len(sequences) <= SMALL_BATCH

    def _price(self, draft_index: int) -> float:
        return self._policy.draft_price + (self._policy.late_surcharge if draft_index >= FIRST_DRAFTS else 0)

    def _room(self, sequence: Sequence) -> int:
        return min(self._max_drafts, sequence.max_drafts) - sequence.window.size

    def _calibration(self, sequence: Sequence) -> Calibration:
        return self._calibrations[sequence.gate.answering]

    def _guesses(
        self, sequence: Sequence, match: Match, chance: float, count: int
    ) -> list[tuple[int, float]]:
        """Those that are worth their price, each with the chance that it and all before it are accepted."""
        chances, guesses = self._calibration(sequence).chances, []
        for index, token in enumerate(match.continuation(max(count, 0))):
            chance *= chances[_level(match.length + index)]
            if chance <= self._price(sequence.window.size + index):
                break
            guesses.append((token, chance))
        return guesses

    def _fill(self, sequence: Sequence, chance: float) -> None:
        """Forced tokens and the match's, in turns, while either has any."""
        window, match, seen = sequence.window, self._matches.current(sequence), 0
        while window.is_open and self._room(sequence) > 0 and chance > self._price(window.size):
            size = window.size
            if self._forcing:
                window.push_forced(size + self._room(sequence), self._masks)
            match, seen = match.extended(window.input_ids[seen:]), window.size
            for token, after in self._guesses(sequence, match, chance, self._room(sequence)):
                if not window.allows(token, self._masks):
                    break
                window.push(token, Origin.DRAFTED, self._masks)
                chance = after
            if window.size == size:
                break


def _level(length: int) -> int:
    return bisect_right(_SIZES, length) - 1
