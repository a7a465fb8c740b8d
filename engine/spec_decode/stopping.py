"""Ends a window where its drafter is unsure, and lets it run on where it is sure."""

from __future__ import annotations

from collections.abc import Iterable

from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.confidence import HANDICAPS
from thinkgate.engine.spec_decode.calibration import Calibration
from thinkgate.engine.spec_decode.policy import DraftPolicy

_PRIORS = (0.45, 0.7, 0.9, 0.97)
assert len(_PRIORS) == len(HANDICAPS) + 1


class Stopping:
    def __init__(self, policy: DraftPolicy) -> None:
        self._policy = policy
        self._by_confidence = Calibration(_PRIORS)
        self._overall = Calibration([0.8])
        self._rated: dict[Sequence, list[tuple[int, int]]] = {}
        """The draft index and the confidence of each guess in the present windows."""

    def add(self, sequence: Sequence, draft_index: int, confidence: int) -> None:
        self._rated.setdefault(sequence, []).append((draft_index, confidence))

    def observe(self, committed: dict[Sequence, int]) -> None:
        for sequence, guesses in self._rated.items():
            count = committed.get(sequence, 0)
            for draft_index, confidence in guesses:
                if draft_index < count:
                    self._by_confidence.record(confidence, draft_index < count - 1)
                    self._overall.record(0, draft_index < count - 1)
        self._rated.clear()

    def chance(self, sequence: Sequence) -> float | None:
        """That its whole window is accepted. None if nothing in it is rated."""
        if sequence not in self._rated:
            return None
        chance = self._overall.chances[0] ** len(sequence.window.pending)
        for _, confidence in self._rated[sequence]:
            chance *= self._by_confidence.chances[confidence]
        return chance

    def worth_a_round(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Those whose next guess is worth verifying, if together they pay for the drafter's forward."""
        usual, price, gains = self._overall.chances[0], self._policy.draft_price, {}
        for sequence in sequences:
            chance = self.chance(sequence)
            if (gain := usual * (1.0 if chance is None else chance) - price) > 0:
                gains[sequence] = gain
        return list(gains) if sum(gains.values()) > self._policy.round_price else []
