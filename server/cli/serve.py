"""`thinkgate serve`: the process around the app. It owns the port, the signals and the exit status."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import gc
import importlib
import ipaddress
import logging
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import uvicorn

from thinkgate.engine.async_engine import AsyncEngine
from thinkgate.engine.config import StartupError
from thinkgate.server.http.connections import BoundedProtocol, Uploads
from thinkgate.server.options.configure import settings_from, start_logging
from thinkgate.server.service import Service

logger = logging.getLogger(__name__)

# Longer than the idle timeout of common load balancers, so that they are the ones to close a connection.
_KEEP_ALIVE_SECONDS = 75
_FLUSH_SECONDS = 2
_BACKLOG = 2048


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would close the port at once. We keep it open while draining, to answer 503."""
        yield


def run(args: argparse.Namespace, make_engine: Callable[..., Any] = AsyncEngine) -> int:
    start_logging(args.log_level)
    with _bind(args.host, args.port) as listener:
        service = Service(settings_from(args), make_engine)
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            runner.run(_serve(service, listener, args.shutdown_timeout))
    if not service.alive:
        logger.error("The engine kept failing and was given up (--max-restarts).")
    return 0 if service.alive else 1


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def _bind(host: str, port: int) -> socket.socket:
    """Take the port now, so that a clash is reported before the weights load. It listens once they have."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: Exception) -> StartupError:
    reason = getattr(error, "strerror", None) or error
    return StartupError(f"Cannot listen on {host}:{port} ({reason}); choose another --host or --port.")


async def _serve(service: Service, listener: socket.socket, drain_seconds: float) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    try:
        await _first_of(_start(service), signalled.wait())
        if signalled.is_set():
            return
        from thinkgate.server.http.app import create_app

        app = Uploads(create_app(service))
        server = _listen(service, app, listener)
        serving = asyncio.create_task(server.serve([listener]))
        await _first_of(asyncio.shield(serving), signalled.wait(), service.given_up.wait())
        logger.info("Stopping: open requests have %g s to finish.", drain_seconds)
        signalled.clear()
        await _first_of(service.drain(drain_seconds), signalled.wait())
        app.interrupt()
        await service.stop()
        server.should_exit = True
        await serving
    finally:
        await service.stop()


async def _start(service: Service) -> None:
    """The web framework takes a second to import, so that too happens while the weights load."""
    await asyncio.gather(
        service.start(), asyncio.to_thread(importlib.import_module, "thinkgate.server.http.app")
    )
    # What start-up built lives for good. A collection that walked it would stall every stream.
    gc.freeze()


def _listen(service: Service, app: Uploads, listener: socket.socket) -> uvicorn.Server:
    settings = service.settings
    protocol: Any = partial(BoundedProtocol, header_timeout=settings.limits.client_timeout)
    config = uvicorn.Config(
        app,
        http=protocol,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing a connection waits for its last bytes to be taken. This makes the kernel give up on them.
        milliseconds = min(int(2000 * settings.limits.client_timeout), 1 << 30)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    if not settings.api_keys and not ipaddress.ip_address(host).is_loopback:
        logger.warning("Anyone who can reach %s may use this server; set --api-key to lock it.", host)
    reasoning = settings.engine.reasoning.name if settings.engine.reasoning else "none"
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    formats = f"reasoning format: {reasoning}, call format: {service.model.call_format}"
    logger.info("Serving %s at %s (%s)", settings.names[0], url, formats)
    return _Server(config)


async def _first_of(*waits: Awaitable[Any]) -> None:
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)
    for task in done:
        task.result()
