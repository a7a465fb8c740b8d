"""Sends a workload from N clients at once, each streaming one request after another, and times it.

A request that fails is a sample like any other: it counts as not valid and the run goes on.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import httpx
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from tqdm import tqdm

from thinkgate.server.bench.results import BenchError, Level, Result, Sample
from thinkgate.server.bench.workload import Workload

_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")
_LENGTH_FIELDS = ("max_completion_tokens", "min_tokens")


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None
    api_key: str | None
    timeout: float


async def sweep(
    target: Target, workload: Workload, concurrency: Sequence[int], rounds: int, label: str | None
) -> Result:
    load = LoadGenerator(target, workload)
    await load.warm_up()
    levels = []
    with tqdm(total=sum(concurrency) * rounds, unit="request", leave=False, disable=None) as progress:
        for clients in concurrency:
            progress.set_description(f"{clients} clients")
            levels.append(await load.level(clients, rounds, progress.update))
    return Result(label or load.address, load.model, asdict(workload), levels)


class LoadGenerator:
    def __init__(self, target: Target, workload: Workload) -> None:
        if not target.url.startswith(("http://", "https://")):
            raise BenchError(f"The URL {target.url!r} must start with http:// or https://.")
        try:
            self.address = str(httpx.URL(target.url).copy_with(userinfo=b""))
        except httpx.InvalidURL as error:
            raise BenchError(f"{target.url!r} is not a URL: {error}.") from None
        self.model = target.model or ""
        self._target, self._workload = target, workload
        self.is_valid = validator(workload.schema, "--schema")
        self._tls = httpx.create_ssl_context()

    def connect(self) -> httpx.AsyncClient:
        """One for each client: a shared pool's bookkeeping would be measured along with the server."""
        key = self._target.api_key
        headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
        return httpx.AsyncClient(base_url=self._target.url, headers=headers, verify=self._tls, timeout=None)

    async def warm_up(self, brief: bool = False) -> None:
        """Find the model, and have the schema compiled before the clock starts. `brief` cuts that reply short."""
        async with self.connect() as http:
            try:
                if not self.model:
                    listing = await http.get("/v1/models", timeout=self._target.timeout)
                    await _raise_for_status(listing)
                    self.model = listing.json()["data"][0]["id"]
            except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
                advice = "Check the URL and the key, or name a --model"
                raise BenchError(f"Cannot list the models at {self.address}: {error!r}. {advice}.") from None
            body = self._workload.body(self.model, 0)
            if brief:
                body = {key: body[key] for key in body if key not in _LENGTH_FIELDS} | {"max_tokens": 16}
            if failure := (await self.request(http, body))[0].error:
                raise BenchError(f"The first request to {self.address} failed: {failure}")

    async def level(self, clients: int, rounds: int, advance: Callable[[], object]) -> Level:
        replies: list[tuple[Sample, str | None]] = []

        async def client(first: int) -> None:
            async with self.connect() as http:
                for number in range(first, clients * rounds, clients):
                    replies.append(await self.request(http, self._workload.body(self.model, number)))
                    advance()

        start = time.perf_counter()
        await asyncio.gather(*map(client, range(clients)))
        seconds = time.perf_counter() - start
        samples = [
            replace(sample, valid=text is not None and self.is_valid(text)) for sample, text in replies
        ]
        return Level.of(clients, samples, seconds)

    async def request(self, http: httpx.AsyncClient, body: dict[str, Any]) -> tuple[Sample, str | None]:
        """The timings, and the answer if it was finished. It is validated later, off the clock."""
        try:
            async with asyncio.timeout(self._target.timeout):
                return await stream_reply(http, body)
        except TimeoutError:
            return Sample(error=f"no whole reply within {self._target.timeout} s"), None
        except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
            return Sample(error=repr(error)), None


async def stream_reply(http: httpx.AsyncClient, body: dict[str, Any]) -> tuple[Sample, str | None]:
    start, first, chunks, tokens, finish = time.perf_counter(), None, 0, None, None
    content: list[str] = []
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        await _raise_for_status(response)
        pending = b""
        # Not `aiter_lines`, which also splits at U+2028 and the like: JSON may hold those unescaped.
        async for data in response.aiter_bytes():
            *lines, pending = (pending + data).split(b"\n")
            for chunk in filter(None, map(_chunk, lines)):
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                for choice in chunk.get("choices") or ():
                    delta = choice.get("delta") or {}
                    if any(map(delta.get, _TEXT_FIELDS)):
                        first, chunks = first or time.perf_counter() - start, chunks + 1
                    if not choice.get("index"):
                        content.append(delta.get("content") or "")
                        finish = choice.get("finish_reason") or finish
    total = time.perf_counter() - start
    if finish is None:
        raise ValueError("the stream ended with no finish_reason")
    sample = Sample(first or total, total, chunks if tokens is None else int(tokens), tokens is None)
    return sample, "".join(content) if finish == "stop" else None


def _chunk(line: bytes) -> dict[str, Any] | None:
    field, _, value = line.partition(b":")
    if field != b"data" or value.strip() in (b"", b"[DONE]"):
        return None
    chunk: dict[str, Any] = json.loads(value)
    if chunk.get("error"):
        raise ValueError(f"an error in the stream: {chunk['error']}")
    return chunk


async def _raise_for_status(response: httpx.Response) -> None:
    if not response.is_success:
        await response.aread()
        raise ValueError(f"HTTP {response.status_code}: {response.text[:300]}")


def validator(schema: dict[str, Any] | None, source: str) -> Callable[[str], bool]:
    if schema is None:
        return lambda text: bool(text.strip())
    kind = validator_for(schema, default=Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise BenchError(f"{source} is not a JSON schema: {error.message}.") from None
    compiled = kind(schema, registry=Registry())  # An empty registry never fetches a reference.

    def is_valid(text: str) -> bool:
        try:
            return compiled.is_valid(json.loads(text, parse_constant=_refuse))
        except (ValueError, RecursionError):
            return False
        except Unresolvable as error:
            raise BenchError(f"{source} refers to {error.ref!r}, which is not in it.") from None

    return is_valid


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
