"""Deadlines that only the process which owns the sockets can keep: for headers, and for uploads at shutdown."""

from __future__ import annotations

import asyncio
from http import HTTPStatus
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from thinkgate.server.errors import ApiError

MAX_HEADER_BYTES = 64 << 10


class BoundedProtocol(HttpToolsProtocol):
    """Uvicorn waits for a request's headers without end, and keeps all that arrive."""

    def __init__(self, *args: Any, header_timeout: float, **options: Any) -> None:
        super().__init__(*args, **options)
        self._header_timeout = header_timeout
        self._header_timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0
        self._in_body = False
        self._in_headers = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._in_body:
            # The parser gets what the limit allows, and the rest only if the headers ended within that.
            room = MAX_HEADER_BYTES - self._header_bytes
            self._header_bytes += len(data[:room])
            super().data_received(data[:room])
            data = data[room:]
            if self._header_bytes >= MAX_HEADER_BYTES:
                message = f"The request's headers are larger than {MAX_HEADER_BYTES} bytes."
                return self._refuse(ApiError(message, status=431, code="headers_too_large"))
        if data and not self.transport.is_closing():
            super().data_received(data)
        # Any byte stops uvicorn's keep-alive timer, also one that never becomes a request.
        if self._idle():
            self._start_timer()

    def on_message_begin(self) -> None:
        self._in_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._stop_timer()
        self._header_bytes, self._in_headers, self._in_body = 0, False, True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_body = False
        super().on_message_complete()

    def _idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _start_timer(self) -> None:
        self._header_timer = self._header_timer or self.loop.call_later(self._header_timeout, self._expire)

    def _stop_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        self._header_timer = None

    def _expire(self) -> None:
        message = f"The request's headers did not arrive in {self._header_timeout:g} s (--client-timeout)."
        self._refuse(ApiError(message, status=408, code="upload_timeout"))

    def _refuse(self, error: ApiError) -> None:
        """A client that has begun no request, or is still reading a reply, would misread an answer."""
        if self._in_headers and self._idle() and not self.transport.is_closing():
            response = error.response()
            lines = [
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode(),
                b"connection: close",
            ]
            lines += [name + b": " + value for name, value in response.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"", bytes(response.body)]))
        self.transport.close()


class Uploads:
    """ASGI middleware that can fail every request whose body is still arriving, with the route's own error."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._deadline: float | None = None
        self._waits: set[asyncio.Timeout] = set()

    def interrupt(self) -> None:
        self._deadline = asyncio.get_running_loop().time()
        for wait in self._waits:
            wait.reschedule(self._deadline)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        uploading = True

        async def interruptible() -> Message:
            nonlocal uploading
            message = await (self._receive(receive) if uploading else receive())
            uploading = bool(message.get("more_body"))
            return message

        await self._app(scope, interruptible, send)

    async def _receive(self, receive: Receive) -> Message:
        wait = asyncio.timeout_at(self._deadline)
        try:
            async with wait:
                self._waits.add(wait)
                return await receive()
        except TimeoutError:
            raise ApiError(
                "The server is shutting down; try again shortly.", None, 503, "unavailable"
            ) from None
        finally:
            self._waits.discard(wait)
