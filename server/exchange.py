"""One generating request, from its body to its last byte, for any route.

However it ends (an answer, an error, a client that leaves or stops reading), its sequences are freed, and a
client that is still there is told why. Headers wait until the engine has admitted the request.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from engine.messages import RequestError
from server.api.writer import Writer, to_json
from server.body import parse_object, read_body
from server.errors import ApiError, Json
from server.guards import record_of
from server.prompts.model import ServedModel
from server.replies.events import Delta
from server.replies.reply import Reply
from server.service import Service

logger = logging.getLogger(__name__)

Prepare = Callable[[Json, ServedModel], Writer]

_PING_SECONDS = 15.0
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


@dataclass(frozen=True, eq=False)
class Endpoint:
    """A route as a plain ASGI app, which keeps a framework's per-chunk work off the streams."""

    service: Service
    prepare: Prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self.service, Request(scope, receive), send).run(self.prepare)


class _Exchange:
    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service = service
        self._limits = service.settings.limits
        self._request = request
        self._send = send
        self._notes = record_of(request.scope).notes
        self._arrival = self._last_write = time.monotonic()
        self._writer: Writer | None = None
        self._streaming = self._writing = False

    async def run(self, prepare: Prepare) -> None:
        try:
            with self._service.places(1):
                writer = self._writer = await self._prepare(prepare)
            self._notes["reply"] = writer.id
            reply = Reply(self._service, writer.job, self._arrival)
            with self._service.places(len(writer.job.requests)), closing(reply):
                try:
                    await self._while_connected(self._answer(reply, writer))
                finally:
                    self._note(reply)
        except ClientDisconnect:
            self._count_failure("client_left")
        except Exception as error:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._fail(self._explain(error)), self._limits.client_timeout)

    async def _prepare(self, prepare: Prepare) -> Writer:
        body, model = await read_body(self._request, self._limits), self._service.model
        return await self._service.off_loop(
            len(body), lambda: prepare(parse_object(body, self._limits), model)
        )

    async def _answer(self, reply: Reply, writer: Writer) -> None:
        await reply.admit()
        async with aclosing(reply.deltas()) as deltas:
            if writer.job.requests[0].streamed:
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self._streaming = True
                await self._write(writer.opening())
                async for delta in deltas:
                    if events := writer.step(delta):
                        await self._write(events)
                return await self._write(writer.closing(reply.usage()), last=True)
            choices: list[list[Delta]] = [[] for _ in writer.job.requests]
            async for delta in deltas:
                choices[delta.index].append(delta)

        def encode() -> str:
            return to_json(writer.whole([Delta.join(choice) for choice in choices], reply.usage()))

        # With logprobs a reply can run to many megabytes.
        text = (
            encode() if writer.job.requests[0].sampling.logprobs is None else await asyncio.to_thread(encode)
        )
        await self._respond(Response(text, media_type="application/json"))

    async def _while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        working, leaving = asyncio.create_task(work), asyncio.create_task(self._until_disconnect())
        tick = min(_PING_SECONDS, self._limits.client_timeout / 2)
        try:
            while not working.done():
                await asyncio.wait((working, leaving), timeout=tick, return_when=asyncio.FIRST_COMPLETED)
                if not working.done():
                    if leaving.done():
                        raise ClientDisconnect
                    await self._keep_alive(tick)
            working.result()
        finally:
            working.cancel()
            leaving.cancel()
            await asyncio.gather(working, leaving, return_exceptions=True)

    async def _until_disconnect(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass

    async def _keep_alive(self, tick: float) -> None:
        """Proxies cut a silent stream, and hidden reasoning or a held-back answer is silent for long."""
        silence = time.monotonic() - self._last_write
        if self._writing and silence > self._limits.client_timeout:
            raise ClientDisconnect
        if self._streaming and not self._writing and silence > tick:
            try:
                await asyncio.wait_for(self._send(_body(": ping\n\n")), self._limits.client_timeout)
            except TimeoutError:
                raise ClientDisconnect from None

    async def _write(self, events: str, last: bool = False) -> None:
        self._writing, self._last_write = True, time.monotonic()
        await self._send(_body(events, last))
        self._writing = False

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    def _explain(self, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError) and self._writer:
            return ApiError.from_engine(error, self._writer.job.blame(error.message))
        request_id = record_of(self._request.scope).id
        logger.error("id=%s failed", request_id, exc_info=error)
        return ApiError(
            f"The server failed; its log has the cause, under {request_id}.", None, 500, "internal_error"
        )

    async def _fail(self, error: ApiError) -> None:
        self._count_failure(error.code)
        if self._streaming and self._writer:
            await self._write(self._writer.failure(error), last=True)
        else:
            await self._respond(error.response())

    def _count_failure(self, code: str) -> None:
        self._notes["error"] = code
        self._service.metrics.failures[code].inc()

    def _note(self, reply: Reply) -> None:
        usage = reply.usage()
        self._notes.update(prompt=usage.prompt, cached=usage.cached, completion=usage.completion)
        self._notes.update(reasoning=usage.reasoning, finish=",".join(sorted(set(reply.finishes))) or "-")


def _body(text: str, last: bool = False) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": not last}
