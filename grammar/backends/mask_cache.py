"""Keeps the masks of a grammar that is in heavy use, by the state of its automaton.

Building the automaton is Python's work, so it is paid for by the masks that the library computes: a grammar
that is used once never starts one, and one whose states never recur at most doubles its cost for a while.
"""

from __future__ import annotations

import pickle
from typing import NamedTuple

import numpy as np

from thinkgate.grammar.ir.automaton import Automaton, OutOfCredit, State
from thinkgate.grammar.matcher import Mask

_COLD_MASKS = 1_000
_CREDIT_PER_MASK = 16
_MAX_CREDIT = 5_000
"""In the automaton's units of work. It bounds the pause that one step can suffer."""
_MAX_DISTINCT_MASKS = 512
_BYTES_PER_UNIT = 100


class KnownMask(NamedTuple):
    """One mask in two forms that share their memory: bytes are quicker to test, and an array to copy."""

    bits: bytes
    words: Mask

    @classmethod
    def of(cls, bits: bytes) -> KnownMask:
        return cls(bits, np.frombuffer(bits, np.int32))


class MaskCache:
    def __init__(self, rules: bytes, spellings: list[bytes]) -> None:
        """`rules` is the pickled start rule, and `spellings` has each token's bytes as the rules see them."""
        self._rules, self._spellings = rules, spellings
        self.cold_masks = _COLD_MASKS
        """How many more masks the library computes before the cache starts."""
        self._automaton: Automaton | None = None
        self._distinct: dict[bytes, KnownMask] = {}
        self.size = len(rules)
        """An estimate, in bytes."""

    def locate(self, states: list[State], tokens: list[int]) -> State | None:
        """Extends `states`, which has the state before each of `tokens`, and returns the state after them all.

        A call stands for one mask that the cache did not have. None means that the automaton has not got that far.
        """
        if self.cold_masks:
            self.cold_masks -= 1
            return None
        if (automaton := self._automaton) is None:
            automaton = self._automaton = Automaton(pickle.loads(self._rules))
        work = automaton.work
        automaton.allowance = min(automaton.allowance + _CREDIT_PER_MASK, work + _MAX_CREDIT)
        self.size = (
            len(self._rules) + work * _BYTES_PER_UNIT + len(self._distinct) * len(self._spellings) // 8
        )
        if not states:
            states.append(automaton.start)
        state = states[-1]
        try:
            for index in range(len(states) - 1, len(tokens)):
                for byte in self._spellings[tokens[index]]:
                    state = state[byte]
                states.append(state)
        except OutOfCredit:
            return None
        return state

    def store(self, state: State, mask: Mask) -> KnownMask | None:
        if not state.is_known:
            return None
        bits = mask.tobytes()
        if bits not in self._distinct and len(self._distinct) < _MAX_DISTINCT_MASKS:
            self._distinct[bits] = KnownMask.of(bits)
        state.mask = known = self._distinct.get(bits)
        return known
