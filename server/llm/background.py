"""Runs the service on an event loop of its own, in a thread, so that the caller may have any loop or none."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import aclosing, closing
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from thinkgate.engine.protocol import RequestError
from thinkgate.server.api import chat
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.generation import OutputProcessor
from thinkgate.server.http.body import parse_object
from thinkgate.server.llm.bodies import Bodies
from thinkgate.server.llm.reply import Chunk, Error, Reply
from thinkgate.server.llm.waiting import wait, watch_cancellation
from thinkgate.server.outputs.events import Delta
from thinkgate.server.service import Service

T = TypeVar("T")
OnChunk = Callable[[Chunk[Any]], object]

# A request that was open in this many deaths of the engine may be their cause.
_MAX_ATTEMPTS = 3
_RETRY_SECONDS = 0.1
_CLOSED = "This LLM is closed; make a new one."


class BackgroundService:
    """`submit`, `stream` and `close` may be called from any thread. The coroutines run on the service's loop."""

    def __init__(self, service: Service) -> None:
        """Returns once the model has loaded. If that fails or is interrupted, nothing is left running."""
        self.service = service
        # A second batch waits in the engine, so that a free slot never waits for a template and a tokenizer.
        self.width = 2 * service.settings.engine.max_num_seqs
        self._slots = asyncio.Semaphore(self.width)
        self._bodies = Bodies()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._closed = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="thinkgate", daemon=True)
        self._thread.start()
        try:
            wait(self.submit(service.start))
        except BaseException:
            self.close()
            raise

    def submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        """Cancelling the future cancels the work, which frees its sequences."""
        if os.getpid() != self._pid:
            raise Error(
                "An LLM cannot be used in a forked process; pass it a list, or use threads.", "closed"
            )
        with self._lock:
            if self._closed:
                raise Error(_CLOSED, "closed")
            return asyncio.run_coroutine_threadsafe(self._guarded(work), self._loop)

    def stream(
        self, work: Callable[[OnChunk], Coroutine[Any, Any, Reply[T]]]
    ) -> Generator[Chunk[T], None, None]:
        """The chunks that `work` sends, and then its reply. Closing the generator cancels the work."""
        chunks: SimpleQueue[Chunk[T] | None] = SimpleQueue()
        future = self.submit(partial(work, chunks.put))
        try:
            future.add_done_callback(lambda _: chunks.put(None))
            check = watch_cancellation()
            for chunk in iter(chunks.get, None):
                check()
                yield chunk
            yield Chunk(reply=future.result())
        finally:
            future.cancel()

    def close(self) -> None:
        """Returns once the engine's processes have ended. Open requests fail."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        # The garbage collector may call this on the service's own thread.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    async def complete(self, body: Json, on_chunk: OnChunk | None = None) -> Json:
        """What the chat route answers to `body`. A restart of the engine is waited out, unless chunks were sent."""
        attempts = 0
        async with self._slots, self._bodies.written(body) as text:
            while True:
                while self.service.alive and not self.service.ready:
                    await asyncio.sleep(_RETRY_SECONDS)
                if not self.service.alive:
                    raise Error("The engine kept failing and was given up; make a new LLM.", "unavailable")
                try:
                    return await self._attempt(text, on_chunk)
                except ApiError as error:
                    attempts += 1
                    if error.status != 503 or on_chunk or attempts == _MAX_ATTEMPTS:
                        raise Error(error.message, error.code) from None

    async def _attempt(self, body: bytes, on_chunk: OnChunk | None) -> Json:
        writer, outputs = await self.service.off_loop(
            len(body), partial(self._prepare, body, time.monotonic())
        )
        deltas: list[Delta] = []
        try:
            with closing(outputs):
                await outputs.admit()
                async with aclosing(outputs.deltas()) as stream:
                    async for delta in stream:
                        deltas.append(delta)
                        if on_chunk and (delta.reasoning or delta.content):
                            on_chunk(Chunk(delta.reasoning, delta.content))
        except RequestError as error:
            raise ApiError.from_engine(error, writer.processed.constraint_param) from None
        return writer.full_response([Delta.join(deltas)], outputs.usage())

    def _prepare(self, body: bytes, arrival: float) -> tuple[chat.ChatWriter, OutputProcessor]:
        writer = chat.prepare(parse_object(body, self.service.settings.limits), self.service.model)
        return writer, OutputProcessor(self.service, writer.processed, arrival)

    async def _guarded(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            return await work()
        except asyncio.CancelledError:
            if self._closed:
                raise Error(_CLOSED, "closed") from None
            raise

    def _run(self) -> None:
        with closing(self._loop):
            self._loop.run_until_complete(self._until_closed())

    async def _until_closed(self) -> None:
        await self._closing.wait()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.service.stop()
