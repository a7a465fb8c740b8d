"""Keeps the engine full with a batch's requests. They pass through the app, so a reply is what its route gives."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

import httpx

from thinkgate.engine.config import StartupError
from thinkgate.server.batch.requests import BatchRequest
from thinkgate.server.batch.results import Results
from thinkgate.server.http.app import create_app
from thinkgate.server.service import Service

# A request that was open in this many deaths of the engine may be their cause.
_MAX_ATTEMPTS = 3
_RETRY_SECONDS = 0.1


async def run_requests(
    service: Service, requests: Sequence[BatchRequest], results: Results, advance: Callable[[], object]
) -> None:
    queue, settings = iter(requests), service.settings
    transport = httpx.ASGITransport(create_app(service), raise_app_exceptions=False)

    async def client(http: httpx.AsyncClient) -> None:
        for request in queue:
            response = await _send(service, http, request)
            results.add(request, response.status_code, response.headers.get("x-request-id"), response.json())
            advance()

    # A second batch waits in the queue, so that a free slot never waits for a template and a tokenizer.
    count = settings.engine.max_num_seqs + min(
        settings.engine.max_num_seqs, settings.limits.max_queued_requests
    )
    async with httpx.AsyncClient(transport=transport, base_url="http://batch", trust_env=False) as http:
        clients = [asyncio.create_task(client(http)) for _ in range(min(count, len(requests)))]
        try:
            await asyncio.gather(*clients)
        finally:
            for task in clients:
                task.cancel()
            await asyncio.gather(*clients, return_exceptions=True)


async def _send(service: Service, http: httpx.AsyncClient, request: BatchRequest) -> httpx.Response:
    """A full queue and a restart of the engine are no fault of the request, and are waited out."""
    attempts = 0
    while True:
        if not service.alive:
            raise StartupError(
                "The engine kept failing and was given up; run the same command again to resume."
            )
        if service.ready:
            response = await http.post(request.url, content=request.body)
            attempts += response.status_code == 503
            if response.status_code not in (429, 503) or attempts == _MAX_ATTEMPTS:
                return response
        await asyncio.sleep(_RETRY_SECONDS)
