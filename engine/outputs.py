"""What the engine sends in one step. Plain text goes up as spans, and becomes tokens only where it is read."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import lru_cache
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

from thinkgate.engine.protocol import EngineCoreOutput, Origin, Token
from thinkgate.reasoning.formats import Phase

_totals_of = attrgetter(*(each.name for each in fields(EngineCoreOutput)[2:]))
_read_header = lru_cache(4096)(pickle.loads)


def header_of(output: EngineCoreOutput, is_answering: bool) -> bytes:
    """Returns what all of a quiet request's spans have in common, pickled once for all of them."""
    return pickle.dumps((output.request_id, is_answering, _totals_of(output)))


class Spans(NamedTuple):
    """For each of some requests, a run of tokens that are nothing but text."""

    headers: list[bytes]
    counts: list[list[int]]
    """Four lists: each run's tokens, its accepted drafts, and its request's totals of drafts and accepted ones."""
    token_ids: list[int]
    texts: list[bytes]
    """This and `token_ids` hold the runs end to end."""

    def to_outputs(self) -> Iterator[EngineCoreOutput]:
        pieces = zip(self.token_ids, self.texts, strict=True)
        for header, count, accepted, *drafts in zip(self.headers, *self.counts, strict=True):
            request_id, is_answering, totals = _read_header(header)
            output = EngineCoreOutput(request_id, [], *totals)
            output.drafted_tokens, output.accepted_tokens = drafts
            for index, (token_id, text) in enumerate(islice(pieces, count)):
                parts = (Phase.ANSWER, b"", text) if is_answering else (Phase.REASONING, text, b"")
                output.tokens.append(
                    Token(token_id, *parts, Origin.DRAFTED if index < accepted else Origin.TARGET)
                )
            yield output


@dataclass
class Outputs:
    """A request's span, if it has one, comes before its other output."""

    others: list[EngineCoreOutput] = field(default_factory=list)
    spans: Spans | None = None

    def __iter__(self) -> Iterator[EngineCoreOutput]:
        return chain(self.spans.to_outputs() if self.spans else (), self.others)

    def __bool__(self) -> bool:
        return bool(self.others or self.spans)

    def __reduce__(self) -> tuple[Any, ...]:
        """Tokens and outputs cross to the server as plain tuples, which pickle several times faster than classes."""
        plain = [(each.request_id, list(map(tuple, each.tokens)), _totals_of(each)) for each in self.others]
        return _from_plain, (plain, self.spans)


def _from_plain(plain: list[tuple[Any, ...]], spans: Spans | None) -> Outputs:
    others = [EngineCoreOutput(key, list(map(Token._make, tokens)), *totals) for key, tokens, totals in plain]
    return Outputs(others, spans)
