"""What the engine sends in one step. Plain text goes up as spans, and becomes tokens only where it is read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple

from thinkgate.engine.protocol import EngineCoreOutput, Origin, Token
from thinkgate.reasoning.formats import Phase

_totals_of = attrgetter(*(each.name for each in fields(EngineCoreOutput)[2:]))
Header = tuple[str, bool, tuple[Any, ...]]
"""A request's id, whether it is answering, and the other fields of its outputs."""


def header_of(output: EngineCoreOutput, is_answering: bool) -> Header:
    return output.request_id, is_answering, _totals_of(output)


class Span(NamedTuple):
    """Tokens of one request that are nothing but text. Only the first `num_tokens` of each list count."""

    header: Header
    num_tokens: int
    token_ids: list[int]
    texts: list[bytes]
    num_accepted: int
    drafted_total: int
    accepted_total: int

    def to_output(self) -> EngineCoreOutput:
        request_id, is_answering, totals = self.header
        tokens = []
        for index in range(self.num_tokens):
            origin, text = Origin.DRAFTED if index < self.num_accepted else Origin.TARGET, self.texts[index]
            parts = (Phase.ANSWER, b"", text) if is_answering else (Phase.REASONING, text, b"")
            tokens.append(Token(self.token_ids[index], *parts, origin))
        output = EngineCoreOutput(request_id, tokens, *totals)
        output.drafted_tokens, output.accepted_tokens = self.drafted_total, self.accepted_total
        return output


@dataclass
class Outputs:
    """A request's span, if it has one, comes before its other output."""

    others: list[EngineCoreOutput] = field(default_factory=list)
    spans: tuple[list[Any], ...] = ()
    """One list for each field of `Span`."""

    def __iter__(self) -> Iterator[EngineCoreOutput]:
        for span in zip(*self.spans, strict=True):
            yield Span(*span).to_output()
        yield from self.others

    def __bool__(self) -> bool:
        return bool(self.others or self.spans)

    def __reduce__(self) -> tuple[Any, ...]:
        """Tokens and outputs cross to the server as plain tuples, which pickle several times faster than classes."""
        plain = [(each.request_id, list(map(tuple, each.tokens)), _totals_of(each)) for each in self.others]
        return _from_plain, (plain, self.spans)


def _from_plain(plain: list[tuple[Any, ...]], spans: tuple[list[Any], ...]) -> Outputs:
    others = [EngineCoreOutput(key, list(map(Token._make, tokens)), *totals) for key, tokens, totals in plain]
    return Outputs(others, spans)
