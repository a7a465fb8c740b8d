"""Keeps an answer from repeating a key where the rules cannot: among keys that the model chooses, and in an
object that lists more keys than a rule can remember.

In such a large object, and where keys must fit a pattern, it also masks a token that only a repeat could complete.
Where nothing but a repeat can follow, that is let through, and final validation refuses the answer.
"""

from __future__ import annotations

import re
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkgate.grammar.backends.guidance import GuidanceMatcher
from thinkgate.grammar.backends.key_scanner import (
    BEFORE_KEY,
    KEY,
    QUOTE,
    RAW_STRING,
    STRING,
    TEXT,
    KeySyntax,
    Level,
    Scan,
)
from thinkgate.grammar.backends.time_limit import MaskTimer
from thinkgate.grammar.matcher import Mask, Matcher

_KEY_END = re.compile(rb'[":=<>]')
_KEY_START = re.compile(rb'(?:["{,(=>]|(?<=.) )(?=.)', re.DOTALL)
_MAX_TOKEN_BYTES = 32
_MAX_KEY_BYTES = 256
"""A longer token, or a longer prefix of a key, is taken to have a new ending."""
_BEFORE_BARE_KEY = b"{,(=> "
_MAX_EXAMINED_TOKENS = 2048
"""Where more tokens are allowed, the model is free to write a key of its own."""
_PRINTABLE = [bytes((byte,)) for byte in range(0x20, 0x7F)]


class KeyTokens:
    """The tokens that could begin or end a key, indexed once for a vocabulary."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces
        self.of_byte = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self.quoting = frozenset(
            token for token, piece in enumerate(pieces) if b'"' in piece or b"\\" in piece
        )
        self.ending: dict[tuple[bytes, int], list[int]] = defaultdict(list)
        """By the rest of a key that has been begun, and the byte that ends it."""
        self.holding: dict[tuple[bytes, int], list[int]] = defaultdict(list)
        """By a whole key, and the byte that ends it."""
        self.beginning: dict[tuple[bytes, bool], list[int]] = defaultdict(list)
        """By the first bytes of a key that starts inside the token, and whether a quote stands before them."""
        self.spelling: dict[bytes, list[int]] = defaultdict(list)
        self._bytes, self._byte_tokens = np.array([list(self.of_byte), list(self.of_byte.values())])
        for token, piece in enumerate(pieces):
            self.spelling[piece].append(token)
            for found in _KEY_START.finditer(piece):
                self.beginning[piece[found.end() :], piece[found.start()] == QUOTE].append(token)
            for end in (found.start() for found in _KEY_END.finditer(piece)):
                self.ending[piece[:end], piece[end]].append(token)
                for key in _whole_keys(piece, end):
                    self.holding[key, piece[end]].append(token)

    def allowed_bytes(self, mask: Mask) -> bytes:
        tokens = self._byte_tokens
        return bytes(self._bytes[mask[tokens >> 5] >> (tokens & 31) & 1 == 1].tolist())


def _whole_keys(piece: bytes, end: int) -> Iterator[bytes]:
    if piece[end] == QUOTE:
        return (piece[start + 1 : end] for start in range(end) if piece[start] == QUOTE)
    return (piece[start:end] for start in range(end) if not start or piece[start - 1] in _BEFORE_BARE_KEY)


class _State(NamedTuple):
    scan: Scan
    suspects: frozenset[int] = frozenset()
    """Tokens that hold the whole of some key that has been written."""
    openers: frozenset[int] = frozenset()
    """Where keys must fit patterns, the tokens that could begin a key as one that has been written begins."""


class UniqueKeys:
    __slots__ = (
        "_banned",
        "_banned_at",
        "_states",
        "_syntax",
        "_timer",
        "_tokens",
        "forced_tokens",
        "inner",
    )

    def __init__(self, inner: Matcher, tokens: KeyTokens, syntax: KeySyntax, timer: MaskTimer) -> None:
        self.inner, self._tokens, self._syntax, self._timer = inner, tokens, syntax, timer
        self._states = [_State(Scan(syntax))]
        self._banned: list[int] = []
        self._banned_at: _State | None = None
        self.forced_tokens = inner.forced_tokens

    def accept(self, token: int) -> bool:
        state, tokens = self._states[-1], self._tokens
        if token in tokens.quoting or not state.scan.is_plain_string:
            scan, syntax = state.scan.after(tokens.pieces[token]), self._syntax
            may_be_spent = scan.key and (syntax.is_large or syntax.is_narrow)
            if (scan.repeats or may_be_spent) and self._is_banned(token):
                return False
            suspects, openers = state.suspects, state.openers
            for key, end in scan.ended_keys:
                suspects = suspects.union(tokens.holding.get((key, end), ()))
                for start in _prefixes(key) if syntax.is_narrow else ():
                    openers = openers.union(tokens.beginning.get((start, end == QUOTE), ()))
            state = _State(scan, suspects, openers)
        if not self.inner.accept(token):
            return False
        self._states.append(state)
        return True

    def rollback(self, count: int) -> None:
        self.inner.rollback(count)
        del self._states[len(self._states) - count :]

    def commit(self) -> None:
        self.inner.commit()
        del self._states[:-1]

    def shared_mask(self) -> Mask | None:
        mask, state = self.inner.shared_mask(), self._states[-1]
        if mask is not None and state is not self._banned_at:
            self._banned, self._banned_at = self._find_banned(state, mask), state
        return None if self._banned else mask

    def fill_mask(self, mask: Mask) -> None:
        self.inner.fill_mask(mask)
        self.ban_repeats(mask)

    def ban_repeats(self, mask: Mask) -> None:
        """Turns the mask of `inner` into this matcher's."""
        state = self._states[-1]
        if state is not self._banned_at:
            self._banned, self._banned_at = self._find_banned(state, mask), state
        if self._banned:
            banned = np.array(self._banned, np.uint32)
            np.bitwise_and.at(mask.view(np.uint32), banned >> 5, ~(np.uint32(1) << (banned & 31)))
            if not mask.any():
                self._banned = []
                self.inner.fill_mask(mask)

    def _is_banned(self, token: int) -> bool:
        if self._states[-1] is not self._banned_at:
            self.fill_mask(self._new_mask())
        return token in self._banned

    def _new_mask(self) -> Mask:
        return np.empty((len(self._tokens.pieces) + 31) // 32, np.int32)

    def _find_banned(self, state: _State, mask: Mask) -> list[int]:
        repeats = self._find_repeats(state, mask)
        return repeats + self._find_spent(state, mask) if self._syntax.is_narrow else repeats

    def _find_repeats(self, state: _State, mask: Mask) -> list[int]:
        scan, pieces = state.scan, self._tokens.pieces
        if self._syntax.is_large and scan.mode not in (TEXT, STRING, RAW_STRING):
            allowed = _allowed_tokens(mask)
            if len(allowed) <= _MAX_EXAMINED_TOKENS:
                start = time.thread_time()
                scans = ((token, scan.after(pieces[token])) for token in allowed.tolist())
                banned = [token for token, then in scans if then.repeats or self._must_repeat(token, then)]
                self._timer.record(time.thread_time() - start)
                return banned
        candidates = list(state.suspects)
        if scan.mode is KEY and scan.level and scan.level.keys:
            for key in scan.level.keys:
                if key.startswith(scan.key):
                    candidates += self._tokens.ending.get((key[len(scan.key) :], scan.level.key_end), ())
        return [token for token in candidates if scan.after(pieces[token]).repeats]

    def _find_spent(self, state: _State, mask: Mask) -> list[int]:
        """The allowed tokens that end inside a key whose every ending has been written."""
        scan, level, tokens = state.scan, state.scan.level, self._tokens
        candidates = set(state.openers if scan.mode not in (TEXT, RAW_STRING) else ())
        if (
            level
            and level.keys
            and (scan.mode is KEY or (scan.mode is BEFORE_KEY and level.key_end != QUOTE))
        ):
            written = _beginning_with(scan.key, _sorted(level.keys))
            rests = {rest for key in written for rest in _prefixes(key[len(scan.key) :])}
            rests |= {b" " + rest for rest in rests if scan.mode is BEFORE_KEY}
            candidates.update(token for rest in rests for token in tokens.spelling.get(rest, ()))
        allowed = (token for token in candidates if int(mask[token >> 5]) >> (token & 31) & 1)
        scans = [(token, then) for token in allowed if (then := scan.after(tokens.pieces[token])).key]
        if not scans:
            return []
        scratch = self._new_mask()
        spent = [
            token
            for token, then in scans
            if then.level and self._is_spent(token, then.key, then.level, scratch)
        ]
        if self._timer.slow:
            self.inner.fill_mask(scratch)  # Its `accept` reads the last mask.
        return spent

    def _is_spent(self, token: int, start: bytes, level: Level, scratch: Mask) -> bool:
        """`token` leads to a key's `start`, which the rules let go on only to keys that `level` has."""
        assert level.keys is not None
        written = _beginning_with(start, _sorted(level.keys))
        if not written or len(start) > _MAX_KEY_BYTES:
            return False
        if (start, len(written)) in level.spent:
            return level.spent[start, len(written)]
        if not self.inner.accept(token):
            return True
        self.inner.fill_mask(scratch)
        following, of_byte = self._tokens.allowed_bytes(scratch), self._tokens.of_byte
        longer = {key[len(start)] for key in written if key != start}
        ends = {level.key_end} if start in level.keys else set()
        is_spent = longer.union(ends).issuperset(following) and all(
            self._is_spent(of_byte[byte], start + bytes((byte,)), level, scratch)
            for byte in following
            if byte not in ends
        )
        self.inner.rollback(1)
        # A required key is allowed only in its turn, so what holds of its prefixes now may not hold later.
        if not _beginning_with(start, self._syntax.declared):
            level.spent[start, len(written)] = is_spent
        return is_spent

    def _must_repeat(self, token: int, scan: Scan) -> bool:
        """`token` leads to `scan`, inside a key that the rules let go on only to keys that have been written."""
        start, level, declared = scan.key, scan.level, self._syntax.declared
        if not start or not level or not level.keys:
            return False
        keys = _beginning_with(start, declared)
        if level.keys.isdisjoint(keys):
            return False
        end, seen = bytes((level.key_end,)), level.keys
        if any(self._allows(token, key[len(start) :] + end) for key in keys if key not in seen):
            return False
        if not self._syntax.is_open:
            return True
        # A key of the model's own would part from the written ones here.
        following = {key[len(start) : len(start) + 1] for key in keys if key in seen} | {end}
        return not any(self._allows(token, byte) for byte in _PRINTABLE if byte not in following)

    def _allows(self, token: int, data: bytes) -> bool:
        assert isinstance(self.inner, GuidanceMatcher), "xgrammar cannot express so large an object"
        of_byte = self._tokens.of_byte
        return not all(byte in of_byte for byte in data) or self.inner.allows(
            [token, *map(of_byte.__getitem__, data)]
        )


def _prefixes(key: bytes) -> Iterator[bytes]:
    return (key[:size] for size in range(1, min(len(key), _MAX_TOKEN_BYTES) + 1))


@lru_cache(maxsize=256)
def _sorted(keys: frozenset[bytes]) -> tuple[bytes, ...]:
    return tuple(sorted(keys))


def _beginning_with(start: bytes, keys: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """`keys` are sorted. UTF-8 has no byte 0xFF, so it marks the end of the range."""
    return keys[bisect_left(keys, start) : bisect_left(keys, start + b"\xff")]


def _allowed_tokens(mask: Mask) -> NDArray[np.intp]:
    words = np.flatnonzero(mask)
    bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
    return words[bits >> 5] * 32 + (bits & 31)
