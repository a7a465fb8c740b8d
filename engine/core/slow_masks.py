"""Fills the masks of slow grammars on other threads. A sequence whose mask is late sits the step out.

The matchers of one grammar share a lock, so all of them are lent and returned together: the engine's thread
never waits behind a mask. Each grammar has a thread of its own, so none waits behind another's either.
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from thinkgate.engine.core.sequence import Sequence
from thinkgate.grammar.gate import Gate
from thinkgate.grammar.matcher import Mask

GRACE_SECONDS = 0.003
"""How long a step waits for the masks that it has just started. Most masks of a slow grammar are quick."""

_Loans = list[tuple[Sequence, Gate]]
_Results = list[Mask | Exception | None]


class SlowMasks:
    def __init__(self, max_threads: int, call_soon: Callable[[Callable[[], None]], None]) -> None:
        """`call_soon` takes work for the engine's thread."""
        self._threads = ThreadPoolExecutor(max_threads, "masks", _yield_to_the_engine)
        self._call_soon = call_soon
        self._in_flight: dict[int, tuple[_Loans, Future[_Results]]] = {}

    def start(self, guided: Iterable[Sequence]) -> list[int]:
        """Call this while no window holds a draft, as after a commit. Returns the rows that should get none."""
        slow = [s for s in guided if s.grammar is not None and s.grammar.slow]
        by_grammar: dict[int, list[Sequence]] = defaultdict(list)
        for sequence in slow:
            by_grammar[id(sequence.grammar)].append(sequence)
        started = [
            self._lend(key, sequences)
            for key, sequences in by_grammar.items()
            if key not in self._in_flight and any(sequence.gate.lacks_mask for sequence in sequences)
        ]
        if started:
            wait(started, GRACE_SECONDS)
            self._collect()
        return [sequence.row for sequence in slow if sequence.gate.needs_grammar]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _lend(self, key: int, sequences: list[Sequence]) -> Future[_Results]:
        loans = [(sequence, sequence.gate.lend_matcher()) for sequence in sequences]
        future = self._threads.submit(_fill, loans)
        self._in_flight[key] = loans, future
        future.add_done_callback(lambda _: self._call_soon(self._collect))
        return future

    def _collect(self) -> None:
        for key in [key for key, (_, future) in self._in_flight.items() if future.done()]:
            loans, future = self._in_flight.pop(key)
            for (sequence, borrower), result in zip(loans, future.result(), strict=True):
                sequence.gate.take_back_matcher(borrower, result)


def _fill(loans: _Loans) -> _Results:
    results: _Results = []
    for sequence, borrower in loans:
        try:
            results.append(borrower.new_mask() if sequence.is_running and borrower.lacks_mask else None)
        except Exception as error:
            results.append(error)
    return results


def _yield_to_the_engine() -> None:
    if sys.platform == "linux":  # Elsewhere this would reach the whole process.
        os.nice(10)
