"""Keeps a conversation's text from becoming control tokens: only those that the template wrote are such.

`escape` puts a mark inside whatever could become a control token, so after rendering, the tokens that are
still whole are the template's. `encode` removes the marks. A prompt in which no mark broke a token goes to
the model's tokenizer unchanged, and so has the ids that it would have without any of this.

transformers' `sanitize_control_tokens` does not cover keys or tokens that a template joins from pieces, cannot
bound its work, and is newer than the oldest version that we run on.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from thinkgate.reasoning.vocabulary import Vocabulary
from thinkgate.server.errors import ApiError

# Digits survive `tojson`, `string`, `trim` and changes of case.
_MARK = str(secrets.randbits(64)).zfill(20)
_ALIAS_PREFIX = f"<{secrets.token_hex(12)}:"
_BARS = "|｜"
_MAX_MARKS = 1_000_000
# A regex holds the GIL for as long as it runs.
_SLICE = 1 << 16


def unescape(text: str) -> str:
    return text.replace(_MARK, "")


def encode_text(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Only the batch calls release the GIL.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    ids: list[int] = encoding.ids
    return ids


class ControlTokens:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = vocabulary.tokenizer
        self._added = self._tokenizer.get_added_tokens_decoder()
        # A reasoning marker that is flagged special is text in a reply, but in a prompt it is the template's.
        self._texts = {
            token: entry.content
            for token, entry in self._added.items()
            if entry.special or token in vocabulary.control
        }
        self._ids = {text: token for token, text in self._texts.items()}
        self._whole = re.compile(_any_of(sorted(self._ids), partial=False))
        # Marking every bar breaks `<|...|>` however a template joins or trims its pieces. Other tokens are
        # marked after their first character, also where a string ends in the start of one.
        others = sorted(text for text in self._ids if len(text) > 1 and not set(text[:-1]) & set(_BARS))
        firsts = re.escape("".join({text[0] for text in others}))
        starts = f"|[{firsts}](?<=(?={_any_of(others, partial=True)}).)" if others else ""
        self._risky = re.compile(f"[{_BARS}]+{starts}", re.DOTALL)

    def escaper(self) -> Escaper:
        return Escaper(self._risky)

    def encode(self, escaped: str) -> list[int]:
        text, own = unescape(escaped), len(self._whole.findall(escaped))
        if len(text) == len(escaped) or len(self._whole.findall(text)) == own:
            ids = encode_text(self._tokenizer, text)
            # A normalizer, too, can turn text into a control token.
            if sum(token in self._texts for token in ids) == own:
                return ids
        tokenizer, original_ids = self._aliased
        aliased = unescape(self._whole.sub(lambda found: _alias(self._ids[found[0]]), escaped))
        ids = []
        for token in encode_text(tokenizer, aliased):
            if token in original_ids:
                ids.append(original_ids[token])
            elif token in self._texts and self._texts[token] in aliased:
                # SentencePiece models hold their control tokens as ordinary pieces as well.
                ids += [piece.id for char in self._texts[token] for piece in tokenizer.model.tokenize(char)]
            else:
                ids.append(token)
        return ids

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """The same tokenizer with its control tokens under secret names, and the ids of its added tokens."""
        tokenizer = Tokenizer(self._tokenizer.model)
        tokenizer.normalizer = self._tokenizer.normalizer
        tokenizer.pre_tokenizer = self._tokenizer.pre_tokenizer
        renamed = {
            token: AddedToken(
                _alias(token) if token in self._texts else entry.content,
                single_word=entry.single_word,
                lstrip=entry.lstrip,
                rstrip=entry.rstrip,
                normalized=entry.normalized,
            )
            for token, entry in self._added.items()
        }
        tokenizer.add_tokens(list(renamed.values()))
        new_ids = {entry.content: token for token, entry in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {new_ids[entry.content]: token for token, entry in renamed.items()}


class Escaper:
    """Marks one conversation."""

    def __init__(self, risky: re.Pattern[str]) -> None:
        self._risky = risky
        self._marks = 0

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, with its strings and keys marked."""
        if isinstance(value, dict):
            return {self.escape_text(key): self.escape(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.escape(inner) for inner in value]
        return self.escape_text(value) if isinstance(value, str) else value

    def escape_text(self, text: str, keep: Collection[str] = ()) -> str:
        """Occurrences of the texts in `keep` stay as they are."""
        if keep:
            first, *rest = keep
            return first.join(self.escape_text(part, rest) for part in text.split(first))
        return "".join(self._mark(text[start : start + _SLICE]) for start in range(0, len(text), _SLICE))

    def _mark(self, text: str) -> str:
        marked, count = self._risky.subn(rf"\g<0>{_MARK}", text)
        self._marks += count
        if self._marks > _MAX_MARKS:
            message = f"The conversation holds over {_MAX_MARKS:,} control tokens and bars (|); shorten it."
            raise ApiError(message, code="context_length_exceeded")
        return marked


def _alias(token: int) -> str:
    return f"{_ALIAS_PREFIX}{token}>"


def _any_of(words: Sequence[str], partial: bool) -> str:
    """A regex for the longest of the sorted `words`, as a trie, since a vocabulary can reserve thousands.

    With `partial` it also matches the start of a word at the end of the text.
    """
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group], partial) if first else ""
        for first, group in groupby(words, lambda word: word[:1])
    ]
    if partial:
        branches.insert(0, r"\s*\Z")
    return f"(?:{'|'.join(reversed(branches))})" if branches else "(?!)"
