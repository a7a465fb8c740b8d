"""Writes a reply as the Responses API's items and events. A whole response is its stream's last event."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from starlette.responses import Response

from thinkgate.server.api.custom_tools import CustomInput
from thinkgate.server.api.logprobs import ContentLogprobs, logprob_entries
from thinkgate.server.api.responses.tools import ClientTool, ToolSet
from thinkgate.server.api.sealed_reasoning import seal
from thinkgate.server.api.writer import ending_fields, named_event
from thinkgate.server.errors import OVERFLOW, ApiError, Json
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.outputs.events import Delta, ToolCall, Usage
from thinkgate.server.outputs.processor import ProcessedRequest

Events = Iterator[Json]


class _Envelope:
    """The response object around the output items, and the numbering of its stream's events."""

    def __init__(self, model: ServedModel, request_id: str, echoed: Json) -> None:
        self.id = f"resp_{request_id}"
        self._common_fields = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.settings.names[0],
            "store": False,
            **echoed,
        }
        self._numbers = count()
        self._output: list[Json] = []
        """The finished items."""

    def stream_start(self) -> str:
        response = self._response("in_progress")
        return self._frames(
            {"type": f"response.{state}", "response": response} for state in ("created", "in_progress")
        )

    def stream_error(self, error: ApiError) -> str:
        # Some clients read the flat fields, and others raise only on the nested ones.
        nested, code = error.body()["error"], OVERFLOW if error.code == OVERFLOW else "server_error"
        response = self._response("failed") | {"error": {"code": code, "message": nested["message"]}}
        return self._frames(
            [nested | {"type": "error", "error": nested}, {"type": "response.failed", "response": response}]
        )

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


class StreamedOverflow(ApiError):
    """An overflow as OpenAI reports it to a stream, in `response.failed`. Codex then compacts its history."""

    def __init__(self, error: ApiError, model: ServedModel) -> None:
        super().__init__(error.message, error.param, error.status, error.code)
        required = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        self._envelope = _Envelope(model, secrets.token_hex(16), required)

    def response(self, path: str = "") -> Response:
        events = self._envelope.stream_start() + self._envelope.stream_error(self)
        return Response(events, media_type="text/event-stream")


class ResponsesWriter(_Envelope):
    def __init__(self, model: ServedModel, processed: ProcessedRequest, echoed: Json, tools: ToolSet) -> None:
        super().__init__(model, processed.id, echoed)
        self.processed = processed
        self._tools = tools
        self._custom_input = CustomInput()
        self._pieces = model.vocabulary.pieces
        self._open: Json | None = None
        self._texts: list[str] = []
        self._content_logprobs = ContentLogprobs(
            model.vocabulary, processed.output_options.show_control_tokens
        )
        self._logprobs: list[Json] = []
        """Those of the open message."""
        self._last = Delta(0, [])

    def stream_delta(self, delta: Delta) -> str:
        return self._frames(self._events(delta))

    def stream_end(self, usage: Usage) -> str:
        response = self._finished(usage)
        return self._frames([{"type": f"response.{response['status']}", "response": response}])

    def full_response(self, choices: Sequence[Delta], usage: Usage) -> Json:
        list(self._events(choices[0]))
        return self._finished(usage)

    def _finished(self, usage: Usage) -> Json:
        cut = self._last.finish == "length"
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            **ending_fields(self._last),
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning, "trial_tokens": usage.trial},
                "total_tokens": usage.prompt + usage.completion,
            },
        }

    def _events(self, delta: Delta) -> Events:
        self._last = delta
        logprobs = []
        if self.processed.requests[0].sampling.logprobs is not None:
            logprobs = logprob_entries(self._content_logprobs.read(delta), self._pieces)
        if delta.reasoning:
            yield from self._reasoning(delta.reasoning)
        if delta.content or logprobs or (delta.finish == "stop" and not self._is_open("message")):
            yield from self._content(delta.content, logprobs)
        for call in delta.calls:
            yield from self._call(call)
        if delta.finish:
            yield from self._close("incomplete" if delta.finish == "length" else "completed")

    def _reasoning(self, text: str) -> Events:
        """Some clients show only a summary and others pass back only content, so the finished item has both.

        Others show every delta of either kind, so each piece is streamed once, as the summary.
        """
        if not self._is_open("reasoning"):
            yield from self._begin("rs", {"type": "reasoning", "summary": [], "content": []})
            yield self._event(
                "content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""}
            )
            part = {"type": "summary_text", "text": ""}
            yield self._event("reasoning_summary_part.added", summary_index=0, part=part)
        self._texts.append(text)
        yield self._event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def _content(self, text: str, logprobs: list[Json]) -> Events:
        if not self._is_open("message"):
            yield from self._begin("msg", {"type": "message", "role": "assistant", "content": []})
            yield self._event("content_part.added", content_index=0, part=_output_text("", []))
        self._texts.append(text)
        self._logprobs += logprobs
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _call(self, call: ToolCall) -> Events:
        tool = self._tools.by_name[call.name]
        if call.starts:
            self._custom_input = CustomInput()
            yield from self._begin(*_call_item(tool, call.id))
        text = self._custom_input.feed(call.arguments) if tool.kind == "custom" else call.arguments
        self._texts.append(text)
        if text and tool.kind != "tool_search":
            kind = "custom_tool_call_input" if tool.kind == "custom" else "function_call_arguments"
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
            yield self._end(
                {"summary": [summary], "content": [part], "encrypted_content": seal(text), "status": status}
            )
        elif self._is_open("message"):
            output = _output_text(text, self._logprobs)
            yield self._event("output_text.done", content_index=0, text=text, logprobs=self._logprobs)
            yield self._event("content_part.done", content_index=0, part=output)
            yield self._end({"content": [output], "status": status})
            self._logprobs = []
        elif self._is_open("tool_search_call"):
            arguments = json.loads(text) if status == "completed" else {}
            yield self._end({"arguments": arguments, "status": status})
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


def _call_item(tool: ClientTool, call_id: str) -> tuple[str, Json]:
    """The prefix of a call's item id, and the item before its arguments have come."""
    if tool.kind == "tool_search":
        return "tsc", {"type": "tool_search_call", "call_id": call_id, "execution": "client", "arguments": {}}
    named = {"call_id": call_id, "name": tool.name} | (
        {"namespace": tool.namespace} if tool.namespace else {}
    )
    if tool.kind == "custom":
        return "ctc", {"type": "custom_tool_call", **named, "input": ""}
    return "fc", {"type": "function_call", **named, "arguments": ""}


def _output_text(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
