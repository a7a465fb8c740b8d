"""What the input processor hands on: the engine's requests, and how their tokens become a reply."""

from __future__ import annotations

from dataclasses import dataclass

from thinkgate.engine.protocol import EngineCoreRequest
from thinkgate.server.outputs.detokenizer import OutputOptions


@dataclass(frozen=True)
class ProcessedRequest:
    """A request, checked and ready for the engine."""

    id: str
    requests: list[EngineCoreRequest]
    """One for each choice."""
    output_options: OutputOptions
    constraint_param: str | None
    """The request field that an error about the answer's constraint names."""
