"""What the server writes around a thought. A closing is a message, then the end marker in the template's whitespace."""

from __future__ import annotations

import re
from dataclasses import dataclass

from thinkgate.reasoning.markers import Symbols, SymbolTable

ForcedTokens = tuple[tuple[int, bytes], ...]
"""Each token, with the text that it adds to the reasoning."""

_PARAGRAPH = "\n\n"
# A point after a digit may be a decimal point or number a list, and a colon announces more.
_SENTENCE_END = re.compile(r"""(?:(?:\D\.|[!?。！？])["'”)\]*]*|[^:\s][ \t]*\n)\s*\Z""")  # noqa: RUF001


def ends_sentence(tail: bytes) -> bool:
    return _SENTENCE_END.search(tail.decode(errors="replace")) is not None


@dataclass(frozen=True)
class Closing:
    mid_line: ForcedTokens
    line_start: ForcedTokens
    paragraph_start: ForcedTokens
    cost: int
    """The most tokens that it takes beside the marker's own. They count as part of the budget."""

    @classmethod
    def of(cls, table: SymbolTable, marker: Symbols, message: str, padding: tuple[str, str]) -> Closing:
        before, after = padding
        hidden = silent(table, (*marker, *after.encode()))

        gap = _PARAGRAPH if message[:1].strip() else ""
        mid_line, line_start, paragraph_start = (
            (*written(table, gap[cut:] + message + before), *hidden) for cut in range(3)
        )
        longest = max(map(len, (mid_line, line_start, paragraph_start)))
        return cls(mid_line, line_start, paragraph_start, longest - len(table.to_tokens(marker)))

    def after(self, tail: bytes) -> ForcedTokens:
        """For a thought that ends in `tail`. The message is a paragraph of its own."""
        if tail.endswith(_PARAGRAPH.encode()):
            return self.paragraph_start
        return self.line_start if tail.endswith(b"\n") else self.mid_line


def opening(table: SymbolTable, marker: Symbols, padding: str) -> ForcedTokens:
    """The start marker, and the whitespace that templates put on both sides of a thought."""
    has_own = not marker or table.to_bytes(marker)[-1:].isspace()
    return (*silent(table, marker), *written(table, "" if has_own else padding))


def written(table: SymbolTable, text: str) -> ForcedTokens:
    """Spells `text` in ordinary tokens, so that nothing in it can be a control token."""
    data = text.encode(errors="replace")
    tokens = table.vocabulary.encode(data.decode())
    pieces = [table.visible[token] if token < len(table.visible) else b"" for token in tokens]
    # The tokenizer's own spelling is the one that the model knows, but it may hold added tokens, or add a space.
    if b"".join(pieces) != data or [table.ordinary.get(piece) for piece in pieces] != tokens:
        tokens = [token for token in table.to_tokens(tuple(data)) if token >= 0]
    return tuple((token, table.visible[token]) for token in tokens)


def silent(table: SymbolTable, symbols: Symbols) -> ForcedTokens:
    return tuple((token, b"") for token in table.to_tokens(symbols))
