"""Log-probabilities on the wire: for every token, or for those that spell a reply's content."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from thinkgate.engine.protocol import Logprobs, Token
from thinkgate.reasoning.formats import Phase
from thinkgate.reasoning.vocabulary import Vocabulary
from thinkgate.server.errors import Json
from thinkgate.server.outputs.detokenizer import Utf8Decoder
from thinkgate.server.outputs.events import Delta

_MIN_LOGPROB = -9999.0


class ScoredToken(NamedTuple):
    text: str
    data: bytes
    logprobs: Logprobs | None

    @classmethod
    def whole(cls, piece: bytes, logprobs: Logprobs | None) -> ScoredToken:
        return cls(piece.decode(errors="replace"), piece, logprobs)


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB


def logprob_entries(scored: Iterable[ScoredToken], pieces: Sequence[bytes]) -> list[Json]:
    def entry(text: str, data: bytes, value: float) -> Json:
        return {"token": text, "logprob": finite(value), "bytes": list(data)}

    def alternatives(top: list[tuple[int, float]]) -> list[Json]:
        return [entry(pieces[token].decode(errors="replace"), pieces[token], value) for token, value in top]

    return [
        entry(text, data, logprobs.chosen) | {"top_logprobs": alternatives(logprobs.top)}
        for text, data, logprobs in scored
        if logprobs
    ]


@dataclass(slots=True)
class _Run:
    """One token, with any before it that hold only part of a character."""

    tokens: list[ScoredToken]
    text: str
    read: int = 0
    """How many characters of `text` have been matched with the content, or passed over."""
    shown: str = ""
    """Those that matched."""

    def scored(self) -> list[ScoredToken]:
        if self.shown == self.text:
            return self.tokens
        return [ScoredToken(self.shown, self.shown.encode(), self.tokens[-1].logprobs)] if self.shown else []


class ContentLogprobs:
    """The tokens of one choice's content. Their texts, joined, are exactly that content.

    Markers, the whitespace after them, calls, a stop string and the stop token are left out, and a token that
    is only partly content is trimmed. A character that spans tokens is the text of the last of them.
    """

    def __init__(self, vocabulary: Vocabulary, show_control_tokens: bool) -> None:
        self._vocabulary = vocabulary
        self._show_control = show_control_tokens
        self._decoder = Utf8Decoder("replace")
        self._silent: list[Token] = []
        """Tokens that released no bytes. Theirs may have been held back as the start of a marker."""
        self._partial: list[ScoredToken] = []
        self._runs: deque[_Run] = deque()
        """The answer's text that the content has not reached."""

    def read(self, delta: Delta) -> list[ScoredToken]:
        """A token is returned once all of its text is settled, which may be in a later delta."""
        for token in delta.tokens:
            for data, logprobs in self._released(token):
                self._add(data, logprobs)
        if delta.finish and self._partial:
            last = self._partial.pop()
            self._add(last.data, last.logprobs, ending=self._decoder.decode(b"", final=True))
        settled = [token for character in delta.content for token in self._match(character)]
        if self._runs and self._runs[0].shown and (delta.finish or delta.calls):
            settled += self._runs.popleft().scored()
        return settled

    def _released(self, token: Token) -> list[tuple[bytes, Logprobs | None]]:
        """The answer bytes that `token` releases, divided among the tokens that wrote them."""
        pieces, rest = self._vocabulary.pieces, token.answer
        if self._show_control and token.phase is Phase.ANSWER and token.id in self._vocabulary.control:
            rest = rest or pieces[token.id]
        if not rest:
            self._silent = [] if token.phase is Phase.REASONING else [*self._silent[-15:], token]
            return []
        writers, self._silent = [*self._silent, token], []
        parts: list[tuple[bytes, Logprobs | None]] = []
        for writer in reversed(writers):
            piece = pieces[writer.id][-len(rest) :]
            if rest and piece and rest.endswith(piece):
                parts.insert(0, (piece, writer.logprobs))
                rest = rest[: -len(piece)]
        return [(token.answer, token.logprobs)] if rest else parts

    def _add(self, data: bytes, logprobs: Logprobs | None, ending: str = "") -> None:
        text = ending or self._decoder.decode(data)
        self._partial.append(ScoredToken(text, data, logprobs))
        if text:
            self._runs.append(_Run(self._partial, text))
            self._partial = []

    def _match(self, character: str) -> Iterator[ScoredToken]:
        """Text that does not match was not content, and is passed over."""
        while self._runs:
            run = self._runs[0]
            at = run.text.find(character, run.read)
            if at >= 0:
                run.read, run.shown = at + 1, run.shown + character
            if at < 0 or run.read == len(run.text):
                yield from self._runs.popleft().scored()
            if at >= 0:
                return
