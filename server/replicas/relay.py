"""Carries one HTTP request from the front to a replica's app and back, as ASGI messages.

Serve's proxy picks a replica before it has read the body, so routing by content needs this hop. The front
also outlives a replica, and so can end that replica's requests with an error that clients understand.
"""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from types import SimpleNamespace

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from thinkgate.server.errors import ApiError, is_anthropic
from thinkgate.server.http.body import parse_object, read_body
from thinkgate.server.replicas.affinity import RoutingKey
from thinkgate.server.settings import Limits

logger = logging.getLogger(__name__)

MessageStream = AsyncGenerator[list[Message], None]
"""A response's messages, in batches: each hop between processes costs more than a token does."""

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers")
_INLINE_BYTES = 64 << 10


async def run_app(app: ASGIApp, scope: Scope, body: bytes) -> MessageStream:
    """The replica's half. Closing the generator cancels the request, which frees its sequence."""
    unread: list[Message] = [{"type": "http.request", "body": body}]
    sent: list[Message] = []
    changed = asyncio.Event()

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future[Message]()

    async def send(message: Message) -> None:
        sent.append(message)
        changed.set()

    task = asyncio.ensure_future(app(scope, receive, send))
    task.add_done_callback(lambda _: changed.set())
    try:
        while sent or not task.done():
            await changed.wait()
            changed.clear()
            batch, sent = sent, []
            yield batch
        task.result()
    finally:
        task.cancel()


class Front:
    """The front's half, an ASGI app. `scrape` gives each replica's metrics by its name."""

    def __init__(
        self,
        forward: Callable[[RoutingKey, Scope, bytes], MessageStream],
        scrape: Callable[[], Awaitable[Mapping[str, str]]],
        limits: Limits,
    ) -> None:
        self._forward, self._scrape, self._limits = forward, scrape, limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for stage in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{stage}.complete"})
        elif scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif (
            scope["method"] == "GET" and scope["path"].removeprefix(scope.get("root_path", "")) == "/metrics"
        ):
            metrics = _merged(await self._scrape())
            await Response(metrics, media_type=CONTENT_TYPE_LATEST)(scope, receive, send)
        else:
            with suppress(ClientDisconnect):
                await self._handle(scope, receive, send)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await read_body(Request(scope, receive), self._limits)
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, send)
        routing_key = (
            self._routing_key(body)
            if len(body) < _INLINE_BYTES
            else await asyncio.to_thread(self._routing_key, body)
        )
        reply = self._forward(routing_key, {key: scope[key] for key in _SCOPE_KEYS if key in scope}, body)
        # After the body, all that can be received is that the client has left.
        tasks = [asyncio.ensure_future(work) for work in (_pass_on(reply, scope, receive, send), receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _routing_key(self, body: bytes) -> RoutingKey:
        try:
            return RoutingKey.of(parse_object(body, self._limits))
        except ApiError:
            return RoutingKey()  # Any replica can say what is wrong with it.


async def _pass_on(reply: MessageStream, scope: Scope, receive: Receive, send: Send) -> None:
    start: Message = {}
    started = finished = False
    error = ApiError("The replica that had this request failed; try again.", None, 503, "unavailable")
    try:
        async with aclosing(reply):
            async for batch in reply:
                for message in batch:
                    # The status waits for the first bytes: until then a failure can still be a plain 503.
                    if message["type"] == "http.response.start":
                        start = message
                        continue
                    if not started:
                        started = True
                        await send(start)
                    await send(message)
                    finished = not message.get("more_body")
    except ApiError as refusal:
        error = refusal
    except Exception as cause:
        logger.warning("A replica failed during a request: %s", type(cause).__name__)
    if not started:
        await error.response(scope["path"])(scope, receive, send)
    elif not finished and "event-stream" in Headers(raw=start["headers"]).get("content-type", ""):
        await send({"type": "http.response.body", "body": _error_event(error, scope["path"])})


def _error_event(error: ApiError, path: str) -> bytes:
    if is_anthropic(path):
        return f"event: error\ndata: {json.dumps(error.anthropic_body())}\n\n".encode()
    body = error.body()
    if path.endswith("/responses"):
        return f"event: error\ndata: {json.dumps({**body['error'], **body, 'type': 'error'})}\n\n".encode()
    return f"data: {json.dumps(body)}\n\n".encode()


def _merged(texts: Mapping[str, str]) -> bytes:
    """One exposition, with a `replica` label. Sums would fall when a replica goes, which counters must not."""
    families: dict[str, Metric] = {}
    for replica, text in texts.items():
        for family in text_string_to_metric_families(text):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [s._replace(labels={**s.labels, "replica": replica}) for s in family.samples]
    return generate_latest(SimpleNamespace(collect=families.values))  # type: ignore[arg-type]
