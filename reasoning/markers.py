"""Finds markers in a stream of tokens, at a cost per token that does not depend on what came before.

Text is read as symbols. An ordinary token is its bytes, so a text marker matches however it is cut into
tokens. An added token is one symbol of its own, so a special marker matches by id and its spelled-out
lookalike does not. A marker may mix both, as `<｜DSML｜tool_calls>` does.
"""

from __future__ import annotations

import re
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

from thinkgate.reasoning.vocabulary import Vocabulary

Symbols = tuple[int, ...]
_ADDED = 256  # The symbol of added token t is _ADDED + t.
_MAX_PIECE = 32  # Bytes. Longer tokens are never needed to spell a text.


class SymbolTable:
    """Converts between tokens, text and symbols."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._added = frozenset(vocabulary.added.values())
        self.ordinary = {p: t for t, p in enumerate(vocabulary.pieces) if p and t not in self._added}
        self.visible = [b"" if t in vocabulary.control else p for t, p in enumerate(vocabulary.pieces)]
        """What each token shows in free text: nothing, for a control token."""

    def of_token(self, token: int) -> Symbols:
        return (_ADDED + token,) if token in self._added else tuple(self.vocabulary.pieces[token])

    def of_text(self, text: str) -> Symbols:
        added = self.vocabulary.added
        present = sorted((name for name in added if name in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return tuple(
            s for part in parts for s in ((_ADDED + added[part],) if part in added else part.encode())
        )

    def to_bytes(self, symbols: Symbols, *, control: bool = False) -> bytes:
        pieces = self.vocabulary.pieces if control else self.visible
        return b"".join(bytes([s]) if s < _ADDED else pieces[s - _ADDED] for s in symbols)

    def to_tokens(self, symbols: Symbols) -> tuple[int, ...]:
        """Tokens that spell `symbols` exactly, the longest first. A byte that has no token becomes -1."""
        tokens: list[int] = []
        for is_added, run in groupby(symbols, lambda symbol: symbol >= _ADDED):
            if is_added:
                tokens += (symbol - _ADDED for symbol in run)
                continue
            rest = bytes(run)
            while rest:
                size = next(
                    (n for n in range(min(len(rest), _MAX_PIECE), 1, -1) if rest[:n] in self.ordinary), 1
                )
                tokens.append(self.ordinary.get(rest[:size], -1))
                rest = rest[size:]
        return tuple(tokens)

    def holding(self, symbol: int) -> list[int]:
        """Every token that has this symbol in it."""
        if symbol >= _ADDED:
            return [symbol - _ADDED]
        pieces = enumerate(self.vocabulary.pieces)
        return [token for token, piece in pieces if symbol in piece and token not in self._added]


class Scan(NamedTuple):
    text: bytes
    """What can no longer be part of a marker."""
    marker: Symbols | None
    rest: Symbols
    """What follows the marker; or, with none found, the partial match to hold."""


class Scanner:
    """Looks for any of some markers, anywhere. All that it remembers is the partial match passed back in."""

    def __init__(self, symbol_table: SymbolTable, markers: tuple[Symbols, ...]) -> None:
        self._symbol_table = symbol_table
        self.markers = markers
        self._prefixes = {marker[:size] for marker in markers for size in range(len(marker))}
        self.starters = frozenset(token for marker in markers for token in symbol_table.holding(marker[0]))
        """With nothing held, any other token is plain text."""
        self._finishers = sorted({token for marker in markers for token in symbol_table.holding(marker[-1])})
        self.scan = lru_cache(maxsize=1 << 14)(self._scan)
        self.overshooting = cache(self._overshooting)

    def _scan(self, held: Symbols, token: int) -> Scan:
        symbols = held + self._symbol_table.of_token(token)
        for end in range(len(held) + 1, len(symbols) + 1):
            for marker in self.markers:
                if symbols[:end][-len(marker) :] == marker:
                    return Scan(
                        self._symbol_table.to_bytes(symbols[: end - len(marker)]), marker, symbols[end:]
                    )
        start = next(start for start in range(len(symbols) + 1) if symbols[start:] in self._prefixes)
        return Scan(self._symbol_table.to_bytes(symbols[:start]), None, symbols[start:])

    def _overshooting(self, held: Symbols) -> list[int]:
        """The tokens that would complete a marker now and carry bytes past it."""
        scans = ((token, self._scan(held, token)) for token in self._finishers)
        return [token for token, scan in scans if scan.marker and scan.rest]
