"""Turns one choice's tokens into text and calls.

Tokens are read one at a time, so nothing here depends on how many a step brought: with or without
speculation, a stop string ends the reply, and its count, on the same token.
"""

from __future__ import annotations

import codecs
import secrets
from dataclasses import dataclass

from thinkgate.engine.protocol import (
    EngineCoreOutput,
    EngineCoreRequest,
    ErrorCode,
    Origin,
    RequestError,
    Token,
)
from thinkgate.grammar.constraints import ToolUse
from thinkgate.grammar.tools import Call, CallParser, Content
from thinkgate.reasoning.formats import Phase
from thinkgate.reasoning.vocabulary import Vocabulary
from thinkgate.server.outputs.events import Delta, ToolCall, Usage
from thinkgate.server.outputs.stop_strings import StopScanner

Utf8Decoder = codecs.getincrementaldecoder("utf-8")

_REASONING, _UNDECIDED, _TARGET = Phase.REASONING, Phase.UNDECIDED, Origin.TARGET


@dataclass(frozen=True)
class OutputOptions:
    """How a request wants its tokens turned into text."""

    stops: tuple[str, ...] = ()
    keep_stop: bool = False
    show_reasoning: bool = True
    show_control_tokens: bool = False


class Detokenizer:
    def __init__(
        self, index: int, request: EngineCoreRequest, options: OutputOptions, vocabulary: Vocabulary
    ) -> None:
        self.usage = Usage(prompt=len(request.prompt_token_ids))
        self.forced = 0
        self._index = index
        self._options = options
        self._vocabulary = vocabulary
        self._min_tokens = request.min_tokens
        use = request.constraint if isinstance(request.constraint, ToolUse) else None
        free = (use.answer if use else request.constraint) is None
        self._stops = StopScanner(options.stops, options.keep_stop) if options.stops and free else None
        self._parser = CallParser(use) if use else None
        self._show_control = options.show_control_tokens and request.constraint is None
        self._reasoning, self._content = Utf8Decoder("replace"), Utf8Decoder("replace")
        self._tokens = self._undecided = self._accepted = self._calls = 0

    def read(self, output: EngineCoreOutput) -> Delta:
        delta = Delta(self._index, output.tokens, reasoning_cut=output.reasoning_cut)
        for count, token in enumerate(output.tokens, 1):
            self._count(token)
            if token.reasoning:
                delta.reasoning += self._reasoning.decode(token.reasoning)
            if answer := token.answer or (self._show_control and self._control_text(token)):
                self._take(delta, self._parser.feed(answer) if self._parser else [Content(answer)])
                if self._stops and self._stops.found:
                    delta.tokens = output.tokens[:count]
                    break
        if output.finish or (self._stops and self._stops.found):
            self._finish(delta, cut=output.finish == "length")
        if not self._options.show_reasoning:
            delta.reasoning = ""
        delta.drafted, delta.accepted = output.drafted_tokens, self._accepted
        self.usage.completion = self._tokens + output.discarded_tokens
        self.usage.cached = output.cached_tokens
        return delta

    def _count(self, token: Token) -> None:
        self._tokens += 1
        if token.phase is _REASONING:
            # The undecided tokens before it were the start of the opening marker.
            self.usage.reasoning += 1 + self._undecided
            self._undecided = 0
        elif token.phase is _UNDECIDED:
            self._undecided += 1
        if token.origin is not _TARGET:
            self._accepted += 1
            self.forced += token.origin is Origin.FORCED

    def _control_text(self, token: Token) -> bytes:
        shown = token.phase is Phase.ANSWER and token.id in self._vocabulary.control
        return self._vocabulary.pieces[token.id] if shown else b""

    def _take(self, delta: Delta, events: list[Content | Call]) -> None:
        for event in events:
            if self._stops and self._stops.found:
                return
            if isinstance(event, Content):
                text = self._content.decode(event.data)
                delta.content += (
                    self._stops.feed(text, self._tokens >= self._min_tokens) if self._stops else text
                )
            else:
                self._end_content(delta)
                call_id = f"call_{secrets.token_hex(12)}"
                delta.calls.append(ToolCall(self._calls, call_id, event.name, event.arguments))
                self._calls += 1

    def _end_content(self, delta: Delta) -> None:
        delta.content += (self._stops.flush() if self._stops else "") + self._content.decode(b"", final=True)

    def _finish(self, delta: Delta, cut: bool) -> None:
        delta.reasoning += self._reasoning.decode(b"", final=True)
        if self._parser:
            self._take(delta, self._parser.finish(cut))
        if self._stops and self._stops.found:
            delta.finish = "stop"
            return
        if self._parser and self._parser.fault and not cut:
            raise RequestError(
                ErrorCode.INVALID_ANSWER, f"The model's tool call is malformed: {self._parser.fault}"
            )
        self._end_content(delta)
        delta.finish = "length" if cut else "tool_calls" if self._calls else "stop"
