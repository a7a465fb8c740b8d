"""Writes a reply as Anthropic's content blocks and events. A whole message is what its events add up to."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from thinkgate.server.api.sealed_reasoning import seal
from thinkgate.server.api.writer import ending_fields, named_event
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.outputs.events import Delta, ToolCall, Usage
from thinkgate.server.outputs.processor import ProcessedRequest

Events = Iterator[Json]


class MessagesWriter:
    def __init__(
        self, model: ServedModel, processed: ProcessedRequest, omit_thinking: bool, fills_context: bool
    ) -> None:
        """`fills_context` says that the context, and not the request's `max_tokens`, limits the reply."""
        self.processed = processed
        self.id = f"msg_{processed.id}"
        self._common_fields = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": model.settings.names[0],
        }
        self._omit_thinking = omit_thinking
        self._length_reason = "model_context_window_exceeded" if fills_context else "max_tokens"
        self._content: list[Json] = []
        """The finished blocks."""
        self._open: Json | None = None
        self._texts: list[str] = []
        self._last: Delta | None = None

    def stream_start(self) -> str:
        """`message_start` waits for the first token, since it says how much of the prompt was cached."""
        return ""

    def stream_delta(self, delta: Delta) -> str:
        start = ""
        if self._last is None:
            usage = Usage(len(self.processed.requests[0].prompt_token_ids), delta.cached_tokens)
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}
            start = named_event({"type": "message_start", "message": self._common_fields | empty})
        return start + "".join(map(named_event, self._events(delta)))

    def stream_end(self, usage: Usage) -> str:
        last = {"type": "message_delta", "delta": self._ending(), "usage": _usage(usage)}
        return named_event(last) + named_event({"type": "message_stop"})

    def stream_error(self, error: ApiError) -> str:
        return named_event(error.anthropic_body())

    def full_response(self, choices: Sequence[Delta], usage: Usage) -> Json:
        list(self._events(choices[0]))
        return self._common_fields | {"content": self._content, **self._ending(), "usage": _usage(usage)}

    def _ending(self) -> Json:
        last = self._last
        assert last is not None and last.finish is not None
        stopped = "stop_sequence" if last.stop_string else "end_turn"
        return {
            "stop_reason": {"stop": stopped, "tool_calls": "tool_use", "length": self._length_reason}[
                last.finish
            ],
            "stop_sequence": last.stop_string,
            **ending_fields(last),
        }

    def _events(self, delta: Delta) -> Events:
        self._last = delta
        if delta.reasoning:
            if not self._is_open("thinking"):
                yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
            self._texts.append(delta.reasoning)
            if not self._omit_thinking:
                yield self._delta({"type": "thinking_delta", "thinking": delta.reasoning})
        if delta.content or delta.finish == "stop":
            if not self._is_open("text"):
                yield from self._begin({"type": "text", "text": ""})
            if delta.content:
                self._texts.append(delta.content)
                yield self._delta({"type": "text_delta", "text": delta.content})
        for call in delta.calls:
            yield from self._call(call)
        if delta.finish:
            yield from self._close()

    def _call(self, call: ToolCall) -> Events:
        if call.starts:
            call_id = "toolu_" + call.id.removeprefix("call_")
            yield from self._begin({"type": "tool_use", "id": call_id, "name": call.name, "input": {}})
        if call.arguments:
            self._texts.append(call.arguments)
            yield self._delta({"type": "input_json_delta", "partial_json": call.arguments})
        if call.ends:
            yield from self._close()

    def _is_open(self, kind: str) -> bool:
        return self._open is not None and self._open["type"] == kind

    def _begin(self, block: Json) -> Events:
        yield from self._close()
        self._open = block
        yield {"type": "content_block_start", "index": len(self._content), "content_block": block}

    def _delta(self, change: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._content), "delta": change}

    def _close(self) -> Events:
        if self._open is None:
            return
        text, block = "".join(self._texts), dict(self._open)
        if block["type"] == "thinking":
            block["thinking"], omitted = ("", text) if self._omit_thinking else (text, "")
            block["signature"] = seal(omitted)
            yield self._delta({"type": "signature_delta", "signature": block["signature"]})
        elif block["type"] == "text":
            block["text"] = text
        elif not self.processed.output_options.stream_calls:
            block["input"] = json.loads(text)
        yield {"type": "content_block_stop", "index": len(self._content)}
        self._content.append(block)
        self._open, self._texts = None, []


def _usage(usage: Usage) -> Json:
    """Anthropic's three counts of the input add up to the prompt. Caching here costs nothing extra."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning, "trial_tokens": usage.trial},
    }
