"""The ASGI app: every route, behind the middleware. `thinkgate serve` and Ray Serve both run this."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sse_starlette.event import ServerSentEvent
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from thinkgate.server import playground
from thinkgate.server.api import chat, completions, tokenize
from thinkgate.server.api.anthropic import request as anthropic
from thinkgate.server.api.responses import request as responses
from thinkgate.server.api.writer import to_json_in_slices
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.http import openapi
from thinkgate.server.http.body import parse_json, parse_object, read_body
from thinkgate.server.http.handler import Endpoint
from thinkgate.server.http.middleware import CLIENT_LEFT, RequestLog, RequireKey, record_of
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.service import Service
from thinkgate.server.version import installed_version


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await service.start()
        try:
            yield
        finally:
            await service.stop()

    # FastAPI's documentation pages load scripts from a CDN, and it sees no schemas, since routes read raw bodies.
    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    endpoints = {
        "/v1/chat/completions": Endpoint(service, chat.prepare),
        "/v1/completions": Endpoint(service, completions.prepare),
        "/v1/responses": Endpoint(service, responses.prepare),
        "/v1/messages": Endpoint(
            service, anthropic.prepare, ServerSentEvent('{"type":"ping"}', event="ping", sep="\n")
        ),
    }
    for path, endpoint in endpoints.items():
        app.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]
    app.include_router(_tokenizer_routes(service))
    app.include_router(_model_routes(service))
    app.include_router(_operator_routes(service))
    app.include_router(playground.router)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    # The last added runs first. A browser's preflight carries no key, so CORS stands before that check.
    settings = service.settings
    if settings.api_keys:
        app.add_middleware(RequireKey, keys=settings.api_keys)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("x-request-id", "request-id", "retry-after"),
        )
    app.add_middleware(RequestLog, enabled=settings.log_requests)
    return app


def _model_routes(service: Service) -> APIRouter:
    router, created = APIRouter(), datetime.now(UTC).replace(microsecond=0)

    def describe(name: str) -> Json:
        """OpenAI's fields, vLLM's one, and then Anthropic's."""
        length = service.model.max_model_len
        return {
            "id": name,
            "object": "model",
            "created": int(created.timestamp()),
            "owned_by": "thinkgate",
            "max_model_len": length,
            "type": "model",
            "display_name": name,
            "created_at": created.isoformat(),
            "lifecycle": "active",
            "max_input_tokens": length,
            "max_tokens": length,
        }

    @router.get("/v1/models")
    async def models() -> Response:
        names = service.settings.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return JSONResponse({"object": "list", "data": [describe(name) for name in names], **page})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.model.check_name(name or "/")
        return JSONResponse(describe(name))

    @router.post("/v1/schemas/check")
    async def check_schema(request: Request) -> Response:
        limits = service.settings.limits
        with service.reserve(1):
            body = await read_body(request, limits)
            await service.off_loop(len(body), lambda: parse_json(body, limits))
            try:
                # This waits for a compiler, so it has threads that no other work needs.
                return JSONResponse(await run_in_threadpool(service.checker.report, body))
            except ValueError as error:
                raise ApiError(str(error)) from None

    return router


def _tokenizer_routes(service: Service) -> APIRouter:
    router, limits = APIRouter(), service.settings.limits

    def add(path: str, work: Callable[[Json, ServedModel], Json]) -> None:
        def respond(body: bytes) -> str:
            return to_json_in_slices(work(parse_object(body, limits), service.model))

        @router.post(path)
        async def route(request: Request) -> Response:
            with service.reserve(1):
                body = await read_body(request, limits)
                text = await service.off_loop(len(body), lambda: respond(body))
            return Response(text, media_type="application/json")

    add("/tokenize", tokenize.tokenize)
    add("/detokenize", tokenize.detokenize)
    add("/v1/messages/count_tokens", anthropic.count_tokens)
    add("/v1/responses/input_tokens", responses.count_tokens)
    return router


def _operator_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.api_route("/health", methods=["GET", "HEAD"])
    @router.api_route("/health/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        service.check_ready()
        return JSONResponse({"status": "ready"})

    @router.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        if not service.alive:
            raise ApiError("The engine kept failing and was given up.", status=503, code="unavailable")
        return JSONResponse({"status": "alive"})

    @router.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": installed_version()})

    @router.get("/openapi.json")
    async def described() -> Response:
        return JSONResponse(await run_in_threadpool(openapi.document, bool(service.settings.api_keys)))

    @router.get("/metrics")
    async def metrics() -> Response:
        service.refresh_metrics()
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


async def _error_response(request: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, HTTPException):
        headers, code = dict(error.headers or {}), error.detail.lower().replace(" ", "_")
        error = ApiError(
            f"{error.detail}: {request.method} {request.url.path}", None, error.status_code, code
        )
    elif isinstance(error, ClientDisconnect):
        error = ApiError("The client left.", None, CLIENT_LEFT, "client_left")
    elif not isinstance(error, ApiError):
        error = ApiError("The server failed; its log has the cause.", None, 500, "internal_error")
    record_of(request.scope).notes["error"] = error.code
    response = error.response(request.scope["path"])
    response.headers.update(headers)
    return response
