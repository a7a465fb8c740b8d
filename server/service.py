"""What all requests share: the engine, the model's text side, the metrics and the count of open work."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from thinkgate.engine.async_engine import AsyncEngine
from thinkgate.engine.config import StartupError
from thinkgate.server.api.schema_check import Checker
from thinkgate.server.errors import ApiError
from thinkgate.server.inputs.images import HasImages, keep_thread_for_text
from thinkgate.server.metrics import Metrics
from thinkgate.server.settings import Settings

if TYPE_CHECKING:
    from thinkgate.server.inputs.served_model import ServedModel

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LARGE_BODY = 64 << 10


class Service:
    model: ServedModel
    checker: Checker
    """Both are set by `start`."""

    def __init__(self, settings: Settings, make_engine: Callable[..., Any] = AsyncEngine) -> None:
        self.settings = settings
        self.metrics = Metrics(settings.names[0])
        self.given_up = asyncio.Event()
        self.engine: AsyncEngine = make_engine(
            settings.engine, on_stats=self.metrics.record_stats, on_give_up=lambda *_: self.given_up.set()
        )
        self._starting: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._started = False
        self._draining = False
        self._open_sequences = 0
        self._restarts = 0
        # Large requests have a thread of their own, so that ordinary ones never queue behind them.
        self._ordinary = ThreadPoolExecutor(4, "prepare", keep_thread_for_text)
        self._large = ThreadPoolExecutor(1, "prepare-large", keep_thread_for_text)
        self._with_images = ThreadPoolExecutor(4, "prepare-images")

    @property
    def alive(self) -> bool:
        return not self.engine.given_up

    @property
    def ready(self) -> bool:
        return self._started and self.engine.ready and not self._draining

    async def start(self) -> None:
        self._starting = self._starting or asyncio.create_task(self._start())
        await self._starting

    async def _start(self) -> None:
        # The engine's process loads the weights while this one loads the tokenizer.
        engine = asyncio.create_task(self.engine.start())
        text = asyncio.create_task(asyncio.to_thread(self._load_model))
        try:
            info, model = await asyncio.gather(engine, text)
        except BaseException:
            engine.cancel()
            text.cancel()
            await asyncio.gather(engine, text, return_exceptions=True)
            await self.engine.stop()
            raise
        self.model = model.started(info)
        self.checker = Checker(model.vocabulary, self.settings.engine.grammar)
        self._started = True
        logger.info("%s", info.summary)

    def _load_model(self) -> ServedModel:
        from thinkgate.server.inputs.served_model import ServedModel

        try:
            return ServedModel.load(self.settings)
        except ApiError as error:
            raise StartupError(error.message) from None

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and give the open ones this long to finish."""
        self._draining = True
        deadline = asyncio.get_running_loop().time() + seconds
        while self._open_sequences and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.05)

    async def stop(self) -> None:
        """Requests that are still open get an error."""
        self._draining = True
        self._stopping = self._stopping or asyncio.create_task(self.engine.stop())
        await self._stopping
        for pool in (self._ordinary, self._large, self._with_images):
            pool.shutdown(wait=False)
        if self._started:
            self._started = False
            # Not on a thread, since none can start once the interpreter is exiting.
            self.checker.close()

    def check_ready(self) -> None:
        if not self.ready:
            state = "shutting down" if self._draining or not self.alive else "starting its engine"
            raise ApiError(f"The server is {state}; try again shortly.", status=503, code="unavailable")

    @contextmanager
    def reserve(self, count: int) -> Iterator[None]:
        """Hold room for `count` sequences, or refuse."""
        self.check_ready()
        capacity = self.settings.engine.max_num_seqs + self.settings.limits.max_queued_requests
        if count and self._open_sequences + count > capacity:
            message = f"The queue is full ({capacity} sequences; --max-queued-requests); try again shortly."
            raise ApiError(message, status=429, code="queue_full")
        self._open_sequences += count
        try:
            yield
        finally:
            self._open_sequences -= count

    async def off_loop(self, body_bytes: int, work: Callable[[], T]) -> T:
        """Parse, render or tokenize without holding up the streams."""
        self.check_ready()
        pool = self._large if body_bytes > _LARGE_BODY else self._ordinary
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        except HasImages:
            self.check_ready()
            return await asyncio.get_running_loop().run_in_executor(self._with_images, work)

    def refresh_metrics(self) -> None:
        """Bring in what the engine's own reports cannot say: that it is down, or has been."""
        self.metrics.ready.set(self.ready)
        self.metrics.restarts.inc(self.engine.restarts - self._restarts)
        self._restarts = self.engine.restarts
        if not self.engine.ready:
            for gauge in (self.metrics.running, self.metrics.waiting, self.metrics.kv_cache_usage):
                gauge.set(0)
