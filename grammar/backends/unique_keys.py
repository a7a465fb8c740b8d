"""Keeps an answer from repeating a key where the rules cannot: among keys that the model chooses, and in an
object that lists more keys than a rule can remember.

In such a large object it also masks a token that only a repeat could complete. Where nothing but a repeat can
follow, that is let through, and final validation refuses the answer.
"""

from __future__ import annotations

import re
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkgate.grammar.backends.guidance import GuidanceMatcher
from thinkgate.grammar.backends.key_scanner import KEY, QUOTE, RAW_STRING, STRING, TEXT, KeySyntax, Scan
from thinkgate.grammar.backends.time_limit import MaskTimer
from thinkgate.grammar.matcher import Mask, Matcher

_KEY_END = re.compile(rb'[":=<>]')
_BEFORE_BARE_KEY = b"{,(=> "
_MAX_EXAMINED_TOKENS = 2048
"""Where more tokens are allowed, the model is free to write a key of its own."""
_PRINTABLE = [bytes((byte,)) for byte in range(0x20, 0x7F)]


class KeyTokens:
    """The tokens that could end a key, indexed once for a vocabulary by that key and the byte that ends it."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces
        self.of_byte = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self.quoting = frozenset(
            token for token, piece in enumerate(pieces) if b'"' in piece or b"\\" in piece
        )
        self.ending: dict[tuple[bytes, int], list[int]] = defaultdict(list)
        """By the rest of a key that has been begun."""
        self.holding: dict[tuple[bytes, int], list[int]] = defaultdict(list)
        """By a whole key."""
        for token, piece in enumerate(pieces):
            for end in (found.start() for found in _KEY_END.finditer(piece)):
                self.ending[piece[:end], piece[end]].append(token)
                for key in _whole_keys(piece, end):
                    self.holding[key, piece[end]].append(token)


def _whole_keys(piece: bytes, end: int) -> Iterator[bytes]:
    if piece[end] == QUOTE:
        return (piece[start + 1 : end] for start in range(end) if piece[start] == QUOTE)
    return (piece[start:end] for start in range(end) if not start or piece[start - 1] in _BEFORE_BARE_KEY)


class _State(NamedTuple):
    scan: Scan
    suspects: frozenset[int] = frozenset()
    """Tokens that hold the whole of some key that has been written."""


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
            scan, suspects = state.scan.after(tokens.pieces[token]), state.suspects
            if (scan.repeats or (scan.key and self._syntax.declared)) and self._is_banned(token):
                return False
            for ended in scan.ended_keys:
                suspects = suspects.union(tokens.holding.get(ended, ()))
            state = _State(scan, suspects)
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
            self.fill_mask(np.empty((len(self._tokens.pieces) + 31) // 32, np.int32))
        return token in self._banned

    def _find_banned(self, state: _State, mask: Mask) -> list[int]:
        scan, pieces = state.scan, self._tokens.pieces
        if self._syntax.declared and scan.mode not in (TEXT, STRING, RAW_STRING):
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

    def _must_repeat(self, token: int, scan: Scan) -> bool:
        """`token` leads to `scan`, inside a key that the rules let go on only to keys that have been written."""
        start, level, declared = scan.key, scan.level, self._syntax.declared
        if not start or not level or not level.keys:
            return False
        # UTF-8 has no byte 0xFF, so this range holds just the keys that begin with `start`.
        keys = declared[bisect_left(declared, start) : bisect_left(declared, start + b"\xff")]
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


def _allowed_tokens(mask: Mask) -> NDArray[np.intp]:
    words = np.flatnonzero(mask)
    bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
    return words[bits >> 5] * 32 + (bits & 31)
