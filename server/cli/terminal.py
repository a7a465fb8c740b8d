"""The conversation of `thinkgate chat`: reading turns, and showing replies as they come."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import httpx

from thinkgate.engine.config import StartupError
from thinkgate.server.api.schema_check import read_schema
from thinkgate.server.errors import Json
from thinkgate.server.llm.background import BackgroundService, OnChunk
from thinkgate.server.llm.bodies import image_part
from thinkgate.server.llm.reply import Chunk, Error, Reply, read_reply
from thinkgate.server.options.configure import settings_from, start_logging
from thinkgate.server.service import Service

Send = Callable[[Json, OnChunk], Json]
"""Streams the reply to a chat request into the callback, and returns its last choice."""

_HELP = "Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves."
_REQUEST_FLAGS = ("reasoning_effort", "thinking_token_budget", "temperature", "max_tokens", "seed")
# A terminal would obey these, so that a model's text could retitle the window or hide other text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


def run(args: argparse.Namespace, default_url: str) -> int:
    fields = {name: getattr(args, name) for name in _REQUEST_FLAGS} | {"stream": True, "tool_stream": False}
    if args.schema:
        fields["structured_outputs"] = {"json": _read_schema(args.schema)}
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    question, images = _one_message(args.quick), [*map(_read_image, args.image or ())]
    with _connect(args, default_url) as send:
        if question is None:
            _converse(send, fields, opening, images)
            return 0
        reply = _answer(send, fields | {"messages": [*opening, _turn(question, images)]})
        return 0 if reply and reply["finish_reason"] == "stop" else 1


def _read_schema(path: Path) -> str:
    try:
        return read_schema(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read --schema {path}: {getattr(error, 'strerror', error)}") from None


def _read_image(path: Path) -> Json:
    try:
        return image_part(path)
    except OSError as error:
        raise StartupError(f"Cannot read --image {path}: {error.strerror}") from None


def _turn(text: str, images: list[Json]) -> Json:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def _one_message(quick: str | None) -> str | None:
    """None if the user is at a terminal and asked nothing yet."""
    if sys.stdin.isatty():
        return quick
    try:
        piped = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise StartupError(f"The piped input is not UTF-8 at byte {error.start}; convert it.") from None
    if not (text := "\n\n".join(filter(None, (quick, piped.replace("\r\n", "\n").strip())))):
        raise StartupError("The piped input is empty; pipe a message in, or give one with --quick.")
    return text


@contextmanager
def _connect(args: argparse.Namespace, default_url: str) -> Iterator[Send]:
    if args.model_tag or args.model:
        if args.url:
            raise StartupError("Name a model to load or the --url of a running server, but not both.")
        start_logging(args.log_level)
        with closing(BackgroundService(Service(settings_from(args)))) as background:
            yield partial(_send_here, background)
        return
    url, key = args.url or default_url, args.client_key or os.environ.get("THINKGATE_API_KEY", "")
    headers = {b"authorization": b"Bearer " + key.strip().encode()} if key.strip() else {}
    try:
        base = url.rstrip("/").removesuffix("/v1") + "/v1"
        client = httpx.Client(base_url=base, headers=headers, timeout=httpx.Timeout(None, connect=10))
        _check(client.get("/models"))
    except (httpx.HTTPError, httpx.InvalidURL, Error) as error:
        raise StartupError(f"Cannot use {url} ({error}); start a server, or name a model to load.") from None
    with closing(client):
        yield partial(_send_to_server, client)


def _send_here(background: BackgroundService, body: Json, on_chunk: OnChunk) -> Json:
    async def work(put: OnChunk) -> Reply[None]:
        return read_reply(await background.complete(body, put))

    with closing(background.stream(work)) as chunks:
        for chunk in chunks:
            on_chunk(chunk)
    assert chunk.reply is not None
    return dict(chunk.reply.raw["choices"][0])


def _send_to_server(client: httpx.Client, body: Json, on_chunk: OnChunk) -> Json:
    choice: Json = {}
    try:
        with client.stream("POST", "/chat/completions", content=json.dumps(body)) as response:
            _check(response)
            for line in response.iter_lines():
                if not line.startswith("data: {"):
                    continue
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise Error(event["error"]["message"], event["error"]["code"])
                (choice,) = event["choices"]
                delta = choice["delta"]
                on_chunk(
                    Chunk(
                        delta.get("reasoning") or delta.get("reasoning_content", ""), delta.get("content", "")
                    )
                )
    except httpx.HTTPError as error:
        raise Error(f"The connection to the server was lost: {error}", "unavailable") from None
    if not choice.get("finish_reason"):
        raise Error("The server ended the reply early.", "unavailable")
    return choice


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        message = f"The server answered {response.status_code}."
        with suppress(ValueError, LookupError, TypeError):
            message = json.loads(response.read())["error"]["message"]
        raise Error(message, "invalid_value")


def _converse(send: Send, fields: Json, opening: list[Json], images: list[Json]) -> None:
    with suppress(ImportError):
        import readline

        # A pasted text of several lines is then one message.
        readline.parse_and_bind("set enable-bracketed-paste on")
    print(_HELP, file=sys.stderr)
    messages = opening
    while True:
        try:
            text = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            print(file=sys.stderr)
            return
        if text == "/exit":
            return
        if text == "/clear":
            messages = opening
        elif text:
            asked = [*messages, _turn(text, images if messages is opening else [])]
            # A turn that fails or is stopped is forgotten.
            with suppress(KeyboardInterrupt):
                if reply := _answer(send, fields | {"messages": asked}):
                    messages = [*asked, reply["message"]]


def _answer(send: Send, body: Json) -> Json | None:
    """Shows one reply, and returns its choice, or None if it failed."""
    screen = _Screen()
    try:
        with closing(screen):
            choice = send(body, screen.show)
    except Error as error:
        _write(sys.stderr, f"thinkgate: {error}\n")
        return None
    if choice["finish_reason"] == "length":
        _write(sys.stderr, "thinkgate: The reply was cut before its end.\n")
    for value in choice.get("overruled", ()):
        place = value["path"] or "the answer"
        _write(
            sys.stderr,
            f"thinkgate: The schema overruled the model at {place}; it began {value['wanted']!r}.\n",
        )
    return choice | {
        "message": {"role": "assistant", "reasoning": screen.reasoning, "content": screen.content}
    }


class _Screen:
    def __init__(self) -> None:
        self.reasoning = self.content = ""

    def show(self, chunk: Chunk[Any]) -> None:
        if chunk.reasoning:
            _write(sys.stderr, chunk.reasoning, dim=True)
            self.reasoning += chunk.reasoning
        if chunk.content:
            if self.reasoning and not self.content:
                _write(sys.stderr, "\n\n")
            _write(sys.stdout, chunk.content)
            self.content += chunk.content

    def close(self) -> None:
        if self.content or self.reasoning:
            _write(sys.stdout if self.content else sys.stderr, "\n")


def _write(stream: TextIO, text: str, dim: bool = False) -> None:
    if stream.isatty():
        text = _CONTROL.sub("", text)
        text = f"{_DIM}{text}{_PLAIN}" if dim and not os.environ.get("NO_COLOR") else text
    print(text, end="", file=stream, flush=True)
