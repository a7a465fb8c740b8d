"""The Ray Serve application, which a config file names as docker/ray-serve.yaml does."""

from __future__ import annotations

import argparse
import logging
import shlex
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

from prometheus_client import generate_latest
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import BackPressureError
from starlette.types import ASGIApp, Receive, Scope, Send

from thinkgate.engine.checkpoint.pinning import pinned
from thinkgate.engine.config import StartupError
from thinkgate.server.errors import ApiError
from thinkgate.server.http.app import create_app
from thinkgate.server.http.middleware import RequireKey
from thinkgate.server.options import configure, flags
from thinkgate.server.replicas import relay
from thinkgate.server.replicas.affinity import RoutingKey
from thinkgate.server.service import Service

logger = logging.getLogger(__name__)

_ROUTERS = {
    "affinity": {"request_router_class": "thinkgate.server.replicas.router:AffinityRouter"},
    "load": {},
}


class Replica:
    """One engine, with the app of `thinkgate serve` around it."""

    async def __init__(self, args: argparse.Namespace) -> None:  # type: ignore[misc]
        configure.start_logging(args.log_level)
        self._service = Service(configure.settings_from(args))
        self._app = create_app(self._service)
        await self._service.start()

    async def handle(self, routing_key: RoutingKey, scope: Scope, body: bytes) -> relay.MessageStream:
        """`routing_key` is here for the router to read."""
        async with aclosing(relay.run_app(self._app, scope, body)) as reply:
            async for batch in reply:
                yield batch

    async def metrics(self) -> tuple[str, str]:
        self._service.refresh_metrics()
        name = serve.get_replica_context().replica_id.unique_id
        return name, generate_latest(self._service.metrics.registry).decode()

    async def check_health(self) -> None:
        if not self._service.alive:
            raise RuntimeError("The engine kept failing and was given up.")

    async def record_routing_stats(self) -> dict[str, bool]:
        return {"ready": self._service.ready}

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            await self._service.stop()


@serve.ingress()
class Front:
    def __init__(self, args: argparse.Namespace, replicas: Any) -> None:
        self._settings = configure.settings_from(args)
        self._replicas = replicas
        self._streams = replicas.options(stream=True)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        front = relay.Front(self._forward, self._scrape, self._settings.limits)
        guarded = RequireKey(front, self._settings.api_keys) if self._settings.api_keys else front

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            # A browser's preflight carries no key. The replica answers it, or asks for the key itself.
            await (front if scope.get("method") == "OPTIONS" else guarded)(scope, receive, send)

        return app

    async def _forward(self, routing_key: RoutingKey, scope: Scope, body: bytes) -> relay.MessageStream:
        response = self._streams.handle.remote(routing_key, scope, body)
        try:
            async for batch in response:
                yield batch
        except BackPressureError:
            message = "The queue is full (--max-queued-requests); try again shortly."
            raise ApiError(message, status=429, code="queue_full") from None
        finally:
            response.cancel()

    async def _scrape(self) -> dict[str, str]:
        replies = await self._replicas.broadcast("metrics").results_async(timeout_s=5, return_exceptions=True)
        return dict(reply for reply in replies if not isinstance(reply, BaseException))


def build(options: Mapping[str, Any]) -> Any:
    """`flags` is what would follow `thinkgate serve`. `routing` is "affinity", or "load" for Serve's own."""
    for key in options.keys() - {"flags", "routing"}:
        raise ValueError(f"The application has no argument {key!r}; its arguments are flags and routing.")
    words, routing = options.get("flags") or "", options.get("routing", "affinity")
    if routing not in tuple(_ROUTERS):
        raise ValueError(f"routing is {routing!r}; choose one of {', '.join(_ROUTERS)}.")
    try:
        args = flags.parse_serve(shlex.split(words) if isinstance(words, str) else list(map(str, words)))
    except SystemExit:
        raise ValueError("flags is not a valid `thinkgate serve` command line; the log says why.") from None
    args.commits = _commits(args)
    running, waiting = configure.queue_sizes(args)
    replica = serve.deployment(
        Replica,
        ray_actor_options={"num_gpus": 0 if args.device == "cpu" else args.tensor_parallel_size},
        # Past this, requests wait in the front, where they can still go to whichever replica frees up.
        max_ongoing_requests=running + min(running, waiting),
        max_queued_requests=max(1, waiting),
        graceful_shutdown_timeout_s=args.shutdown_timeout,
        request_router_config=RequestRouterConfig(request_routing_stats_period_s=1, **_ROUTERS[routing]),
    )
    front = serve.deployment(
        Front, max_ongoing_requests=100_000, graceful_shutdown_timeout_s=args.shutdown_timeout
    )
    return front.bind(args, replica.bind(args))


def _commits(args: argparse.Namespace) -> dict[str, str]:
    """The hub's current commits, so that a replica which starts next week serves what the others do."""
    try:
        engine = pinned(configure.settings_from(args).engine)
    except StartupError as error:
        # The files may be on the workers alone. If they are not there either, each replica says so.
        logger.warning("No hub commit is pinned, since the model cannot be read on this node: %s", error)
        return {}
    revisions = {engine.model: engine.revision}
    if engine.speculative and engine.speculative.model:
        revisions.setdefault(engine.speculative.model, engine.speculative.revision)
    return {name: commit for name, commit in revisions.items() if commit}
