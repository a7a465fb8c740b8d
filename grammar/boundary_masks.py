"""Mask arithmetic over the whole vocabulary, for the few tokens between reasoning and the answer."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from thinkgate.grammar.matcher import Mask
from thinkgate.reasoning.markers import SymbolTable
from thinkgate.reasoning.tracker import WHITESPACE

Flags = NDArray[np.bool_]
"""A mask with one element for each bit."""


class BoundaryMasks:
    def __init__(self, symbol_table: SymbolTable) -> None:
        self.words = -(-len(symbol_table.vocabulary) // 32)
        # For each token that starts with whitespace: how much, and the token that the rest is (-1: no rest).
        table = [
            (token, len(piece) - len(rest), symbol_table.ordinary.get(rest, -1))
            for piece, token in symbol_table.ordinary.items()
            if (rest := piece.lstrip(WHITESPACE)) != piece and (not rest or rest in symbol_table.ordinary)
        ]
        self._tokens, self._spaces, self._rests = np.array(table, np.intp).reshape(-1, 3).T.copy()
        self._words = self.flags(False)
        self._words[[token for piece, token in symbol_table.ordinary.items() if piece.strip()]] = True
        self.words_mask = cache(self._words_mask)

    def _words_mask(self, excluded: frozenset[int]) -> Mask:
        """Allows every ordinary token that is not blank, but for `excluded`."""
        flags = self._words.copy()
        flags[list(excluded)] = False
        return self.pack(flags)

    def flags(self, value: bool) -> Flags:
        return np.full(self.words * 32, value)

    def pack(self, flags: Flags) -> Mask:
        return np.packbits(flags, bitorder="little").view(np.int32)

    def unpack(self, mask: Mask) -> Flags:
        return np.unpackbits(mask.view(np.uint8), bitorder="little").view(np.bool_)

    def with_leading_whitespace(self, allowed: Flags, max_bytes: int) -> Flags:
        """Also allow up to `max_bytes` bytes of whitespace, alone or before what is allowed."""
        fits = (self._spaces <= max_bytes) & np.append(allowed, True)[self._rests]
        allowed[self._tokens[fits]] = True
        return allowed

    def forbid_unless_alone(self, mask: Mask, tokens: Iterable[int]) -> None:
        """Take `tokens` out of `mask`, unless that would empty it."""
        rest = mask.view(np.uint32).copy()
        for token in tokens:
            rest[token >> 5] &= ~np.uint32(1 << (token & 31))
        if rest.any():
            mask[:] = rest.view(np.int32)
