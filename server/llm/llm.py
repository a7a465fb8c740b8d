"""`LLM`: a model in the caller's own script or notebook, behind the same pipeline as `/v1/chat/completions`."""

# A string is also an iterable of strings, and the first overload of each method is the one that is meant.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import asyncio
import logging
import os
import sys
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar, overload

from tqdm import tqdm

from thinkgate.server.llm.background import BackgroundService, OnChunk
from thinkgate.server.llm.calls import Call, Conversation, is_conversation
from thinkgate.server.llm.loading import load
from thinkgate.server.llm.reply import Chunk, Error, Reply
from thinkgate.server.llm.waiting import wait

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LOG_PROGRESS_SECONDS = 10
_SEED_BITS = 63


class LLM:
    """A loaded model. It may be used from any thread and any event loop, and concurrent calls share its batches.

    A conversation is a string or a list of chat messages. Given one, a method returns its reply or raises `Error`.
    Given many, it returns their replies in order, and one that failed has its `error` set.

    Every method takes the fields of `/v1/chat/completions` as keywords, such as `max_tokens`, `seed`, `tools` and
    `thinking_token_budget`. `system` puts a system message before each conversation.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Loads a Hugging Face model or a folder. `options` are the flags of `thinkgate serve`, with underscores."""
        self._background = load(os.fspath(model), options)
        # This also runs when the object is collected, and when the interpreter exits.
        weakref.finalize(self, self._background.close)

    def close(self) -> None:
        """Ends the engine's processes and frees their memory. Calls that are still running raise `Error`."""
        self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    @overload
    def chat(
        self, conversation: Conversation, /, *, system: str | None = None, **options: Any
    ) -> Reply[None]: ...
    @overload
    def chat(
        self,
        conversations: Iterable[Conversation],
        /,
        *,
        system: str | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Reply[None]]: ...
    def chat(
        self, conversations: Any, /, *, system: str | None = None, progress: bool = True, **options: Any
    ) -> Any:
        """Replies in free text, or with calls of `tools`."""
        return wait(self._submit(conversations, Call(None, system, options), progress))

    @overload
    def parse(
        self, conversation: Conversation, schema: type[T], /, *, system: str | None = None, **options: Any
    ) -> Reply[T]: ...
    @overload
    def parse(
        self,
        conversations: Iterable[Conversation],
        schema: type[T],
        /,
        *,
        system: str | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Reply[T]]: ...
    @overload
    def parse(
        self, conversation: Conversation, schema: Any, /, *, system: str | None = None, **options: Any
    ) -> Reply[Any]: ...
    @overload
    def parse(
        self,
        conversations: Iterable[Conversation],
        schema: Any,
        /,
        *,
        system: str | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Reply[Any]]: ...
    def parse(
        self,
        conversations: Any,
        schema: Any,
        /,
        *,
        system: str | None = None,
        progress: bool = True,
        **options: Any,
    ) -> Any:
        """Replies with a value of `schema`: a type that Pydantic can validate, or a JSON schema as a dict."""
        return wait(self._submit(conversations, Call(schema, system, options), progress))

    @overload
    async def achat(
        self, conversation: Conversation, /, *, system: str | None = None, **options: Any
    ) -> Reply[None]: ...
    @overload
    async def achat(
        self,
        conversations: Iterable[Conversation],
        /,
        *,
        system: str | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Reply[None]]: ...
    async def achat(
        self, conversations: Any, /, *, system: str | None = None, progress: bool = True, **options: Any
    ) -> Any:
        """The async form of `chat`."""
        return await asyncio.wrap_future(self._submit(conversations, Call(None, system, options), progress))

    @overload
    async def aparse(
        self, conversation: Conversation, schema: type[T], /, *, system: str | None = None, **options: Any
    ) -> Reply[T]: ...
    @overload
    async def aparse(
        self,
        conversations: Iterable[Conversation],
        schema: type[T],
        /,
        *,
        system: str | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Reply[T]]: ...
    @overload
    async def aparse(
        self, conversation: Conversation, schema: Any, /, *, system: str | None = None, **options: Any
    ) -> Reply[Any]: ...
    @overload
    async def aparse(
        self,
        conversations: Iterable[Conversation],
        schema: Any,
        /,
        *,
        system: str | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Reply[Any]]: ...
    async def aparse(
        self,
        conversations: Any,
        schema: Any,
        /,
        *,
        system: str | None = None,
        progress: bool = True,
        **options: Any,
    ) -> Any:
        """The async form of `parse`."""
        return await asyncio.wrap_future(self._submit(conversations, Call(schema, system, options), progress))

    def stream(
        self,
        conversation: Conversation,
        schema: type[T] | Mapping[str, Any] | None = None,
        /,
        *,
        system: str | None = None,
        **options: Any,
    ) -> Generator[Chunk[T], None, None]:
        """Yields one reply in pieces. Leaving the loop early stops it."""
        call = Call(schema, system, options)
        yield from self._background.stream(partial(_run_one, self._background, call, conversation))

    async def astream(
        self,
        conversation: Conversation,
        schema: type[T] | Mapping[str, Any] | None = None,
        /,
        *,
        system: str | None = None,
        **options: Any,
    ) -> AsyncGenerator[Chunk[T], None]:
        """The async form of `stream`."""
        chunks: asyncio.Queue[Chunk[T] | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(chunk: Chunk[T] | None) -> None:
            # The caller's loop may have closed with this stream still open.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(chunks.put_nowait, chunk)

        call = Call(schema, system, options)
        future = self._background.submit(partial(_run_one, self._background, call, conversation, put))
        try:
            future.add_done_callback(lambda _: put(None))
            while chunk := await chunks.get():
                yield chunk
            yield Chunk(reply=future.result())
        finally:
            future.cancel()

    def _submit(self, given: Any, call: Call, progress: bool) -> Future[Any]:
        if is_conversation(given) or not isinstance(given, Iterable):
            return self._background.submit(partial(_run_one, self._background, call, given))
        return self._background.submit(partial(_run_many, self._background, call, list(given), progress))


async def _run(
    background: BackgroundService, call: Call, conversation: Any, on_chunk: OnChunk | None = None
) -> Reply[Any]:
    body = call.body(conversation) | {"stream": on_chunk is not None}
    if body.get("seed") is None:
        # Drawn here, in the order of the conversations, so that `LLM(seed=...)` repeats a whole batch.
        body["seed"] = background.service.model.seeds.getrandbits(_SEED_BITS)
    return call.reply(await background.complete(body, on_chunk))


async def _run_one(
    background: BackgroundService, call: Call, conversation: Any, on_chunk: OnChunk | None = None
) -> Reply[Any]:
    reply = await _run(background, call, conversation, on_chunk)
    if reply.error:
        raise reply.error
    return reply


async def _run_many(
    background: BackgroundService, call: Call, conversations: list[Any], progress: bool
) -> list[Reply[Any]]:
    replies: dict[int, Reply[Any]] = {}
    todo, failed = enumerate(conversations), []

    async def work(bar: tqdm[Any]) -> None:
        for index, conversation in todo:
            try:
                replies[index] = await _run(background, call, conversation)
            except Error as error:
                replies[index] = Reply(error=error.with_traceback(None))
            except Exception as error:
                logger.exception("Conversation %d failed.", index)
                replies[index] = Reply(error=Error(repr(error), "internal_error"))
            if replies[index].error:
                failed.append(index)
                bar.set_postfix(failed=len(failed), refresh=False)
            bar.update()

    # A log file gets a line now and then. A notebook is no terminal, but redraws the bar as one does.
    is_live = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    interval, count = 0.1 if is_live else _LOG_PROGRESS_SECONDS, len(conversations)
    with tqdm(
        total=count, unit="reply", mininterval=interval, miniters=1, disable=not (progress and count)
    ) as bar:
        await asyncio.gather(*(work(bar) for _ in range(min(background.width, count))))
    if failed:
        first = min(failed)
        logger.warning(
            "%d of %d replies failed. The first is at index %d: %s",
            len(failed),
            count,
            first,
            replies[first].error,
        )
    return [replies[index] for index in range(count)]
