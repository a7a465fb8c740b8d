"""How a slow step is told from a hung one: a forward pass counts the layers that it finishes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Progress:
    """The engine's thread advances it, and the heartbeat's thread reads it."""

    count: int = 0

    def advance(self) -> None:
        self.count += 1
