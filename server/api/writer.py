"""How a route writes the shared events, and what chat and completions have in common."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from thinkgate.engine.protocol import Token
from thinkgate.reasoning.formats import Phase
from thinkgate.server.api.logprobs import ContentLogprobs, ScoredToken
from thinkgate.server.api.protocol import GenerationRequest
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.outputs.detokenizer import Utf8Decoder
from thinkgate.server.outputs.events import Delta, Usage
from thinkgate.server.outputs.processor import ProcessedRequest

# ASCII alone: some clients split lines on U+2028 and its like.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode

_SLICE = 256
# Lists nested this deep in a reply have an entry for each token, and each entry is small.
_PER_TOKEN_DEPTH = 4


def to_json_in_slices(value: Any, depth: int = 0) -> str:
    """The same text as `to_json`, for a large reply: the encoder holds the GIL for as long as one call takes."""
    if isinstance(value, dict):
        members = (f"{to_json(key)}:{to_json_in_slices(inner, depth + 1)}" for key, inner in value.items())
        return "{" + ",".join(members) + "}"
    if not (isinstance(value, list) and value):
        return to_json(value)
    if depth < _PER_TOKEN_DEPTH and isinstance(value[0], dict):
        items = (to_json_in_slices(item, depth + 1) for item in value)
    else:
        items = (to_json(value[start : start + _SLICE])[1:-1] for start in range(0, len(value), _SLICE))
    return "[" + ",".join(items) + "]"


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {to_json(event)}\n\n"


def ending_fields(last: Delta) -> Json:
    """What every route says beside its own reason for finishing."""
    return {
        "reasoning_cut": last.reasoning_cut,
        "reasoning_end_reason": last.reasoning_end,
        "second_thoughts": last.second_thoughts,
        "second_reasoning": last.second_reasoning or None,
        "overruled": [value._asdict() for value in last.overruled],
    }


class Writer(Protocol):
    """One reply on the wire. All but `full_response` return server-sent events, or nothing."""

    processed: ProcessedRequest
    id: str

    def stream_start(self) -> str: ...

    def stream_delta(self, delta: Delta) -> str: ...

    def stream_end(self, usage: Usage) -> str: ...

    def stream_error(self, error: ApiError) -> str: ...

    def full_response(self, choices: Sequence[Delta], usage: Usage) -> Json: ...


class ChoicesWriter:
    """A reply that is a list of `choices`."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: GenerationRequest, processed: ProcessedRequest) -> None:
        self.processed = processed
        self.id = f"{self.id_prefix}-{processed.id}"
        self._model = model
        self._body = body
        self._logprobs = processed.requests[0].sampling.logprobs is not None
        self._per_token = self._logprobs or body.return_token_ids or body.return_token_details
        self._decoders: dict[int, Any] = defaultdict(lambda: Utf8Decoder("replace"))
        self._content_logprobs: dict[int, ContentLogprobs] = defaultdict(
            lambda: ContentLogprobs(model.vocabulary, processed.output_options.show_control_tokens)
        )
        self._common_fields = {"id": self.id, "created": int(time.time()), "model": model.settings.names[0]}
        # Every chunk starts the same way, so that part is encoded once.
        self._chunk_start = (
            "data: " + to_json(self._common_fields | {"object": self.chunk_object})[:-1] + ',"choices":['
        )

    def stream_start(self) -> str:
        return ""

    def stream_delta(self, delta: Delta) -> str:
        if not (delta.reasoning or delta.content or delta.calls or delta.finish or self._per_token):
            return ""
        choice = self._choice(delta, streamed=True)
        if delta.prompt_logprobs:
            return f"{self._chunk_start}{to_json_in_slices(choice, 2)}]}}\n\n"
        return self._chunk(choice)

    def stream_end(self, usage: Usage) -> str:
        asked = self._body.stream_options.include_usage
        counts = f'{self._chunk_start}],"usage":{to_json(_usage(usage))}}}\n\n' if asked else ""
        return counts + "data: [DONE]\n\n"

    def stream_error(self, error: ApiError) -> str:
        return f"data: {to_json(error.body())}\n\ndata: [DONE]\n\n"

    def full_response(self, choices: Sequence[Delta], usage: Usage) -> Json:
        written = [self._choice(choice, streamed=False) for choice in choices]
        return self._common_fields | {
            "object": self.response_object,
            "choices": written,
            "usage": _usage(usage),
        }

    def _text(self, delta: Delta, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs_of(self, delta: Delta, scored: list[ScoredToken]) -> Json:
        raise NotImplementedError

    def _chunk(self, choice: Json) -> str:
        return f"{self._chunk_start}{to_json(choice)}]}}\n\n"

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        choice = {"index": delta.index, **self._text(delta, streamed), "logprobs": None}
        choice["finish_reason"] = delta.finish
        if delta.finish:
            choice |= ending_fields(delta)
        if self._per_token:
            choice |= self._token_fields(delta)
        return choice

    def _token_fields(self, delta: Delta) -> Json:
        tokens, shown = delta.tokens, self.processed.output_options.show_reasoning
        fields: Json = {}
        if not shown:
            # Hidden reasoning must not come back as tokens.
            tokens = [token for token in tokens if token.phase >= Phase.ANSWER or token.answer]
        if self._logprobs:
            pieces = self._model.vocabulary.pieces
            scored = (
                [ScoredToken.whole(pieces[token.id], token.logprobs) for token in tokens if token.logprobs]
                if shown
                else self._content_logprobs[delta.index].read(delta)
            )
            fields["logprobs"] = self._logprobs_of(delta, scored)
        if self._body.return_token_ids:
            fields["token_ids"] = [token.id for token in tokens]
            if delta.finish:
                fields["prompt_token_ids"] = self.processed.requests[delta.index].prompt_token_ids
        if self._body.return_token_details:
            fields["token_details"] = [self._details(delta.index, token) for token in tokens]
            fields["speculation"] = {"drafted": delta.drafted, "accepted": delta.accepted}
        return fields

    def _details(self, index: int, token: Token) -> Json:
        text = self._decoders[index].decode(self._model.vocabulary.pieces[token.id])
        phase = max(token.phase, Phase.REASONING).name.lower()
        return {"id": token.id, "text": text, "phase": phase, "origin": token.origin.name.lower()}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning, "trial_tokens": usage.trial},
    }
