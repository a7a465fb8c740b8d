"""What a reply is made of. A whole reply is its stream's deltas, joined, so the two cannot differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from thinkgate.engine.protocol import Logprobs, Token
from thinkgate.grammar.overruling import Overruled
from thinkgate.reasoning.tracker import ReasoningEnd

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class ToolCall:
    """A whole call, or in a stream that asked for them, a piece of one. A call that is cut never `ends`."""

    index: int
    id: str
    name: str
    arguments: str
    starts: bool = True
    ends: bool = True


@dataclass(slots=True)
class Delta:
    """What one step added to one choice. Within a choice, reasoning comes first, then content, then calls."""

    index: int
    tokens: list[Token]
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] | None = None
    """In a choice's first delta, for every token of the prompt but the first."""
    finish: FinishReason | None = None
    stop_string: str | None = None
    overruled: tuple[Overruled, ...] = ()
    """This and `second_reasoning` are in the delta that finishes."""
    second_reasoning: str = ""
    reasoning_end: ReasoningEnd | None = None
    """This and the fields below are running totals."""
    reasoning_cut: bool = False
    second_thoughts: int = 0
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0

    @classmethod
    def join(cls, deltas: Sequence[Delta]) -> Delta:
        return replace(
            deltas[-1],
            tokens=[token for delta in deltas for token in delta.tokens],
            reasoning="".join(delta.reasoning for delta in deltas),
            content="".join(delta.content for delta in deltas),
            calls=[call for delta in deltas for call in delta.calls],
            prompt_logprobs=deltas[0].prompt_logprobs,
        )


@dataclass(slots=True)
class Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
    trial: int = 0
    """Tokens of an early exit's dropped trial answers, which `completion` and `reasoning` include."""
