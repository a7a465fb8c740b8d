"""The part of a vocabulary that grammars are compiled against. Small enough to send to a worker."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from thinkgate.grammar.ir.expressions import Control, Expression, concat, text
from thinkgate.reasoning.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class TokenizerInfo:
    pieces: tuple[bytes, ...]
    control: frozenset[int]
    end_of_turn: tuple[int, ...]

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> TokenizerInfo:
        return cls(vocabulary.pieces, vocabulary.control, vocabulary.end_of_turn)

    @classmethod
    def of_bytes(cls) -> TokenizerInfo:
        """For when no model is at hand."""
        return cls((*(bytes([byte]) for byte in range(256)), b"<end>"), frozenset({256}), (256,))

    def text_pieces(self) -> list[bytes]:
        """Empty for the tokens that are never text: control tokens, and bytes that UTF-8 does not have."""
        pieces = [b"" if 0xFE in piece or 0xFF in piece else piece for piece in self.pieces]
        for token in self.control.intersection(range(len(pieces))):
            pieces[token] = b""
        return pieces

    @cached_property
    def markers(self) -> dict[int, bytes]:
        """The control tokens that a literal may contain. An end of turn only ever ends the answer."""
        tokens = self.control.difference(self.end_of_turn)
        return {token: self.pieces[token] for token in tokens if self.pieces[token]}

    def literal(self, value: str) -> Expression:
        """`value`, with the control tokens in it allowed as tokens."""
        parts = self._splitter.split(value)
        return concat(*(Control(part) if index % 2 else text(part) for index, part in enumerate(parts)))

    @cached_property
    def _splitter(self) -> re.Pattern[str]:
        longest_first = sorted((piece.decode() for piece in self.markers.values()), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
