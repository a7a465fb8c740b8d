"""Turns one choice's tokens into text and calls.

Tokens are read one at a time, so nothing here depends on how many a step brought: with or without
speculation, a stop string ends the reply, and its count, on the same token.
"""

from __future__ import annotations

import codecs
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from thinkgate.engine.protocol import (
    EngineCoreOutput,
    EngineCoreRequest,
    ErrorCode,
    Origin,
    RequestError,
    Token,
)
from thinkgate.grammar.constraints import ToolUse
from thinkgate.grammar.tools import (
    ArgumentsDelta,
    Call,
    CallEvent,
    CallParser,
    CallStart,
    Content,
    IncrementalCallParser,
)
from thinkgate.reasoning.formats import Phase
from thinkgate.reasoning.vocabulary import Vocabulary
from thinkgate.server.outputs.events import Delta, ToolCall, Usage
from thinkgate.server.outputs.stop_strings import StopScanner

Utf8Decoder = codecs.getincrementaldecoder("utf-8")

_REASONING, _UNDECIDED, _FORCED = Phase.REASONING, Phase.UNDECIDED, Origin.FORCED


@dataclass(frozen=True)
class OutputOptions:
    """How a request wants its tokens turned into text."""

    stops: tuple[str, ...] = ()
    keep_stop: bool = False
    show_reasoning: bool = True
    show_control_tokens: bool = False
    stream_calls: bool = False
    """Send a call's name, and then its arguments as they come."""
    prompt_only: bool = False
    """The request wants no tokens. The engine cannot finish without one, which is dropped."""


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
        parser = IncrementalCallParser if options.stream_calls else CallParser
        self._parser = parser(use) if use else None
        self._open_call: ToolCall | None = None
        self._show_control = options.show_control_tokens and request.constraint is None
        self._reasoning, self._content = Utf8Decoder("replace"), Utf8Decoder("replace")
        self._tokens = self._reasoning_tokens = self._undecided = self._calls = 0

    def read(self, output: EngineCoreOutput) -> Delta:
        if self._options.prompt_only:
            output = replace(output, tokens=[], finish="length" if output.finish else None)
        delta = Delta(self._index, output.tokens, prompt_logprobs=output.prompt_logprobs)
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
            delta.overruled, delta.second_reasoning = output.overruled, output.second_reasoning
        if not self._options.show_reasoning:
            delta.reasoning = delta.second_reasoning = ""
        if output.reasoning_end:
            delta.reasoning_end, delta.reasoning_cut = output.reasoning_end, output.reasoning_cut
        delta.drafted, delta.accepted = output.drafted_tokens, output.accepted_tokens
        delta.second_thoughts = output.second_thoughts
        usage = self.usage
        usage.cached = delta.cached_tokens = output.cached_tokens
        usage.trial = output.trial_tokens
        usage.completion = self._tokens + output.discarded_tokens + output.held_tokens + usage.trial
        usage.reasoning = self._reasoning_tokens + usage.trial
        return delta

    def _count(self, token: Token) -> None:
        self._tokens += 1
        if token.phase is _REASONING:
            # The undecided tokens before it were the start of the opening marker.
            self._reasoning_tokens += 1 + self._undecided
            self._undecided = 0
        elif token.phase is _UNDECIDED:
            self._undecided += 1
        if token.origin is _FORCED:
            self.forced += 1

    def _control_text(self, token: Token) -> bytes:
        shown = token.phase is Phase.ANSWER and token.id in self._vocabulary.control
        return self._vocabulary.pieces[token.id] if shown else b""

    def _take(self, delta: Delta, events: Sequence[CallEvent]) -> None:
        for event in events:
            if self._stops and self._stops.found:
                return
            if isinstance(event, Content):
                text = self._content.decode(event.data)
                delta.content += (
                    self._stops.feed(text, self._tokens >= self._min_tokens) if self._stops else text
                )
            else:
                self._take_call(delta, event)

    def _take_call(self, delta: Delta, event: Call | CallStart | ArgumentsDelta) -> None:
        """A delta has at most one piece of each call."""
        if self._open_call is None:
            assert not isinstance(event, ArgumentsDelta)
            self._end_content(delta)
            arguments = event.arguments if isinstance(event, Call) else ""
            self._open_call = ToolCall(
                self._calls, f"call_{secrets.token_hex(12)}", event.name, arguments, ends=False
            )
            delta.calls.append(self._open_call)
        elif not delta.calls:
            delta.calls.append(replace(self._open_call, arguments="", starts=False))
        if isinstance(event, ArgumentsDelta):
            delta.calls[-1].arguments += event.text
        elif isinstance(event, Call):
            delta.calls[-1].ends, self._open_call = True, None
            self._calls += 1

    def _end_content(self, delta: Delta) -> None:
        delta.content += (self._stops.flush() if self._stops else "") + self._content.decode(b"", final=True)

    def _finish(self, delta: Delta, cut: bool) -> None:
        delta.reasoning += self._reasoning.decode(b"", final=True)
        if self._parser:
            self._take(delta, self._parser.finish(cut))
        if self._stops and self._stops.found:
            delta.finish, delta.stop_string = "stop", self._stops.found
            return
        if self._parser and self._parser.error and not cut:
            message = f"The model's tool call is malformed: {self._parser.error}"
            raise RequestError(ErrorCode.INVALID_ANSWER, message, in_tools=True)
        self._end_content(delta)
        delta.finish = "length" if cut else "tool_calls" if self._calls else "stop"
