"""What a reply is made of. A whole reply is its stream's deltas, joined, so the two cannot differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from thinkgate.engine.protocol import Token

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class ToolCall:
    index: int
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class Delta:
    """What one step added to one choice. Within a choice, reasoning comes first, then content, then calls."""

    index: int
    tokens: list[Token]
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    finish: FinishReason | None = None
    reasoning_cut: bool = False
    """This and the fields below are running totals."""
    drafted: int = 0
    accepted: int = 0

    @classmethod
    def join(cls, deltas: Sequence[Delta]) -> Delta:
        last = deltas[-1]
        return cls(
            last.index,
            [token for delta in deltas for token in delta.tokens],
            "".join(delta.reasoning for delta in deltas),
            "".join(delta.content for delta in deltas),
            [call for delta in deltas for call in delta.calls],
            last.finish,
            last.reasoning_cut,
            last.drafted,
            last.accepted,
        )


@dataclass(slots=True)
class Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
