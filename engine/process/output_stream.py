"""The server's end of one request: outputs as they arrive, merged while the reader is behind."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from thinkgate.engine.protocol import EngineCoreOutput, ErrorCode, RequestError


class OutputStream:
    def __init__(self, abort: Callable[[], None], max_backlog: int | None) -> None:
        self._abort = abort
        self._max_backlog = max_backlog
        self._unread: EngineCoreOutput | None = None
        self._error: RequestError | None = None
        self._admitted = self._over = False
        self._changed = asyncio.Event()

    async def admitted(self) -> None:
        """Wait until the constraint has compiled. After this, a failure is no longer the request's own fault."""
        while not self._admitted:
            if self._error is not None:
                raise self._error
            await self._change()

    def cancel(self) -> None:
        self.fail(RequestError(ErrorCode.UNAVAILABLE, "The request was cancelled."))

    def __aiter__(self) -> OutputStream:
        return self

    async def __anext__(self) -> EngineCoreOutput:
        while self._unread is None:
            if self._error is not None:
                raise self._error
            if self._over:
                raise StopAsyncIteration
            await self._change()
        output, self._unread = self._unread, None
        return output

    def deliver(self, output: EngineCoreOutput) -> None:
        if output.error is not None:
            self.fail(output.error)
            return
        if self._unread is not None:
            # Only what was left unread counts, since a withheld answer arrives all at once.
            if self._max_backlog is not None and len(self._unread.tokens) > self._max_backlog:
                self._unread = None
                message = f"The client fell more than {self._max_backlog} tokens behind in reading the reply."
                self.fail(RequestError(ErrorCode.SLOW_READER, message))
                return
            self._unread.tokens += output.tokens
            output.tokens = self._unread.tokens
            output.prompt_logprobs = output.prompt_logprobs or self._unread.prompt_logprobs
        self._unread, self._admitted, self._over = output, True, output.finish is not None
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        if not self._over:
            self._over, self._error = True, error
            self._abort()
            self._changed.set()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
