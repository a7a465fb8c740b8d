"""One generating request, from its body to its last byte, for any route.

However it ends (an answer, an error, a client that leaves or stops reading), its sequences are freed, and a
client that is still there is told why. Headers wait until the engine has admitted the request.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from sse_starlette.event import ServerSentEvent
from sse_starlette.sse import EventSourceResponse
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from thinkgate.engine.protocol import RequestError
from thinkgate.server.api.writer import Writer, to_json, to_json_in_slices
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.generation import OutputProcessor
from thinkgate.server.http.body import parse_object, read_body
from thinkgate.server.http.middleware import default_salt, record_of
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.outputs.events import Delta
from thinkgate.server.outputs.processor import ProcessedRequest
from thinkgate.server.service import Service

logger = logging.getLogger(__name__)

T = TypeVar("T")
Prepare = Callable[[Json, ServedModel], Writer]

# Proxies cut a silent stream, and hidden reasoning or a held-back answer is silent for long.
_PING_SECONDS = 15
_MAX_TOKENS_ON_LOOP = 4096
# A larger body leaves the queue if its client does. Preparing a smaller one costs less than watching for that.
_MAX_UNWATCHED_BYTES = 64 << 10


@dataclass(frozen=True, eq=False)
class Endpoint:
    """A route as a plain ASGI app, so that one scope holds the request's sequences until its last byte."""

    service: Service
    prepare: Prepare
    ping: ServerSentEvent | None = None
    """What keeps a silent stream open. None is a comment."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _RequestHandler(self, Request(scope, receive), send).run()


async def _unless(lost: Coroutine[Any, Any, None], work: Coroutine[Any, Any, T]) -> T:
    """The result of `work`, unless the client is `lost` first."""
    working, leaving = asyncio.create_task(work), asyncio.create_task(lost)
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.gather(working, leaving, return_exceptions=True)


class _WriteWatchdog:
    """One timer for all of a stream's writes, since sse-starlette's sets and cancels one for every chunk."""

    def __init__(self, send: Send, timeout: float) -> None:
        self._send = send
        self._timeout = timeout
        self._started: float | None = None

    async def send(self, message: Message) -> None:
        self._started = self._started or time.monotonic()
        await self._send(message)
        self._started = None

    async def until_blocked(self) -> None:
        blocked = 0.0
        while blocked < self._timeout:
            await asyncio.sleep(self._timeout - blocked)
            blocked = time.monotonic() - self._started if self._started else 0.0


class _RequestHandler:
    def __init__(self, endpoint: Endpoint, request: Request, send: Send) -> None:
        self._endpoint = endpoint
        self._service = endpoint.service
        self._limits = endpoint.service.settings.limits
        self._request = request
        self._send = send
        self._record = record_of(request.scope)
        self._arrival = time.monotonic()
        self._processed: ProcessedRequest | None = None
        self._stream_ended = False

    async def run(self) -> None:
        try:
            with self._service.reserve(1):
                body = await read_body(self._request, self._limits)
                preparing = self._service.off_loop(len(body), partial(self._prepare, body))
                if len(body) > _MAX_UNWATCHED_BYTES:
                    preparing = _unless(self._until_disconnect(), preparing)
                writer, outputs = await preparing
            del body
            processed = self._processed = writer.processed
            respond = self._stream if processed.requests[0].streamed else self._respond_in_full
            with self._service.reserve(len(processed.requests)), closing(outputs):
                try:
                    await respond(outputs, writer)
                finally:
                    self._note(outputs, writer)
        except ClientDisconnect:
            self._count_failure("client_left")
        except Exception as error:
            await self._respond(self._as_api_error(error).response(self._request.scope["path"]))

    def _prepare(self, body: bytes) -> tuple[Writer, OutputProcessor]:
        """All the work whose cost the request decides. It runs off the event loop."""
        data = parse_object(body, self._limits)
        if data.get("cache_salt") in (None, ""):
            data["cache_salt"] = default_salt(self._request.scope)
        writer = self._endpoint.prepare(data, self._service.model)
        return writer, OutputProcessor(self._service, writer.processed, self._arrival)

    async def _stream(self, outputs: OutputProcessor, writer: Writer) -> None:
        await _unless(self._until_disconnect(), outputs.admit())
        ping = self._endpoint.ping
        response = EventSourceResponse(
            self._events(outputs, writer),
            ping=_PING_SECONDS,
            ping_message_factory=(lambda: ping) if ping else None,
            sep="\n",
            # At SIGTERM it would end the stream without a word. Stopping the service ends it with an error.
            shutdown_grace_period=math.inf,
        )
        writes = _WriteWatchdog(self._send, self._limits.client_timeout)
        await _unless(
            writes.until_blocked(), response(self._request.scope, self._request.receive, writes.send)
        )
        if not self._stream_ended:
            raise ClientDisconnect

    async def _events(self, outputs: OutputProcessor, writer: Writer) -> AsyncIterator[bytes]:
        """One write for each step. Bytes go out as they are, so one write can hold several events."""
        try:
            if opening := writer.stream_start():
                yield opening.encode()
            async with aclosing(outputs.deltas()) as deltas:
                async for delta in deltas:
                    if delta.prompt_logprobs:
                        yield (await asyncio.to_thread(writer.stream_delta, delta)).encode()
                    elif events := writer.stream_delta(delta):
                        yield events.encode()
            last = writer.stream_end(outputs.usage())
        except Exception as error:
            last = writer.stream_error(self._as_api_error(error))
        self._stream_ended = True
        yield last.encode()

    async def _respond_in_full(self, outputs: OutputProcessor, writer: Writer) -> None:
        choices = await _unless(
            self._until_disconnect(), self._collect(outputs, len(writer.processed.requests))
        )

        usage = outputs.usage()

        def encode(serialize: Callable[[Json], str]) -> str:
            return serialize(writer.full_response([Delta.join(choice) for choice in choices], usage))

        # With logprobs or token ids a reply can run to many megabytes.
        has_logprobs = writer.processed.requests[0].sampling.logprobs is not None
        is_large = has_logprobs or usage.prompt * len(choices) + usage.completion > _MAX_TOKENS_ON_LOOP
        text = await asyncio.to_thread(encode, to_json_in_slices) if is_large else encode(to_json)
        await self._respond(Response(text, media_type="application/json"))

    async def _collect(self, outputs: OutputProcessor, count: int) -> list[list[Delta]]:
        await outputs.admit()
        choices: list[list[Delta]] = [[] for _ in range(count)]
        async with aclosing(outputs.deltas()) as deltas:
            async for delta in deltas:
                choices[delta.index].append(delta)
        return choices

    async def _until_disconnect(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    def _as_api_error(self, error: Exception) -> ApiError:
        """What the client is told of `error`."""
        if isinstance(error, ApiError):
            reported = error
        elif isinstance(error, RequestError) and self._processed:
            reported = ApiError.from_engine(error, self._processed.constraint_param)
        else:
            logger.error("id=%s failed", self._record.id, exc_info=error)
            message = f"The server failed; its log has the cause, under {self._record.id}."
            reported = ApiError(message, None, 500, "internal_error")
        self._count_failure(reported.code)
        return reported

    def _count_failure(self, code: str) -> None:
        self._record.notes["error"] = code
        self._service.metrics.failures[code].inc()

    def _note(self, outputs: OutputProcessor, writer: Writer) -> None:
        usage, notes = outputs.usage(), self._record.notes
        notes.update(reply=writer.id, prompt=usage.prompt, cached=usage.cached, completion=usage.completion)
        notes.update(reasoning=usage.reasoning, finish=",".join(sorted(set(outputs.finishes))) or "-")
