"""Runs one request's choices on the engine, as one stream of deltas. Leaving it frees every sequence."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from thinkgate.engine.async_engine import OutputStream
from thinkgate.engine.protocol import EngineCoreRequest
from thinkgate.grammar.constraints import ToolUse
from thinkgate.server.metrics import Stopwatch
from thinkgate.server.outputs.detokenizer import ChoiceReader, Reading
from thinkgate.server.outputs.events import Delta, Usage
from thinkgate.server.service import Service


@dataclass(frozen=True)
class Job:
    """A request, checked and ready for the engine."""

    id: str
    requests: list[EngineCoreRequest]
    """One for each choice."""
    reading: Reading
    constraint_param: str | None

    def blame(self, message: str) -> str | None:
        """The field behind a constraint's failure. Tools and an answer compile as one, so `message` decides."""
        has_tools = isinstance(self.requests[0].constraint, ToolUse)
        return "tools" if has_tools and re.search(r"\btool\b", message) else self.constraint_param


class Reply:
    def __init__(self, service: Service, job: Job, arrival: float) -> None:
        self.finishes: list[str] = []
        self._service = service
        self._job = job
        self._arrival = arrival
        self._generations: list[OutputStream] = []
        self._readers = [
            ChoiceReader(index, request, job.reading, service.model.vocabulary)
            for index, request in enumerate(job.requests)
        ]

    async def admit(self) -> None:
        """Returns once the constraint has compiled, so that a failure can still be an HTTP status."""
        backlog = self._service.settings.limits.max_stream_backlog
        for request in self._job.requests:
            self._generations.append(self._service.engine.submit(request, max_backlog=backlog))
        for generation in self._generations:
            await generation.admitted()
        self._service.metrics.prompt_tokens.inc(self.usage().prompt)

    def deltas(self) -> AsyncGenerator[Delta, None]:
        return self._choice(0) if len(self._generations) == 1 else self._interleaved()

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        total = Usage()
        for request, reader in zip(self._job.requests, self._readers, strict=True):
            total.completion += reader.usage.completion
            total.reasoning += reader.usage.reasoning
            if request.sampling.choice == 0:
                total.prompt += reader.usage.prompt
                total.cached += reader.usage.cached
        return total

    def close(self) -> None:
        for generation in self._generations:
            generation.cancel()
        self._service.metrics.reasoning_tokens.inc(self.usage().reasoning)
        self._service.metrics.forced_tokens.inc(sum(reader.forced for reader in self._readers))

    async def _choice(self, index: int) -> AsyncGenerator[Delta, None]:
        generation, reader = self._generations[index], self._readers[index]
        stopwatch = Stopwatch(self._service.metrics, self._arrival)
        async for output in generation:
            delta = reader.read(output)
            stopwatch.record(delta, time.monotonic())
            if delta.finish:
                # After a stop string, the engine does not know that the choice is over.
                generation.cancel()
                self.finishes.append(delta.finish)
                yield delta
                return
            if delta.tokens:
                yield delta

    async def _interleaved(self) -> AsyncGenerator[Delta, None]:
        # The queue is short, so that what a slow reader has not taken stays where its size is limited.
        queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(self._generations))

        async def forward(index: int) -> None:
            try:
                async for delta in self._choice(index):
                    await queue.put(delta)
            except Exception as error:
                await queue.put(error)

        tasks = [asyncio.create_task(forward(index)) for index in range(len(self._generations))]
        try:
            unfinished = len(tasks)
            while unfinished:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                unfinished -= item.finish is not None
                yield item
        finally:
            for task in tasks:
                task.cancel()
