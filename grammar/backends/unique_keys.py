"""Keeps a JSON answer from repeating a key where the model chooses the keys. No grammar can say that.

The grammar gives each key one serialization, so keys are compared as bytes. Where only a repeat could follow,
it is let through, and final validation refuses the answer.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from thinkgate.grammar.matcher import Mask, Matcher

_BETWEEN, _BEFORE_KEY, _IN_STRING, _IN_KEY = range(4)
_QUOTE, _BACKSLASH, _COMMA, _OPEN_OBJECT, _OPEN_ARRAY = b'"\\,{['
_STRUCTURE = re.compile(rb'[]["\\,{}]')


class _Level(NamedTuple):
    keys: frozenset[bytes] | None
    """None in an array."""
    outer: _Level | None


class _State(NamedTuple):
    place: int = _BETWEEN
    level: _Level | None = None
    key: bytes = b""
    escaped: bool = False
    suspects: frozenset[int] = frozenset()
    """Tokens that hold, between two quotes, the whole of some key that has been written."""


class KeyTokens:
    """The tokens that could end a key, indexed once for a vocabulary."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces
        self.structural = frozenset(token for token, piece in enumerate(pieces) if _STRUCTURE.search(piece))
        self.ending: dict[bytes, list[int]] = defaultdict(list)
        self.holding: dict[bytes, list[int]] = defaultdict(list)
        for token in self.structural:
            piece = pieces[token]
            quotes = [index for index, byte in enumerate(piece) if byte == _QUOTE]
            for end in quotes:
                self.ending[piece[:end]].append(token)
            for start, end in combinations(quotes, 2):
                self.holding[piece[start + 1 : end]].append(token)

    def advance(self, state: _State, token: int) -> tuple[_State, bool]:
        """The state after `token`, and whether it repeated a key."""
        place, level, key, escaped, suspects = state
        repeated = False
        for byte in self.pieces[token]:
            if place >= _IN_STRING and (escaped or byte != _QUOTE):
                escaped = byte == _BACKSLASH and not escaped
                key += bytes((byte,)) if place == _IN_KEY else b""
            elif place == _IN_KEY and level and level.keys is not None:
                repeated |= key in level.keys
                suspects = suspects.union(self.holding.get(key, ()))
                place, level, key = _BETWEEN, _Level(level.keys | {key}, level.outer), b""
            elif byte == _QUOTE:
                place = _IN_KEY if place == _BEFORE_KEY else _IN_STRING if place == _BETWEEN else _BETWEEN
            elif byte == _OPEN_OBJECT:
                place, level = _BEFORE_KEY, _Level(frozenset(), level)
            elif byte == _OPEN_ARRAY:
                level = _Level(None, level)
            elif byte == _COMMA and level and level.keys is not None:
                place = _BEFORE_KEY
            elif byte in b"]}" and level:
                place, level = _BETWEEN, level.outer
        return _State(place, level, key, escaped, suspects), repeated

    def repeating(self, state: _State) -> list[int]:
        candidates = list(state.suspects)
        if state.place == _IN_KEY and state.level and state.level.keys:
            for key in state.level.keys:
                if key.startswith(state.key):
                    candidates += self.ending.get(key[len(state.key) :], ())
        return [token for token in candidates if self.advance(state, token)[1]]


class UniqueKeys:
    __slots__ = ("_banned", "_banned_at", "_inner", "_states", "_tokens", "forced_tokens")

    def __init__(self, inner: Matcher, tokens: KeyTokens) -> None:
        self._inner, self._tokens, self._states = inner, tokens, [_State()]
        self._banned: list[int] = []
        self._banned_at: _State | None = None
        self.forced_tokens = inner.forced_tokens

    def accept(self, token: int) -> bool:
        state = self._states[-1]
        if token in self._tokens.structural or state.place == _IN_KEY or state.escaped:
            state, repeated = self._tokens.advance(state, token)
            if repeated and not self._is_forced(token):
                return False
        if not self._inner.accept(token):
            return False
        self._states.append(state)
        return True

    def rollback(self, count: int) -> None:
        self._inner.rollback(count)
        del self._states[len(self._states) - count :]

    def commit(self) -> None:
        self._inner.commit()
        del self._states[:-1]

    def fill_mask(self, row: Mask) -> None:
        self._inner.fill_mask(row)
        state = self._states[-1]
        if state.place != _IN_KEY and not state.suspects:
            return
        if state is not self._banned_at:
            self._banned, self._banned_at = self._tokens.repeating(state), state
        if self._banned:
            banned = np.array(self._banned, np.uint32)
            np.bitwise_and.at(row.view(np.uint32), banned >> 5, ~(np.uint32(1) << (banned & 31)))
            if not row.any():
                self._inner.fill_mask(row)

    def _is_forced(self, token: int) -> bool:
        row = np.empty((len(self._tokens.pieces) + 31) // 32, np.int32)
        self.fill_mask(row)
        return bool(int(row[token >> 5]) >> (token & 31) & 1)
