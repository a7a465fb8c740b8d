"""Runs one request's choices on the engine, as one stream of deltas. Leaving it frees every sequence."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace

from thinkgate.engine.async_engine import OutputStream
from thinkgate.engine.protocol import EngineCoreOutput
from thinkgate.server.metrics import Stopwatch
from thinkgate.server.outputs.detokenizer import Detokenizer
from thinkgate.server.outputs.events import Delta, Usage
from thinkgate.server.outputs.processor import ProcessedRequest
from thinkgate.server.service import Service

# A withheld answer arrives all at once. It is read in slices, between which other streams have their turn.
_SLICE = 256


class OutputProcessor:
    """Make it off the event loop: each choice's parser takes time in the number of tools."""

    def __init__(self, service: Service, processed: ProcessedRequest, arrival: float) -> None:
        self.finishes: list[str] = []
        self._service = service
        self._processed = processed
        self._arrival = arrival
        self._streams: list[OutputStream] = []
        self._detokenizers = [
            Detokenizer(index, request, processed.output_options, service.model.vocabulary)
            for index, request in enumerate(processed.requests)
        ]

    async def admit(self) -> None:
        """Returns once the constraint has compiled, so that a failure can still be an HTTP status."""
        backlog = self._service.settings.limits.max_stream_backlog
        for request in self._processed.requests:
            self._streams.append(self._service.engine.submit(request, max_backlog=backlog))
        for stream in self._streams:
            await stream.admitted()
        self._service.metrics.prompt_tokens.inc(self.usage().prompt)

    def deltas(self) -> AsyncGenerator[Delta, None]:
        return self._choice(0) if len(self._streams) == 1 else self._interleaved()

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        total = Usage()
        for request, detokenizer in zip(self._processed.requests, self._detokenizers, strict=True):
            total.completion += detokenizer.usage.completion
            total.reasoning += detokenizer.usage.reasoning
            total.trial += detokenizer.usage.trial
            if request.sampling.choice == 0:
                total.prompt += detokenizer.usage.prompt
                total.cached += detokenizer.usage.cached
        return total

    def close(self) -> None:
        for stream in self._streams:
            stream.cancel()
        self._service.metrics.reasoning_tokens.inc(self.usage().reasoning)
        self._service.metrics.forced_tokens.inc(sum(detokenizer.forced for detokenizer in self._detokenizers))

    async def _choice(self, index: int) -> AsyncGenerator[Delta, None]:
        stream, detokenizer = self._streams[index], self._detokenizers[index]
        stopwatch = Stopwatch(self._service.metrics, self._arrival)
        async for output in stream:
            if not self._service.settings.prompt_tokens_details:
                output.cached_tokens = 0
            for part in (output,) if len(output.tokens) <= _SLICE else _slices(output):
                delta = detokenizer.read(part)
                stopwatch.record(delta, time.monotonic())
                if delta.finish:
                    # After a stop string, the engine does not know that the choice is over.
                    stream.cancel()
                    self.finishes.append(delta.finish)
                    yield delta
                    return
                if delta.tokens or delta.prompt_logprobs:
                    yield delta
                if part is not output:
                    await asyncio.sleep(0)

    async def _interleaved(self) -> AsyncGenerator[Delta, None]:
        # The queue is short, so that what a slow reader has not taken stays where its size is limited.
        queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(self._streams))

        async def forward(index: int) -> None:
            try:
                async for delta in self._choice(index):
                    await queue.put(delta)
            except Exception as error:
                await queue.put(error)

        tasks = [asyncio.create_task(forward(index)) for index in range(len(self._streams))]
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


def _slices(output: EngineCoreOutput) -> Iterator[EngineCoreOutput]:
    for start in range(0, len(output.tokens), _SLICE):
        yield replace(
            output,
            tokens=output.tokens[start : start + _SLICE],
            finish=output.finish if start + _SLICE >= len(output.tokens) else None,
            prompt_logprobs=None if start else output.prompt_logprobs,
        )
