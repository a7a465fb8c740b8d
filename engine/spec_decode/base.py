"""What the step needs from a drafter."""

from __future__ import annotations

from typing import NamedTuple

from thinkgate.engine.core.sequence import Sequence

FORCED_TOKENS = 8
"""How far forced tokens may take a window past the draft length."""
FORCING_ROWS = 16
"""Asking a grammar for forced tokens costs as much as a mask. In a larger batch the host has no time for it."""


class TargetOutput(NamedTuple):
    """One row of the target's pass."""

    sequence: Sequence
    start: int
    """The position of its first token."""
    length: int
    line: int
    """Where it starts in the target's hidden states."""
    sampled: int
    """How many places were sampled. The samples are in the sample table, and not yet on the host."""


class Drafter:
    """On its own, the drafter that guesses nothing."""

    def catch_up(self, rows: list[TargetOutput], length: int) -> bool:
        """Launch what can be done before the samples are known. False if a backlog made it cost more."""
        return True

    def propose(self, committed: dict[Sequence, int], length: int) -> None:
        """Fill the windows of these sequences, which have just committed so many tokens each."""

    def collect(self) -> None:
        """Wait for drafts that are still on the device, and push them into their windows."""

    def release(self, req_index: int) -> None:
        """Forget the sequence that had this seat."""
