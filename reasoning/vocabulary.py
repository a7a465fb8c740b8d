"""What each token id means, in bytes. Markers, grammars and replies all read this one table."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Some tokenizers leave the `special` flag off turn markers such as <｜User｜>.
_CONTROL_SHAPE = re.compile(r"<[|｜].+[|｜]>")
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    pieces: tuple[bytes, ...]
    """The bytes of each id, as many as the model has logits. Added tokens have their text, padding has none."""
    added: Mapping[str, int]
    """Tokens that the tokenizer keeps whole, such as `</think>`, by their text."""
    control: frozenset[int]
    """Added tokens that are never text, such as `<|im_start|>`. Includes `end_of_turn`."""
    end_of_turn: tuple[int, ...]
    tokenizer: Tokenizer

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    @classmethod
    def from_tokenizer(
        cls, tokenizer: Tokenizer, end_of_turn: Iterable[int], size: int = 0, as_text: Iterable[str] = ()
    ) -> Vocabulary:
        """`size` is the number of logits. Tokens named in `as_text` are text even if flagged special."""
        ids = tokenizer.get_vocab(with_added_tokens=True)
        added = tokenizer.get_added_tokens_decoder()
        pieces = [b""] * (size or max(ids.values()) + 1)
        decode = _byte_level if _is_byte_level(tokenizer) else _sentence_piece
        for text, token in ids.items():
            if token < len(pieces):
                pieces[token] = text.encode() if token in added else decode(text)
        added = {token: entry for token, entry in added.items() if token < len(pieces)}
        stops, kept = tuple(dict.fromkeys(end_of_turn)), set(as_text)
        control = {
            token
            for token, entry in added.items()
            if (entry.special or _CONTROL_SHAPE.fullmatch(entry.content)) and entry.content not in kept
        }
        by_text = {entry.content: token for token, entry in added.items()}
        return cls(tuple(pieces), by_text, frozenset(control.union(stops)), stops, tokenizer)


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    def kinds(decoder: Mapping[str, Any]) -> Iterator[str]:
        yield decoder["type"]
        for inner in decoder.get("decoders", ()):
            yield from kinds(inner)

    decoder = tokenizer.decoder
    return decoder is not None and "ByteLevel" in kinds(json.loads(decoder.__getstate__()))


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE shows unprintable bytes as the characters from U+0100 on, in order."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    return dict(enumerate((byte for byte in range(256) if byte not in printable), start=0x100))


_ALPHABET = _byte_alphabet()


def _byte_level(text: str) -> bytes:
    try:
        return text.translate(_ALPHABET).encode("latin-1")
    except UnicodeEncodeError:
        return text.encode()


def _sentence_piece(text: str) -> bytes:
    fallback = _BYTE_FALLBACK.fullmatch(text)
    return bytes.fromhex(fallback[1]) if fallback else text.replace("▁", " ").encode()
