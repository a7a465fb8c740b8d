"""Finds the first stop string in a text that arrives in pieces, wherever the pieces are cut."""

from __future__ import annotations

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.found: str | None = None
        self._stops = stops
        self._keep_stop = keep_stop
        self._first_characters = {stop[0] for stop in stops}
        self._max_length = max(map(len, stops))
        self._held = ""

    def feed(self, piece: str, armed: bool = True) -> str:
        """The text that surely comes before any stop. One that ends while not `armed` does not count."""
        text, held = self._held + piece, len(self._held)
        starts = ((text.find(stop, max(0, held - len(stop) + 1)), stop) for stop in self._stops)
        spans = [(start + len(stop), start) for start, stop in starts if start >= 0] if armed else []
        if spans:
            end, start = min(spans)
            self.found, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        near_the_end = range(max(0, len(text) - self._max_length + 1), len(text))
        cut = next((at for at in near_the_end if self._begins_a_stop(text, at)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str, at: int) -> bool:
        if text[at] not in self._first_characters:
            return False
        tail = text[at:]
        return any(stop.startswith(tail) for stop in self._stops)
