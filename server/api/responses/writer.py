"""Writes a reply as the Responses API's items and events. A whole response is its stream's last event."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from thinkgate.server.api.responses.tools import CustomInput, ToolSet
from thinkgate.server.api.writer import answer_tokens, logprob_entries, named_event
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.outputs.events import Delta, ToolCall, Usage
from thinkgate.server.outputs.processor import ProcessedRequest

Events = Iterator[Json]


class ResponsesWriter:
    def __init__(self, model: ServedModel, processed: ProcessedRequest, echoed: Json, tools: ToolSet) -> None:
        self.processed = processed
        self.id = f"resp_{processed.id}"
        self._tools = tools
        self._custom_input = CustomInput()
        self._pieces = model.vocabulary.pieces
        self._common_fields = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.settings.names[0],
            "store": False,
            "truncation": "disabled",
            **echoed,
        }
        self._numbers = count()
        self._output: list[Json] = []
        """The finished items."""
        self._open: Json | None = None
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0
        self._last = Delta(0, [])

    def stream_start(self) -> str:
        response = self._response("in_progress")
        return self._frames(
            {"type": f"response.{state}", "response": response} for state in ("created", "in_progress")
        )

    def stream_delta(self, delta: Delta) -> str:
        return self._frames(self._events(delta))

    def stream_end(self, usage: Usage) -> str:
        response = self._finished(usage)
        return self._frames([{"type": f"response.{response['status']}", "response": response}])

    def stream_error(self, error: ApiError) -> str:
        # Some clients read the flat fields, and others raise only on the nested ones.
        nested = error.body()["error"]
        response = self._response("failed") | {
            "error": {"code": "server_error", "message": nested["message"]}
        }
        return self._frames(
            [nested | {"type": "error", "error": nested}, {"type": "response.failed", "response": response}]
        )

    def full_response(self, choices: Sequence[Delta], usage: Usage) -> Json:
        list(self._events(choices[0]))
        return self._finished(usage)

    def _frames(self, events: Iterable[Json]) -> str:
        numbered = (event | {"sequence_number": next(self._numbers)} for event in events)
        return "".join(map(named_event, numbered))

    def _response(self, status: str) -> Json:
        state = {
            "status": status,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        return self._common_fields | state

    def _finished(self, usage: Usage) -> Json:
        cut = self._last.finish == "length"
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "reasoning_cut": self._last.reasoning_cut,
            "reasoning_end_reason": self._last.reasoning_end,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.completion,
            },
        }

    def _events(self, delta: Delta) -> Events:
        self._last = delta
        if self.processed.requests[0].sampling.logprobs is not None:
            self._logprobs += logprob_entries(answer_tokens(delta.tokens), self._pieces)
        if delta.reasoning:
            yield from self._reasoning(delta.reasoning)
        if delta.content or (delta.finish == "stop" and not self._is_open("message")):
            yield from self._content(delta.content)
        for call in delta.calls:
            yield from self._call(call)
        if delta.finish:
            yield from self._close("incomplete" if delta.finish == "length" else "completed")

    def _reasoning(self, text: str) -> Events:
        """Some clients show only a summary and others pass back only content, so the text goes in both."""
        if not self._is_open("reasoning"):
            yield from self._begin("rs", {"type": "reasoning", "summary": [], "content": []})
            yield self._event(
                "content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""}
            )
            part = {"type": "summary_text", "text": ""}
            yield self._event("reasoning_summary_part.added", summary_index=0, part=part)
        self._texts.append(text)
        yield self._event("reasoning_text.delta", content_index=0, delta=text)
        yield self._event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def _content(self, text: str) -> Events:
        if not self._is_open("message"):
            yield from self._begin("msg", {"type": "message", "role": "assistant", "content": []})
            yield self._event("content_part.added", content_index=0, part=_output_text("", []))
        self._texts.append(text)
        logprobs, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _call(self, call: ToolCall) -> Events:
        tool = self._tools.by_name[call.name]
        if call.starts:
            self._custom_input = CustomInput()
            item = {"call_id": call.id, "name": tool.name} | (
                {"namespace": tool.namespace} if tool.namespace else {}
            )
            if tool.is_custom:
                yield from self._begin("ctc", {"type": "custom_tool_call", **item, "input": ""})
            else:
                yield from self._begin("fc", {"type": "function_call", **item, "arguments": ""})
        if text := self._custom_input.feed(call.arguments) if tool.is_custom else call.arguments:
            self._texts.append(text)
            kind = "custom_tool_call_input" if tool.is_custom else "function_call_arguments"
            yield self._event(f"{kind}.delta", delta=text)
        if call.ends:
            yield from self._close("completed")

    def _is_open(self, kind: str) -> bool:
        return self._open is not None and self._open["type"] == kind

    def _begin(self, prefix: str, item: Json) -> Events:
        yield from self._close("completed")
        self._open = {"id": f"{prefix}_{secrets.token_hex(12)}", **item, "status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": len(self._output), "item": self._open}

    def _close(self, status: str) -> Events:
        text, self._texts = "".join(self._texts), []
        if self._is_open("reasoning"):
            part, summary = {"type": "reasoning_text", "text": text}, {"type": "summary_text", "text": text}
            yield self._event("reasoning_text.done", content_index=0, text=text)
            yield self._event("content_part.done", content_index=0, part=part)
            yield self._event("reasoning_summary_text.done", summary_index=0, text=text)
            yield self._event("reasoning_summary_part.done", summary_index=0, part=summary)
            yield self._end({"summary": [summary], "content": [part], "status": status})
        elif self._is_open("message"):
            output = _output_text(text, self._logprobs)
            yield self._event("output_text.done", content_index=0, text=text, logprobs=self._logprobs)
            yield self._event("content_part.done", content_index=0, part=output)
            yield self._end({"content": [output], "status": status})
        elif self._open is not None:
            yield from self._close_call(text, status)

    def _close_call(self, text: str, status: str) -> Events:
        """Clients run a call when its arguments are done, so a cut one has no such event."""
        assert self._open is not None
        is_custom = self._is_open("custom_tool_call")
        if status == "completed" and is_custom:
            yield self._event("custom_tool_call_input.done", input=text)
        elif status == "completed":
            yield self._event("function_call_arguments.done", name=self._open["name"], arguments=text)
        yield self._end({"input" if is_custom else "arguments": text, "status": status})

    def _end(self, final: Json) -> Json:
        item, self._open = (self._open or {}) | final, None
        self._output.append(item)
        return {"type": "response.output_item.done", "output_index": len(self._output) - 1, "item": item}

    def _event(self, kind: str, **fields: Any) -> Json:
        assert self._open is not None
        return {
            "type": f"response.{kind}",
            "item_id": self._open["id"],
            "output_index": len(self._output),
            **fields,
        }


def _output_text(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
